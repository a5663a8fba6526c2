"""What a backend takes: which ops, within which limits, and in which dtypes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pir import Operation, Value, dims
from pir import dtypes as all_dtypes
from pir.composite import COMPOSITE_TABLE, op_name_of
from pir.dtypes import BOOL, DType, DTypeLike
from pir.errors import ArgumentError, PirError, RuleError, did_you_mean
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import Rewrite
from pir.types import TensorType

if TYPE_CHECKING:
    from passes.legalize.walk import Walk

Predicate = Callable[[Operation], object]

OP_COST = 1024
"""What it costs to start an op, in elements. Beyond that an op costs its largest tensor."""
RELUCTANT = 10**24
"""The cost of what is to be used only where nothing else fits."""

_TYPICAL_SIZE = 32
_COMPUTE_BOOLS = frozenset({"lt", "le", "eq", "ne", "not", "and", "or", "xor", "select"})
# For each dtype that a target may lack, those that can stand in for it, best first.
_SUBSTITUTES = {
    "int64": "int32",
    "float64": "float32 float16",
    "float32": "float64 float16",
    "float16": "float32",
    "bfloat16": "float32",
    "bool": "int32 float32 float16 int8 uint8",
}


class Refusal(NamedTuple):
    """Why a target does not take an op."""

    op: str
    """The op, by the target's name for it."""
    limit: str = ""
    """The limit that it breaks. Empty if the target only lacks the op."""
    version: int | None = None
    """If it is only the version of the target's format that lacks it: the first that has it."""

    is_about_dtype: bool = False

    @property
    def is_limit(self) -> bool:
        """Whether the target has the op, but not like this."""
        return bool(self.limit) and self.version is None


