"""Loads, stores, the masks that guard them, and the check on an index that comes from data."""

from .casts import cast, stored_dtype, to_stored
from .cpu import host_cpu
from .driver import FAULT_INDEX, FAULT_RAISED, FAULT_SIZE
from .vectors import (
    DType,
    Vec,
    any_lane,
    bool_,
    branch,
    broadcast,
    constant,
    either,
    emit,
    float32,
    fresh_name,
    instruction,
    int32,
    int64,
    integers,
    intrinsic,
    llvm_type,
    require,
    select,
    shuffle,
    splat,
    start_block,
    statement,
    uint8,
    uint64,
)

_PERMUTES = {8: "x86.avx2.permd", 16: "x86.avx512.permvar.si.512"}


def lane_ids(lanes: int) -> Vec:
    return integers(int64, range(lanes))


def first_lanes(count: Vec, lanes: int) -> Vec:
    # Clamping first lets the comparison use narrow lanes.
    clamped = intrinsic("smin", intrinsic("smax", require(count, "the count", int64, 1), 0), lanes)
    return integers(int32, range(lanes)) < splat(cast(clamped, int32), lanes)


def lane_excess(first: Vec, bound: Vec, lanes: int) -> Vec:
    """int32 lanes with the signs of `first + lane - bound`. Comparing those is far cheaper than comparing int64s."""
    excess = intrinsic("ssub.sat", require(first, "the first lane", int64, 1), require(bound, "the bound", int64, 1))
    clamped = intrinsic("smin", intrinsic("smax", excess, -lanes), 1)
    return integers(int32, range(lanes)) + splat(cast(clamped, int32), lanes)


def lane_bits(mask: Vec) -> Vec:
    """A bit for each lane of the mask, the first lane's lowest."""
    packed = instruction(f"bitcast {require(mask, 'a mask', bool_)} to i{mask.lanes}")
    return emit(int64, 1, f"{'zext' if mask.lanes < 64 else 'bitcast'} i{mask.lanes} {packed} to i64")


def trailing_zeros(bits: Vec) -> Vec:
    return emit(int64, 1, f"call i64 @llvm.cttz({require(bits, 'the bits', int64, 1)}, i1 false)")


def word(address: Vec, index: Vec) -> Vec:
    return load(int64, 1, address, index)


def set_word(address: Vec, index: Vec, value: Vec) -> None:
    store(address, index, require(value, "a word", int64, 1))


def load(dtype: DType, lanes: int, pointer: Vec, offset: Vec, mask: Vec | None = None) -> Vec:
    stored = stored_dtype(dtype)
    address = element_address(stored, pointer, require(offset, "the offset", int64, 1))
    if mask is None:
        return cast(emit(stored, lanes, f"load {llvm_type(stored.llvm, lanes)}, ptr {address}, align 1"), dtype)
    vector, live = f"<{lanes} x {stored.llvm}>", _as_vector(_fit(mask, lanes))
    loaded = instruction(f"call {vector} @llvm.masked.load(ptr align 1 {address}, {live}, {vector} zeroinitializer)")
    return cast(emit(stored, lanes, f"bitcast {vector} {loaded} to {llvm_type(stored.llvm, lanes)}"), dtype)


def store(pointer: Vec, offset: Vec, v: Vec, mask: Vec | None = None) -> None:
    v = to_stored(v)
    address = element_address(v.dtype, pointer, require(offset, "the offset", int64, 1))
    if mask is None:
        statement(f"store {v}, ptr {address}, align 1")
    else:
        live = _as_vector(_fit(mask, v.lanes))
        statement(f"call void @llvm.masked.store({_as_vector(v)}, ptr align 1 {address}, {live})")


def stream(pointer: Vec, offset: Vec, v: Vec, flag: Vec) -> None:
    """If `flag` is 1 and `v` starts a cache line, store it unread. Other threads see such lines after `fence`."""
    v, (lined_up, astride, done) = to_stored(v), (fresh_name() for _ in range(3))
    address = element_address(v.dtype, pointer, require(offset, "the offset", int64, 1))
    branch((emit(int64, 1, f"ptrtoint ptr {address} to i64") & 63) < flag, lined_up, astride)
    start_block(lined_up)
    statement(f"store {v}, ptr {address}, align 64, " + "!nontemporal !{{i32 1}}")
    statement(f"br label {done}")
    start_block(astride)
    statement(f"store volatile {v}, ptr {address}, align 1")  # or LLVM would merge the two stores
    statement(f"br label {done}")
    start_block(done)


def fence() -> None:
    statement("fence seq_cst")


