"""`Vec`, a value whose operators write LLVM IR, so that the language's functions read as formulas.

A formula is traced once for each combination of argument types. What it leaves is IR text with `str.format` fields:
`{0}`, `{1}`, ... for the arguments and `{site}` for a prefix that keeps the names of each use apart.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from pir import dtypes


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "half", "float", "narrow"]
    bits: int
    llvm: str

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")


bool_ = DType("bool_", "bool", 8, "i1")
SIGNED = {bits: DType(f"int{bits}", "signed", bits, f"i{bits}") for bits in (8, 16, 32, 64)}
UNSIGNED = {bits: DType(f"uint{bits}", "unsigned", bits, f"i{bits}") for bits in (8, 16, 32, 64)}
# The 16-bit floats are bit patterns to LLVM, which would otherwise call into compiler-rt for them.
float16 = DType("float16", "half", 16, "i16")
bfloat16 = DType("bfloat16", "half", 16, "i16")
float32 = DType("float32", "float", 32, "float")
float64 = DType("float64", "float", 64, "double")
int32, int64 = SIGNED[32], SIGNED[64]
uint8, uint16, uint32, uint64 = UNSIGNED.values()
NARROW = [DType(dtype.name, "narrow", 8, "i8") for dtype in dtypes.NARROW]
DTYPES = (bool_, *SIGNED.values(), *UNSIGNED.values(), float16, bfloat16, float32, float64, *NARROW)


@dataclass
class Trace:
    """The IR that one formula has written."""

    lines: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    names: int = 0
    block: str = ""


_trace: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    token = _trace.set(trace)
    try:
        yield trace
    finally:
        _trace.reset(token)


def fresh_name() -> str:
    trace = _trace.get()
    trace.names += 1
    return f"%{{site}}.{trace.names}"


def statement(text: str) -> None:
    _trace.get().lines.append(text)


def declare(signature: str) -> None:
    _trace.get().declarations.add(signature)


def instruction(text: str) -> str:
    """Write an instruction and return the name of its result."""
    name = fresh_name()
    statement(f"{name} = {text}")
    return name


def emit(dtype: DType, lanes: int, text: str) -> Vec:
    return Vec(dtype, lanes, instruction(text))


def llvm_type(element: str, lanes: int) -> str:
    """One lane is a scalar, which LLVM treats far better than a vector of one."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _binary(signed: str, unsigned: str, floating: str = "", boolean: str = "") -> Callable[[Vec, Operand], Vec]:
    opcodes = {"signed": signed, "unsigned": unsigned, "float": floating, "bool": boolean}

    def method(self: Vec, other: Operand) -> Vec:
        if not (opcode := opcodes.get(self.dtype.kind)):
            raise TypeError(f"{signed or floating} is not defined for {self.dtype}")
        return self.binary(opcode, other, bool_ if "cmp" in opcode else self.dtype)

    return method


def _comparison(order: str) -> Callable[[Vec, Operand], Vec]:
    return _binary(f"icmp s{order}", f"icmp u{order}", f"fcmp o{order}", f"icmp u{order}")


