"""The kernel language: every name and operator that a kernel's source may use, and the formula behind each.

A kernel is `def kernel(args, begin, end, scratch)` over two kinds of value. *Plain* ones are Python's own ints,
booleans and float literals: they index, count and branch. The rest are vectors, which never change dtype unasked.
Wherever a vector is expected, a plain value stands for one lane of int64, bool_ or float64.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from . import arithmetic, elementary, memory, products, system
from .casts import bitcast, cast, widen
from .vectors import DTYPES, DType, Vec, bool_, broadcast, int64, require, select, splat

Formula = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Builtin:
    """A function of the language."""

    name: str
    formula: Formula
    literals: tuple[int, ...] = ()  # the positions of arguments that the formula takes as Python values
    plain_result: bool = False
    on_plain: Formula | None = None  # replaces `formula`, and gives a plain result, if every argument is plain


def _elementwise(formula: Formula) -> Formula:
    """Splat one-lane operands, and compute 16-bit floats in float32."""

    def apply(*operands: Vec) -> Vec:
        dtype = operands[0].dtype
        if any(v.dtype != dtype for v in operands):
            raise TypeError("the operands must have one dtype; cast them")
        result = formula(*broadcast(*map(widen, operands)))
        return result if result.dtype == bool_ else cast(result, dtype)

    return apply


def _floating(formula: Formula) -> Formula:
    def apply(*operands: Vec) -> Vec:
        if operands[0].dtype.kind != "float":
            raise TypeError("the operands must be floats")
        return formula(*operands)

    return _elementwise(apply)


def _plain(formula: Formula) -> Formula:
    """Python's mixing of booleans with ints."""

    def apply(*operands: Vec) -> Vec:
        if {v.dtype for v in operands} == {bool_, int64}:
            return formula(*(cast(v, int64) for v in operands))
        return formula(*operands)

    return apply


def _index_arithmetic(opcode: str) -> Formula:
    """Promising LLVM no overflow lets it turn index expressions into pointer increments."""
    return lambda a, b: _integer(a).binary(f"{opcode} nsw", _integer(b))


def _const(dtype: DType, literal: Vec) -> Vec:
    return cast(literal, dtype)


def _integer(v: Vec) -> Vec:
    if v.lanes != 1 or not (v.dtype.is_integer or v.dtype == bool_):
        raise TypeError("the operand must be one lane of an integer or bool dtype")
    return cast(v, int64)


def _truth(v: Vec) -> Vec:
    return require(cast(v, bool_), "a condition", bool_, 1)


def _operator(name: str, formula: Formula | None = None, on_plain: Formula | None = None) -> Builtin:
    formula = formula or getattr(operator, name)
    return Builtin(name, _elementwise(formula), on_plain=on_plain or _plain(formula))


def _extremum(name: str, choose: Formula) -> Builtin:
    def formula(*operands: Vec) -> Vec:
        return reduce(choose, operands)

    return _operator(name, formula)