def gather(dtype: DType, pointer: Vec, offsets: Vec, mask: Vec | None = None) -> Vec:
    lanes, stored = offsets.lanes, stored_dtype(dtype)
    if lanes == 1:
        return load(dtype, 1, pointer, _as_int64(offsets), mask)
    return cast(_gather_from(stored, element_address(stored, pointer, _as_int64(offsets)), _fit(mask, lanes)), dtype)


def _gather_from(dtype: DType, addresses: str, live: Vec) -> Vec:
    zero = constant(dtype, live.lanes, 0)
    operands = f"<{live.lanes} x ptr> align 1 {addresses}, {live}, {zero}"
    return emit(dtype, live.lanes, f"call {zero.type} @llvm.masked.gather({operands})")


def gather_pairs(dtype: DType, pointer: Vec, firsts: Vec, seconds: Vec, mask: Vec | None = None) -> Vec:
    """The 32-bit elements at `firsts`, then those at `seconds`. A gather's time goes by its number of elements.

    So where each second is its first or follows it, as in an interpolation, both are fetched as one of 64 bits.
    """
    lanes, live, starts = firsts.lanes, _fit(mask, firsts.lanes), seconds - 1

    def apart() -> Vec:
        return shuffle(gather(int32, pointer, firsts, live), gather(int32, pointer, seconds, live), range(2 * lanes))

    def together() -> Vec:
        words = _gather_from(int64, element_address(int32, pointer, starts), live)
        both = emit(int32, 2 * lanes, f"bitcast {words} to <{2 * lanes} x i32>")
        low, high = (shuffle(both, both, range(half, 2 * lanes, 2)) for half in (0, 1))
        return shuffle(select(firsts == seconds, high, low), high, range(2 * lanes))

    are_apart = ((seconds - firsts).view(uint64) > 1) | (starts < 0)
    return either(any_lane(live & are_apart), apart, together).view(dtype)


def load_strided(dtype: DType, lanes: int, pointer: Vec, offset: Vec, stride: Vec) -> Vec:
    """Lane by lane, which beats a gather: no vector of addresses has to be built and taken apart."""
    stored = stored_dtype(dtype)
    loaded = constant(stored, lanes, 0)
    for lane in range(lanes):
        element = load(stored, 1, pointer, offset + stride * lane)
        loaded = emit(stored, lanes, f"insertelement {loaded}, {element}, i32 {lane}")
    return cast(loaded, dtype)


def load_shuffled(dtype: DType, lanes: int, pointer: Vec, offset: Vec, stride: int, mask: Vec | None = None) -> Vec:
    """For a short stride: whole vectors, none beyond the first or the last element, from which the lanes are picked."""
    stored, wanted = stored_dtype(dtype), [lane * stride for lane in range(lanes)]
    result, live = None, None if mask is None else _fit(mask, lanes)
    for start in range(min(wanted), max(wanted) + 1, lanes):
        start = min(start, max(wanted) + 1 - lanes)
        owners = [wanted.index(place) if place in wanted else lanes for place in range(start, start + lanes)]
        part_mask = None if live is None else shuffle(live, live.like(False), owners)
        part = load(stored, lanes, pointer, offset + start, part_mask)
        picks = [lanes + owners.index(lane) if lane in owners else lane for lane in range(lanes)]
        result = shuffle(part if result is None else result, part, picks)
    assert result is not None
    return cast(result, dtype)