class Vec:
    """`lanes` values of one dtype. A Python number beside one takes its dtype; shifts are LLVM's, unguarded."""

    def __init__(self, dtype: DType, lanes: int, name: str) -> None:
        if lanes not in (1, 2, 4, 8, 16, 32, 64):
            raise TypeError(f"lanes must be a power of two up to 64, but is {lanes}")
        self.dtype, self.lanes, self.name = dtype, lanes, name
        self.type = llvm_type(dtype.llvm, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Vec has no value until the kernel runs; use select")

    __add__ = __radd__ = _binary("add", "add", "fadd", "or")
    __sub__ = _binary("sub", "sub", "fsub")
    __mul__ = __rmul__ = _binary("mul", "mul", "fmul", "and")
    __truediv__ = _binary("", "", "fdiv")
    __and__ = _binary("and", "and", boolean="and")
    __or__ = _binary("or", "or", boolean="or")
    __xor__ = _binary("xor", "xor", boolean="xor")
    __lshift__ = _binary("shl", "shl")
    __rshift__ = _binary("ashr", "lshr")
    __eq__ = _binary("icmp eq", "icmp eq", "fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _binary("icmp ne", "icmp ne", "fcmp une", "icmp ne")  # type: ignore[assignment]
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    def __neg__(self) -> Vec:
        return emit(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "float" else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        if self.dtype.kind == "float":
            return intrinsic("fabs", self)
        return select(self < 0, -self, self) if self.dtype.kind == "signed" else self

    def like(self, other: Operand) -> Vec:
        """`other` as a Vec of this type, which it must have if it is a Vec."""
        if not isinstance(other, Vec):
            return constant(self.dtype, self.lanes, other)
        if (other.dtype, other.lanes) != (self.dtype, self.lanes):
            raise TypeError(f"operands must match, but are {self.dtype}x{self.lanes} and {other.dtype}x{other.lanes}")
        return other

    def binary(self, opcode: str, other: Operand, dtype: DType | None = None) -> Vec:
        return emit(dtype or self.dtype, self.lanes, f"{opcode} {self}, {self.like(other).name}")

    def convert(self, opcode: str, dtype: DType) -> Vec:
        if dtype.llvm == self.dtype.llvm:
            return Vec(dtype, self.lanes, self.name)
        return emit(dtype, self.lanes, f"{opcode} {self} to {llvm_type(dtype.llvm, self.lanes)}")

    def view(self, dtype: DType) -> Vec:
        return self.convert("bitcast", dtype)

    def lane(self, index: int | Vec) -> Vec:
        position = index if isinstance(index, Vec) else constant(int32, 1, index)
        return self if self.lanes == 1 else emit(self.dtype, 1, f"extractelement {self}, {position}")

    def halves(self) -> tuple[Vec, Vec]:
        if self.lanes == 2:
            return self.lane(0), self.lane(1)
        middle = self.lanes // 2
        return shuffle(self, self, range(middle)), shuffle(self, self, range(middle, self.lanes))


Operand = Vec | float


def constant(dtype: DType, lanes: int, value: float) -> Vec:
    if dtype.kind == "float":
        if dtype == float32:
            (value,) = struct.unpack("f", struct.pack("f", value))
        text = "0x" + struct.pack(">d", value).hex()
    else:
        text = str(int(value) % (2 if dtype == bool_ else 1 << dtype.bits))
    return Vec(dtype, lanes, text if lanes == 1 else f"splat ({dtype.llvm} {text})")


def integers(dtype: DType, values: Sequence[int]) -> Vec:
    """A constant with one lane for each of `values`."""
    if len(values) == 1:
        return constant(dtype, 1, values[0])
    return Vec(dtype, len(values), f"<{', '.join(f'{dtype.llvm} {value}' for value in values)}>")


def shuffle(low: Vec, high: Vec, picks: Sequence[int]) -> Vec:
    return emit(low.dtype, len(picks), f"shufflevector {low}, {high}, {integers(int32, picks)}")


def splat(v: Vec, lanes: int) -> Vec:
    if v.lanes == lanes:
        return v
    if v.lanes != 1:
        raise TypeError(f"only one lane can be splatted to {lanes}, but there are {v.lanes}")
    first = emit(v.dtype, lanes, f"insertelement {llvm_type(v.dtype.llvm, lanes)} poison, {v}, i32 0")
    return emit(v.dtype, lanes, f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer")


def broadcast(*operands: Vec) -> list[Vec]:
    lanes = max(v.lanes for v in operands)
    return [splat(v, lanes) for v in operands]


def require(v: Vec, role: str, dtype: DType, lanes: int | None = None) -> Vec:
    if v.dtype != dtype or lanes not in (None, v.lanes):
        raise TypeError(f"{role} must be {dtype}x{lanes or v.lanes}, but is {v.dtype}x{v.lanes}")
    return v


def select(mask: Vec, a: Operand, b: Operand) -> Vec:
    model = a if isinstance(a, Vec) else b
    assert isinstance(model, Vec)
    return emit(model.dtype, model.lanes, f"select {require(mask, 'a mask', bool_)}, {model.like(a)}, {model.like(b)}")


def intrinsic(name: str, first: Vec, *rest: Operand) -> Vec:
    """Call `llvm.<name>` on operands of one type. LLVM's parser declares it and derives the type suffix."""
    operands = ", ".join(str(first.like(v)) for v in (first, *rest))
    return emit(first.dtype, first.lanes, f"call {first.type} @llvm.{name}({operands})")


def any_lane(mask: Vec) -> Vec:
    return mask if mask.lanes == 1 else emit(bool_, 1, f"call i1 @llvm.vector.reduce.or({mask})")


def start_block(label: str) -> None:
    statement(f"{label[1:]}:")
    _trace.get().block = label


def _fall_through() -> str:
    """Continue in a new block and return its label: a phi must name a block, and the caller's is unknown."""
    label = fresh_name()
    statement(f"br label {label}")
    start_block(label)
    return label


def branch(condition: Vec, taken: str, otherwise: str, *, rare: bool = False) -> None:
    weights = ', !prof !{{!"branch_weights", i32 1, i32 2000}}' if rare else ""
    statement(f"br {condition}, label {taken}, label {otherwise}{weights}")


def either(condition: Vec, if_true: Callable[[], Vec], if_false: Callable[[], Vec]) -> Vec:
    """Compute only the side that the one-lane `condition` chooses. The first is taken to be the rare one."""
    labels, after, sides = (fresh_name(), fresh_name()), fresh_name(), []
    branch(condition, *labels, rare=True)
    for label, compute in zip(labels, (if_true, if_false), strict=True):
        start_block(label)
        result = compute()
        sides.append(f"[{result.name}, {_trace.get().block}]")
        statement(f"br label {after}")
    start_block(after)
    return emit(result.dtype, result.lanes, f"phi {result.type} {', '.join(sides)}")


def repeat(step: Callable[..., tuple[Vec, Sequence[Vec]]], *initial: Vec) -> Sequence[Vec]:
    """The last state of a do-while loop, where `step(*state)` gives whether to go on and the next state."""
    trace = _trace.get()
    before, body, after = _fall_through(), _fall_through(), fresh_name()
    top = len(trace.lines)
    state = [Vec(v.dtype, v.lanes, fresh_name()) for v in initial]
    again, following = step(*state)
    trace.lines[top:top] = [
        f"{now.name} = phi {now.type} [{first.name}, {before}], [{then.name}, {trace.block}]"
        for now, first, then in zip(state, initial, following, strict=True)
    ]
    branch(again, body, after)
    start_block(after)
    return following