_OPERATORS = [
    *(_operator(name, on_plain=_index_arithmetic(name)) for name in ("add", "sub", "mul")),
    *(_operator(name) for name in ("truediv", "neg", "and_", "or_", "xor", "invert")),
    *(_operator(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    _operator("floordiv", arithmetic.floor_divide),
    _operator("mod", arithmetic.remainder),
    _operator("lshift", arithmetic.shift_left),
    _operator("rshift", arithmetic.shift_right),
    Builtin("not_", lambda v: ~_truth(v), plain_result=True),
]

# What Python's own operators and functions mean in a kernel. `range` is the compiler's.
PYTHON_CALLABLES: dict[object, Builtin] = {
    **{getattr(operator, entry.name): entry for entry in _OPERATORS},
    **{vars(operator)[name]: entry for entry in _OPERATORS if (name := f"i{entry.name.rstrip('_')}") in vars(operator)},
    min: _extremum("min", arithmetic.minimum),
    max: _extremum("max", arithmetic.maximum),
    abs: _operator("abs"),
    bool: Builtin("bool", _truth, plain_result=True),
}

_FUNCTIONS = [
    Builtin("const", _const),
    Builtin("splat", splat, literals=(1,)),
    Builtin("lane_ids", memory.lane_ids, literals=(0,)),
    Builtin("first_lanes", memory.first_lanes, literals=(1,)),
    Builtin("lane_excess", memory.lane_excess, literals=(2,)),
    Builtin("lane_bits", memory.lane_bits, plain_result=True),
    Builtin("trailing_zeros", memory.trailing_zeros, plain_result=True),
    Builtin("integer", _integer, plain_result=True),
    Builtin("cast", cast),
    Builtin("bitcast", bitcast),
    # Memory.
    Builtin("word", memory.word, plain_result=True),
    Builtin("set_word", memory.set_word),
    Builtin("load", memory.load, literals=(1,)),
    Builtin("load_strided", memory.load_strided, literals=(1,)),
    Builtin("load_shuffled", memory.load_shuffled, literals=(1, 4)),
    Builtin("gather_near", memory.gather_near),
    Builtin("store", memory.store),
    Builtin("store_shuffled", memory.store_shuffled, literals=(3,)),
    Builtin("stream", memory.stream),
    Builtin("fence", memory.fence),
    Builtin("gather", memory.gather),
    Builtin("gather_pairs", memory.gather_pairs),
    Builtin("scatter", memory.scatter),
    Builtin("copy_transposed", memory.copy_transposed),
    Builtin("prefetch", memory.prefetch),
    Builtin("checked_index", memory.checked_index, literals=(3,)),
    # Elementwise.
    Builtin("select", lambda mask, a, b: select(*broadcast(mask, a, b))),
    Builtin("maximum", _elementwise(arithmetic.maximum)),
    Builtin("minimum", _elementwise(arithmetic.minimum)),
    Builtin("absolute", _elementwise(abs)),
    Builtin("power", _elementwise(elementary.power)),
    Builtin("fma", _elementwise(arithmetic.fma)),
    Builtin("fma_unless_hole", _floating(arithmetic.fma_unless_hole)),
    Builtin("fmod", _floating(arithmetic.fmod)),
    Builtin("threefry", _elementwise(arithmetic.threefry)),
    *(Builtin(name, _elementwise(arithmetic.rounding(name))) for name in ("floor", "ceil", "rint")),
    *(Builtin(name, _floating(formula)) for name, formula in elementary.FUNCTIONS.items()),
    # Across lanes.
    Builtin("dot", products.dot),
    Builtin("lookup", products.lookup, literals=(1,)),
    Builtin("pair_sums", products.pair_sums),
    Builtin("alternate", products.alternate, literals=(2, 3)),
    Builtin("joined", products.joined),
    Builtin("low_half", lambda v: v.halves()[0]),
    Builtin("high_half", lambda v: v.halves()[1]),
    Builtin("spread_last", lambda v: splat(v.lane(v.lanes - 1), v.lanes)),
    Builtin("running_sums", arithmetic.running_sums),
    Builtin("reduce_add", arithmetic.reduction(operator.add)),
    Builtin("reduce_mul", arithmetic.reduction(operator.mul)),
    Builtin("reduce_max", arithmetic.reduction(arithmetic.maximum)),
    Builtin("reduce_min", arithmetic.reduction(arithmetic.minimum)),
    # For the driver.
    Builtin("call_kernel", system.call_kernel),
    Builtin("this_run", system.this_run, plain_result=True),
    Builtin("float_mode", system.float_mode, plain_result=True),
    Builtin("set_float_mode", system.set_float_mode),
    Builtin("stack_words", system.stack_words, plain_result=True),
    Builtin("atomic_word", system.atomic_word, plain_result=True),
    Builtin("publish_word", system.publish_word),
    Builtin("atomic_add", system.atomic_add),
    Builtin("compare_and_swap", system.compare_and_swap, plain_result=True),
    Builtin("pause", system.pause),
    *(Builtin(name, system.c_function(name), plain_result=True) for name in system.C_FUNCTIONS),
]

GLOBALS: dict[str, object] = {
    "inf": math.inf,
    "nan": math.nan,
    **{dtype.name: dtype for dtype in DTYPES},
    **{function.name: function for function in _FUNCTIONS},
}