class Target:
    """The ops that a backend has, and its limits.

    `ops` lists pirkit's op names, or maps them to True or to a predicate on the Operation. `dtypes`, `max_rank` and
    `static_shapes` hold for every tensor that an op reads or writes. Constants and `require` are always legal.
    """

    keeps_requirements = True
    """Whether the result must refuse the sizes that the program refused."""
    folds_weights = False
    """Whether what depends on weights alone may be computed beforehand, where the target cannot compute it."""
    takes_strided_constants = False
    """Whether a folded transpose may stay a view of its weight, so that no second copy is held."""

    def __init__(
        self,
        ops: Iterable[str] | Mapping[str, bool | Predicate] | None,
        *,
        dtypes: Iterable[DTypeLike] | None = None,
        max_rank: int | None = None,
        static_shapes: bool = False,
    ) -> None:
        self.ops = None if ops is None else self._checked_ops(ops)
        if max_rank is not None and (type(max_rank) is not int or max_rank < 1):
            raise ArgumentError(f"max_rank must be a whole number from 1 up, but is {max_rank!r}")
        if not isinstance(static_shapes, bool):
            raise ArgumentError(f"static_shapes must be true or false, but is {static_shapes!r}")
        if dtypes is not None and (isinstance(dtypes, str) or not isinstance(dtypes, Iterable)):
            raise ArgumentError(f"dtypes must be a list of dtypes, but is {dtypes!r}")
        self.dtypes = None if dtypes is None else frozenset(map(all_dtypes.as_dtype, dtypes))
        self.max_rank, self.static_shapes = max_rank, static_shapes
        self.conversions: dict[DType, DType] = {}
        """For each dtype that it lacks, the one that stands in."""
        for name, others in _SUBSTITUTES.items() if self.dtypes is not None else ():
            fitting = [dtype for dtype in map(all_dtypes.as_dtype, others.split()) if dtype in (self.dtypes or ())]
            if fitting and all_dtypes.as_dtype(name) not in (self.dtypes or ()):
                self.conversions[all_dtypes.as_dtype(name)] = fitting[0]

    def __repr__(self) -> str:
        return f"<Target of {'all' if self.ops is None else len(self.ops)} ops>"

    # What follows is for the pass, and for the targets of pirkit's own formats, which override it.

    def has(self, name: str) -> bool:
        return self.ops is None or name in self.ops

    def stored(self, dtype: DType) -> DType:
        """The dtype in which the target holds a value of `dtype`."""
        return self.conversions.get(dtype, dtype)

    def refusal(self, op: Operation) -> Refusal | None:
        """None if the target takes the op."""
        if not self.has(op.name):
            return Refusal(op.name)
        makes_bool = op.name == "cast" and op.result.dtype == BOOL
        is_logic = op.name in _COMPUTE_BOOLS and BOOL in (op.operands[0].dtype, op.result.dtype)
        if BOOL in self.conversions and (makes_bool or is_logic or _needs_real_bools(op)):
            return Refusal(op.name, "the target has no bool", is_about_dtype=True)
        for value in (*op.operands, *op.results) if op.name == "bitcast" else ():
            if value.dtype in self.conversions:
                return Refusal(op.name, f"the target's dtypes lack {value.dtype}, and its stand-in has other bits")
        for value in (*op.operands, *op.results):
            if limit := self.broken_limit(value.type):
                return Refusal(op.name, limit)
        predicate = self.ops and self.ops[op.name]
        if callable(predicate) and not self.asked(predicate, op):
            operands = ", ".join(str(value.type) for value in op.operands)
            return Refusal(op.name, f"the target's predicate for {op.name} refuses it, on {operands}")
        return None

    def broken_limit(self, tensor: TensorType) -> str:
        """Which of the limits on every tensor this one breaks, if any."""
        if self.max_rank is not None and tensor.ndim > self.max_rank:
            return f"max_rank is {self.max_rank}, but {tensor} has rank {tensor.ndim}"
        if self.static_shapes and tensor.symbols:
            return f"static_shapes is set, but {tensor} has a dynamic size"
        if self.dtypes is not None and self.stored(tensor.dtype) not in self.dtypes:
            return f"the target's dtypes lack {tensor.dtype}"
        return ""

    def asked(self, predicate: Predicate, op: Operation) -> bool:
        """The predicate's answer for the op, in the dtypes that it will have."""
        try:
            with self._converted([*op.operands, *op.results]):
                return bool(predicate(op))
        except PirError:
            raise
        except Exception as error:
            raise RuleError(f"the predicate for {op.name} raised {type(error).__name__}: {error}").at(
                op.location
            ) from error

    def cost(self, op: Operation) -> int:
        if op.name == "reshape":
            return OP_COST
        shapes = (value.type.shape for value in (*op.operands, *op.results))
        return OP_COST + max((math.prod(n if type(n) is int else _TYPICAL_SIZE for n in s) for s in shapes), default=0)

    def raisable(self) -> list[str]:
        """The composites that it takes whole, and that are therefore worth finding in smaller ops."""
        return [name for name in self.ops or () if name in COMPOSITE_TABLE]

    def conversions_of(self, op: Operation) -> Sequence[Rewrite]:
        """The ways from the op to the format's own ops, which are tried in their order, before any other rewrite."""
        return ()

    def constant_operands(self, op: Operation) -> Sequence[Value]:
        """Those that have to be constants or weights, and so are computed beforehand if they can be."""
        return ()

    def name_of(self, op: Operation) -> str:
        """What reports and errors call the op."""
        return op.name

    def is_final(self, op: Operation) -> bool:
        """Whether it is an op of the format's own, which no rewrite can replace."""
        return False

    def is_lazy(self, op: Operation) -> bool:
        """Whether an op of the format's own is legalised only if a legal op turns out to use it."""
        return False

    def hint(self, op: Operation, lacking: Sequence[str]) -> str:
        """What else would help with an op that cannot be legalised without the ops `lacking`."""
        return ""

    def prepare(self, walk: Walk, freeze: bool) -> None:
        """Edit the program before it is legalised."""

    def finish(self, walk: Walk) -> None:
        """Add, and legalise, what the format needs around a legal program."""

    def with_ops(self, names: Iterable[str]) -> Self:
        richer = copy.copy(self)
        richer.ops = None if self.ops is None else dict.fromkeys(names, True) | self.ops
        return richer

    def host(self) -> Target:
        """The target of the ops that fall back: it takes everything."""
        return Target(None)

    def _checked_ops(self, ops: Any) -> dict[str, bool | Predicate]:
        if isinstance(ops, str) or not isinstance(ops, Iterable):
            raise ArgumentError(f"a Target takes a list of op names, or a mapping from them, but got {ops!r}")
        given = ops.items() if isinstance(ops, Mapping) else ((name, True) for name in ops)
        checked: dict[Any, Any] = {
            op_name_of(name): rule for name, rule in given
        }  # an op's function stands for its name
        for name, rule in checked.items():
            if not isinstance(name, str) or not (callable(rule) or isinstance(rule, bool | np.bool_)):
                raise ArgumentError(f"a Target maps op names to True or a predicate, but has {name!r}: {rule!r}")
        return {name: rule for name, rule in checked.items() if rule}

    def check_names(self, known: Iterable[str]) -> None:
        """`known` are the composites that a program brings along. A rule may be registered after its target."""
        names = {*PRIMITIVE_TABLE, *COMPOSITE_TABLE, *known}
        for name in sorted(set(self.ops or ()) - names):
            raise ArgumentError(f"the target lists {name!r}, but no op has that name{did_you_mean(name, names)}")

    @contextmanager
    def _converted(self, values: Sequence[Value]) -> Iterator[None]:
        own = {value: value.type for value in values if value.dtype in self.conversions}
        for value, tensor in own.items():
            value.type = TensorType(self.stored(tensor.dtype), tensor.shape)
        try:
            yield
        finally:
            for value, tensor in own.items():
                value.type = tensor


def _needs_real_bools(op: Operation) -> bool:
    """Whether the numbers 0 and 1 will not do: a condition is a bool, and the largest of no numbers is not 0."""
    if op.name in ("reduce_max", "reduce_min") and op.result.dtype == BOOL:
        return not all(dims.is_nonnegative(op.operands[0].shape[axis] - 1) for axis in op.attributes["axes"])
    return op.name in ("cond", "while", "nonzero")
