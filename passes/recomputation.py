"""recompute: trade time for memory by running part of the forward pass again in the backward part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Tensor, Value, dtypes, scope, trees
from pir.copying import Copier
from pir.errors import ArgumentError
from pir.silencing import silence
from pir.tensor import root_of


def recompute(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, of which a gradient saves only what goes in, and computes the rest again.

    Python calls `fn` once. What it closes over gets its gradient too, its random draws repeat exactly,
    and its updates of state happen once.
    """
    if not callable(fn):
        raise ArgumentError(f"recompute: fn must be a function, but is {fn!r}").at(scope.current_location())
    with scope.all_or_nothing() as added:
        returned = fn(*args, **kwargs)
        handles = [leaf for leaf in trees.leaves(returned) if isinstance(leaf, Tensor)]
        if not handles:
            raise ArgumentError(
                f"recompute: fn must return a Tensor, or tuples, lists or dicts that hold some, but gave {returned!r}"
            ).at(scope.current_location())
    ops = added.ops()
    values = {base: base.value for base in map(root_of, handles)}
    computed = {result for op in ops for result in op.results if result.dtype in dtypes.FLOATS}
    outputs = list(dict.fromkeys(value for value in values.values() if value in computed))
    if not outputs:
        return returned
    region, inputs = _outlined(ops, outputs)
    marker = scope.append_primitive("custom_vjp", [*outputs, *inputs], {"recompute": True}, [region])
    marked = dict(zip(outputs, marker.results, strict=True))
    # The caller gets the very handles that `fn` gave, so a write to one still reaches what it views or updates.
    for base, value in values.items():
        base._value = marked.get(value, value)
    for handle in handles:
        handle._value = handle.value  # a view reads its base again now, not at its next use
    return returned


def as_seen_inside(value: Value) -> Value:
    """One result of a recomputed function may feed another, and there it is still the unmarked value."""
    while (op := value.op) and is_recompute_marker(op) and len(op.results) > 1:
        value = op.operands[op.results.index(value)]
    return value


def is_recompute_marker(op: Operation) -> bool:
    return op.name == "custom_vjp" and bool(op.attributes.get("recompute"))


def _outlined(ops: Sequence[Operation], outputs: Sequence[Value]) -> tuple[Block, list[Value]]:
    """A block that computes `outputs` as `ops` do, and the outer values that are its arguments."""
    inside = {result for op in ops for result in op.results}
    outer = dict.fromkeys(value for op in ops for value in (*op.operands, *op.captures()) if value not in inside)
    block = Block(value.type for value in outer)
    copier = Copier(dict(zip(outer, block.arguments, strict=True)))
    for op in ops:
        copier.op(op, block)
    block.results = [copier.values[output] for output in outputs]
    silence(block.ops)
    remove_dead_ops(block)
    inputs = [value for value in outer if copier.values[value].users]
    block.remove_arguments([argument for argument in block.arguments if not argument.users])
    return block, inputs