def store_shuffled(pointer: Vec, offset: Vec, v: Vec, stride: int, mask: Vec | None = None) -> None:
    """For a short stride: masked vectors, where those are fast."""
    if stride == -1:
        backwards, live = range(v.lanes)[::-1], _fit(mask, v.lanes)
        return store(pointer, offset - (v.lanes - 1), shuffle(v, v, backwards), shuffle(live, live, backwards))
    if host_cpu().vector_bytes < 64:
        return scatter(pointer, splat(offset, v.lanes) + lane_ids(v.lanes) * stride, v, mask)
    live = _fit(mask, v.lanes)
    for start in range(0, stride * v.lanes, v.lanes):
        owners = [v.lanes if place % stride else place // stride for place in range(start, start + v.lanes)]
        store(pointer, offset + start, shuffle(v, v, owners), shuffle(live, live.like(False), owners))


def gather_near(
    dtype: DType, pointer: Vec, offset: Vec, least: Vec, picks: Vec, narrow: Vec, reach: Vec, window: Vec, mask: Vec
) -> Vec:
    """The 32-bit elements `picks` after `offset + least`. If the last, `reach`, is near, one load will do.

    A loop around it need not work out again `narrow`, the picks in int32, or `window`, the mask of that load.
    """
    lanes, start = picks.lanes, pointer + (offset + least) * 4
    permute = _PERMUTES.get(lanes) if host_cpu().permutes and 4 * lanes <= host_cpu().vector_bytes else None

    def permuted() -> Vec:
        return intrinsic(str(permute), load(int32, lanes, start, offset.like(0), window), narrow)

    def gathered() -> Vec:
        return gather(int32, start, picks, mask)

    return (either(reach >= lanes, gathered, permuted) if permute else gathered()).view(dtype)


def copy_transposed(target: Vec, target_stride: Vec, source: Vec, source_stride: Vec) -> None:
    """Eight by eight 32-bit elements. Loading by halves leaves only shuffles that stay within a half."""

    def within_halves(a: Vec, b: Vec, picks: tuple[int, ...]) -> Vec:
        return shuffle(a, b, [pick + half for half in (0, 4) for pick in picks])

    for first in (0, 4):
        quarters = [load(float32, 4, source, source_stride * row + first) for row in range(8)]
        a, b, c, d = (shuffle(quarters[row], quarters[row + 4], range(8)) for row in range(4))
        for pair, zipped in enumerate([(0, 8, 1, 9), (2, 10, 3, 11)]):
            ab, cd = within_halves(a, b, zipped), within_halves(c, d, zipped)
            for member, picks in enumerate([(0, 1, 8, 9), (2, 3, 10, 11)]):
                store(target, target_stride * (first + 2 * pair + member), within_halves(ab, cd, picks))


def scatter(pointer: Vec, offsets: Vec, v: Vec, mask: Vec | None = None) -> None:
    offsets, v = broadcast(_as_int64(offsets), to_stored(v))
    if v.lanes == 1:
        store(pointer, offsets, v, mask)
    else:
        addresses = f"<{v.lanes} x ptr> align 1 {element_address(v.dtype, pointer, offsets)}"
        statement(f"call void @llvm.masked.scatter({v}, {addresses}, {_fit(mask, v.lanes)})")


def prefetch(pointer: Vec, byte_offset: Vec) -> None:
    address = element_address(uint8, pointer, require(byte_offset, "the offset", int64, 1))
    statement(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 3, i32 1)")  # to read, into every level, as data


def checked_index(args: Vec, index: Vec, size: Vec, wrap: bool, mask: Vec | None = None) -> Vec:
    """`index`, wrapped if asked, with 0 in dead lanes. If a live lane is out of range, the kernel returns a fault."""
    live = _fit(mask, require(index, "the index", int64).lanes)
    sizes = splat(require(size, "the size", int64, 1), index.lanes)
    wrapped = select(index < 0, index + sizes, index) if wrap else index
    outside = live & (wrapped.view(uint64) >= sizes.view(uint64))
    faulty, record, leave, proceed = (fresh_name() for _ in range(4))
    branch(any_lane(outside), faulty, proceed, rare=True)

    start_block(faulty)
    # Of the threads that fault, only the first writes, so that the index and the size belong together.
    flag = element_address(int64, args, size.like(FAULT_RAISED))
    branch(emit(int64, 1, f"atomicrmw xchg ptr {flag}, i64 1 seq_cst") > 0, leave, record)
    start_block(record)
    set_word(args, size.like(FAULT_INDEX), index.lane(_first_true(outside)))
    set_word(args, size.like(FAULT_SIZE), size)
    statement(f"br label {leave}")
    start_block(leave)
    statement("ret i64 0")

    start_block(proceed)
    return select(live, wrapped, 0)


def element_address(dtype: DType, pointer: Vec, offsets: Vec) -> str:
    base = instruction(f"inttoptr {require(pointer, 'a pointer', int64, 1)} to ptr")
    return instruction(f"getelementptr {dtype.llvm}, ptr {base}, {offsets}")


def _as_int64(offsets: Vec) -> Vec:
    if not offsets.dtype.is_integer:
        raise TypeError(f"offsets must be integers, but are {offsets.dtype}")
    return cast(offsets, int64)


def _fit(mask: Vec | None, lanes: int) -> Vec:
    """The mask of an access to `lanes` lanes. A single lane is live if any lane of a wider mask is."""
    if mask is None:
        return constant(bool_, lanes, True)
    require(mask, "a mask", bool_)
    return any_lane(mask) if lanes == 1 else splat(mask, lanes)


def _as_vector(v: Vec) -> str:
    """`v` as an operand of the masked intrinsics, which take no scalars."""
    if v.lanes > 1:
        return str(v)
    return f"<1 x {v.type}> " + instruction(f"bitcast {v} to <1 x {v.type}>")


def _first_true(mask: Vec) -> Vec:
    if mask.lanes == 1:
        return constant(int32, 1, 0)
    return emit(int32, 1, f"call i32 @llvm.vector.reduce.umin({select(mask, integers(int32, range(mask.lanes)), -1)})")
