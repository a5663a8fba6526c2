"""What products of narrow numbers need: sums of products of bytes, and looking lanes up in a small table."""

import functools
import operator

from .casts import cast
from .cpu import host_cpu
from .memory import gather, load
from .vectors import SIGNED, DType, Vec, constant, declare, emit, int32, int64, require, select, shuffle, uint8

_MOST_PERMUTES = 8  # more take longer than a gather
_NEON_TABLE = 16  # the entries in four registers, which one tbl reads


def dot(words: Vec, weights: Vec, total: Vec) -> Vec:
    """`total`, plus in each lane the exact products of a word's unsigned bytes or halves with as many int8 weights."""
    lanes, group = require(total, "the total", int32).lanes, weights.lanes // words.lanes
    if group == 4 and host_cpu().dots_bytes and host_cpu().is_arm:
        return _neon_dot(_bytes(words), _bytes(weights), total)
    if group == 4 and host_cpu().dots_bytes:
        name = f"@llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return _call(name, total, words, emit(int32, lanes, f"bitcast {weights} to {total.type}"))
    part = uint8 if group == 4 else SIGNED[16]
    parts = emit(part, weights.lanes, f"bitcast {words} to <{weights.lanes} x {part.llvm}>")
    if group == 2 and host_cpu().is_x86 and lanes < 16:
        name = "@llvm.x86.avx2.pmadd.wd" if lanes == 8 else "@llvm.x86.sse2.pmadd.wd"
        if lanes == 4 or host_cpu().permutes:
            return total + _call(name, parts, cast(weights, part), result=total)
    products = cast(parts, int32) * cast(weights, int32)
    members = (shuffle(products, products, range(member, products.lanes, group)) for member in range(group))
    return total + functools.reduce(operator.add, members)


def _neon_dot(unsigned: Vec, signed: Vec, total: Vec) -> Vec:
    if host_cpu().dots_mixed_signs:
        return _call("@llvm.aarch64.neon.usdot.v4i32.v16i8", total, unsigned, signed)
    # Flipping its sign bit adds 128 to a weight. The excess depends on the row alone, so a tile's columns share it.
    udot, sign = "@llvm.aarch64.neon.udot.v4i32.v16i8", signed.like(128)
    return _call(udot, total, unsigned, signed ^ sign) - _call(udot, total.like(0), unsigned, sign)


def lookup(dtype: DType, size: int, table: Vec, index: Vec) -> Vec:
    """Each lane's entry in a table of 32-bit elements. The index wraps at `size`, a power of two."""
    register = host_cpu().vector_bytes // 4
    if require(index, "the index", int32).lanes > register:
        return joined(*(lookup(dtype, size, table, half) for half in index.halves()))
    reach = 32 if register == 16 and size > 16 else register
    longest = _NEON_TABLE if host_cpu().is_arm else _MOST_PERMUTES * reach
    if not host_cpu().permutes or index.lanes < register or size > longest:
        return gather(dtype, table, index & size - 1)
    if size < register:
        entries = load(int32, size, table, constant(int64, 1, 0))
        parts = [shuffle(entries, entries, [lane % size for lane in range(register)])]
    else:
        parts = [load(int32, register, table, constant(int64, 1, start)) for start in range(0, size, register)]
    if host_cpu().is_arm:
        places = (index & size - 1) * 0x04040404 + 0x03020100  # of each entry's four bytes
        entries = _call(f"@llvm.aarch64.neon.tbl{len(parts)}.v16i8", *map(_bytes, [*parts, places]))
        return emit(dtype, register, f"bitcast {entries} to <{register} x {dtype.llvm}>")
    if reach > register:
        name = "@llvm.x86.avx512.vpermi2var.d.512"
        found = [_call(name, low, index, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    else:
        name = "@llvm.x86.avx512.permvar.si.512" if register == 16 else "@llvm.x86.avx2.permd"
        found = [_call(name, part, index) for part in parts]
    while len(found) > 1:
        is_high, reach = (index & reach) != 0, 2 * reach
        found = [select(is_high, high, low) for low, high in zip(found[::2], found[1::2], strict=True)]
    return found[0].view(dtype)


def pair_sums(a: Vec, b: Vec) -> Vec:
    """The sums of neighbouring lanes: those of a, then those of b."""
    even, odd = (shuffle(a, a.like(b), range(first, 2 * a.lanes, 2)) for first in (0, 1))
    return even + odd


def alternate(a: Vec, b: Vec, size: int, odd: int) -> Vec:
    """The even blocks of `size` lanes, or the `odd` ones, from a and from b in turn."""
    picks = [lane - size + a.lanes if lane & size else lane for lane in range(a.lanes)]
    return shuffle(a, a.like(b), [pick + odd * size for pick in picks])


def joined(low: Vec, high: Vec) -> Vec:
    return shuffle(low, low.like(high), range(2 * low.lanes))


def _bytes(v: Vec) -> Vec:
    count = v.lanes * v.dtype.bits // 8
    return emit(uint8, count, f"bitcast {v} to <{count} x i8>")


def _call(name: str, *operands: Vec, result: Vec | None = None) -> Vec:
    """`result` is a Vec of the type that it gives, if that is not the first operand's."""
    like = operands[0] if result is None else result
    declare(f"{like.type} {name}({', '.join(operand.type for operand in operands)})")
    return emit(like.dtype, like.lanes, f"call {like.type} {name}({', '.join(map(str, operands))})")
