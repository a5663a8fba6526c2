"""Tracing the `vjp` of a composite into the region of a custom_vjp op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from pir import dtypes, scope, trees
from pir.attributes import Slot, nested_items
from pir.errors import Location, RuleError
from pir.ir import Block, Value
from pir.ops.operands import as_tensor, full, with_shape
from pir.rule_arguments import fill_slots, rebound, refuse_writes
from pir.tensor import Tensor
from pir.types import TensorType

vjps_being_traced: ContextVar[frozenset[str]] = ContextVar("pir_vjps_being_traced", default=frozenset())


def backward_region(
    name: str,
    vjp: Callable[..., Any],
    signature: inspect.Signature,
    arguments: Mapping[str, Any],
    returned: Any,
    operands: Sequence[TensorType],
    state: Collection[int],
) -> Block:
    """(cotangents, results, operands) to a gradient for each operand, for a call of a rule that gave `returned`."""
    results = [result.type for result in trees.leaves(returned)]
    block = Block([*results, *results, *operands])
    handles = [Tensor(argument) for argument in block.arguments]
    count = len(results)
    cotangent, output = trees.rebuild(returned, handles), trees.rebuild(returned, handles[count:])
    inputs = handles[2 * count :]
    what = f"the vjp of {name!r}"
    refuse_writes(what, arguments, inputs, state)
    try:
        call = rebound(arguments, signature, inspect.signature(vjp), cotangent, output)
    except TypeError as error:
        raise RuleError(f"{what} must take ({', '.join(['cotangent', 'output', *arguments])}): {error}") from None
    token = vjps_being_traced.set(vjps_being_traced.get() | {name})
    try:
        with scope.entered(scope.Scope(block, frozenset({block}), location=Location(rules=("vjp",)))):
            given = vjp(*fill_slots(call.args, inputs), **fill_slots(call.kwargs, inputs))
            gradients = _without_spare_entries(nested_items(given), nested_items(arguments), len(inputs))
            if len(gradients) != len(inputs):
                raise RuleError(
                    f"{what} must give {len(inputs)} gradients or Nones, one for each tensor of this call, "
                    f"but gave {len(gradients)}"
                )
            block.results = [_checked(g, x, what) for g, x in zip(gradients, operands, strict=True)]
    finally:
        vjps_being_traced.reset(token)
    return block


def _without_spare_entries(gradients: list[Any], arguments: list[Any], count: int) -> list[Any]:
    """A vjp may also give None for optional tensors that a call leaves out, and for attributes after the tensors."""
    last_tensor = max((place for place, item in enumerate(arguments) if isinstance(item, Slot)), default=0)
    if len(gradients) <= count or any(type(item) in (int, float) for item in arguments[:last_tensor]):
        return gradients  # a number may stand for a tensor, and then its entry would pass for the next one's
    places = [item for item in arguments if item is None or isinstance(item, Slot)]
    if len(gradients) <= len(places):
        gradients = [g for g, place in zip(gradients, places, strict=False) if place or g is not None]
    return gradients[:count] if all(gradient is None for gradient in gradients[count:]) else gradients


def _checked(gradient: Any, operand: TensorType, what: str) -> Value:
    if gradient is None or operand.dtype not in dtypes.FLOATS:
        return full(operand.shape, 0, operand.dtype).value
    tensor = with_shape(as_tensor(gradient), operand.shape, f"a gradient from {what}")
    scope.check_visible(tensor.value, what)
    return tensor.astype(operand.dtype).value
