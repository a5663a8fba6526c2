"""Python numbers that are known only at the run, and the checks on them.

Most never get here: a size that follows from the inputs' sizes is a dim already. The rest are 0-d tensors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from pir import Tensor, dtypes
from pir.dims import Dim, SymDim
from pir.errors import UnsupportedError
from pir.ops import assume
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, Conversion, converts, demand
from pirkit.formats.torch_import.tensors import is_known

_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **{name: name for name in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    **{name: name for name in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)},
    **{name: name for name in (operator.and_, operator.or_, operator.lshift, operator.rshift)},
    **{name: name for name in (operator.neg, operator.pos, operator.abs, operator.truediv, operator.pow)},
    math.floor: pk.floor,
    math.ceil: pk.ceil,
    math.trunc: pk.trunc,
    torch.sym_int: pk.trunc,
    torch.sym_float: operator.pos,
    torch.sym_max: pk.maximum,
    torch.sym_min: pk.minimum,
    torch.sym_not: pk.logical_not,
    torch.sym_ite: pk.where,
    **{getattr(torch, f"_sym_{name}"): getattr(pk, name) for name in ("sqrt", "sin", "cos", "tan", "tanh", "log2")},
}


def _on_numbers(function: Callable[..., Tensor]) -> Conversion:
    def compute(call: Call, *numbers: Any) -> Tensor:
        examples = [call.example, *map(call.argument_example, range(len(numbers)))]
        is_real = any(isinstance(example, float | torch.SymFloat) for example in examples)
        return function(*(pk.constant(number, dtypes.FLOAT64 if is_real else dtypes.INT64) for number in numbers))

    return compute


for _target, _function in _FUNCTIONS.items():
    converts(_target)(_on_numbers(_function))


@converts(round)
def rounded(call: Call, number: Any, digits: int | None = None) -> Tensor:
    if digits is not None:
        raise UnsupportedError("Python rounds to digits in decimal, which floats cannot repeat")
    return pk.round(pk.constant(number, dtypes.FLOAT64))


converts(torch.sym_sum)(lambda call, terms: pk.add_n([pk.constant(term, dtypes.INT64) for term in terms]))
converts("_local_scalar_dense")(lambda call, x: pk.stop_gradient(x.reshape([])))
converts("sym_size.int")(lambda call, x, axis: x.shape[axis])
converts("sym_numel")(lambda call, x: x.size)


@converts("sym_stride.int", "sym_storage_offset")
def traced_layout(call: Call, *_: Any) -> Dim:
    return call.dims([call.example])[0]


@converts("sym_is_contiguous")
def is_contiguous(call: Call, *_: Any) -> bool:
    if not is_known(call.example) and not is_known(torch.sym_not(call.example)):
        raise UnsupportedError("the answer depends on the sizes")
    return is_known(call.example)


@converts("_assert_tensor_metadata")
def checked_by_tracing(call: Call, *args: Any, **kwargs: Any) -> None:
    """Dtypes and ranks are static here, so what held while tracing holds at each run."""


@converts("sym_constrain_range", "sym_constrain_range_for_size")
def constrain_range(call: Call, number: Any, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        demand(pk.constant(number, dtypes.INT64) >= min, f"a number must be at least {min}")
    if max is not None:
        demand(pk.constant(number, dtypes.INT64) <= max, f"a number must be at most {max}")


@converts("_assert_async", "_assert_async.msg")
def assert_tensor(call: Call, condition: Tensor, message: str = "an assertion of the model failed") -> None:
    demand(condition, message)


@converts("_assert_scalar")
def assert_number(call: Call, condition: Any, message: str) -> None:
    example = call.argument_example(0)
    relation = example.node.expr if isinstance(example, torch.SymBool) else None
    if relation is not None and getattr(relation, "rel_op", None) in ("==", ">=", "<="):
        left, right = map(call.importer.sizes.of_expression, relation.args)
        if isinstance(left, int | SymDim) and isinstance(right, int | SymDim):
            left, right = (right, left) if relation.rel_op == "<=" else (left, right)
            assume(left, "==" if relation.rel_op == "==" else ">=", right, message)
            return
    if condition is not True:
        demand(pk.constant(condition), message)
