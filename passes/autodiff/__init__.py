"""grad: reverse-mode differentiation, which appends ops to the open program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from passes.autodiff.flow import GradientFlow
from passes.autodiff.replay import replay
from passes.autodiff.sweep import Sweep
from passes.autodiff.versions import versions_read
from passes.pruning import remove_dead_ops
from passes.recomputation import as_seen_inside
from pir import Block, Operation, Tensor, Value, dtypes, scope
from pir.collector import collector_paused
from pir.errors import ArgumentError, DTypeError
from pir.ops import constant, full, with_shape, zeros_like
from pir.ops.control import Region
from pir.tensor import history


def grad(y: Any, xs: Iterable[Tensor | Value] | Tensor | Value, cotangent: Any = None) -> list[Tensor]:
    """The gradient of `sum(y * cotangent)` with respect to each of `xs`, as ops that can be differentiated again.

    `cotangent` has the shape of `y`, and is ones by default. Several `y` and cotangents may be given as sequences.
    An x that `y` does not depend on gets zeros. Of an x that has been written since `y` read it, the value read counts.
    """
    y = y if isinstance(y, Tensor | Value) else _listed(y)
    with scope.at_location(scope.current_location()):
        sources = _sources(_real_values(y, "y"), _listed(xs))
        found = gradients(y, sources, cotangent)
        if sources and (block := sources[0].block) and (prog := block.program) and prog.initializers:
            trained = set(sources)  # so they are no constants, whatever their file said
            prog.initializers -= {name for name, x in prog.parameters.items() if x in trained}
        return [zeros_like(x) if gradient is None else gradient for x, gradient in zip(sources, found, strict=True)]


def gradients(y: Any, xs: Sequence[Value], cotangent: Any = None) -> list[Tensor | None]:
    """`grad`, with None for an x that no gradient reaches."""
    ys = _real_values(y, "y")
    seeds = [cotangent] if isinstance(y, Tensor | Value) else [None] * len(ys) if cotangent is None else cotangent
    if not isinstance(seeds, Sequence) or len(seeds) != len(ys):
        raise ArgumentError(f"grad: {len(ys)} ys need a sequence of as many cotangents, but got {cotangent!r}")
    # The backward part is drafted apart, so that neither its dead ops nor a failure leave a trace.
    draft = Region(Block(), None)
    try:
        with collector_paused():
            with draft.opened():
                sweep = Sweep(xs, GradientFlow())
                sweep.run(_ops_leading_to(ys), ys, [_seed(*pair) for pair in zip(ys, seeds, strict=True)])
                reached = [x for x in xs if x in sweep.cotangents]
                draft.block.results = [sweep.cotangents[x].value for x in reached]
            _remove_all_dead_ops(draft.block)
            found = dict(zip(reached, replay(draft.block, prints=True).results, strict=True))
    finally:
        draft.block.discard()
    return [Tensor(found[x]) if x in found else None for x in xs]


def _remove_all_dead_ops(block: Block) -> None:
    """A loop lets go of a sequence only once the regions inside it have, so each level of nesting takes a pass."""
    for _ in range(max((len(inner.ancestors()) for inner in block.nested_blocks()), default=1)):
        remove_dead_ops(block)


def _sources(ys: Sequence[Value], xs: Sequence[Any]) -> list[Value]:
    """The present value of each x if `ys` depend on that, and otherwise the earlier one that they read."""
    sources = [as_seen_inside(x) for x in _real_values(xs, "each of xs")]
    written = {place: past for place, x in enumerate(xs) if isinstance(x, Tensor) and len(past := history(x)) > 1}
    for place, read in zip(written, versions_read(ys, list(written.values())), strict=True):
        if read and sources[place] not in read:
            if len(read) > 1:
                raise ArgumentError(
                    f"grad: y reads xs[{place}] both before and after a write to it, and it has been written again "
                    "since; to say which value is meant, keep its .copy() and pass that"
                )
            sources[place] = read[0]
    return sources


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor | str) else [given]


def _real_values(given: Any, what: str) -> list[Value]:
    values = []
    for item in _listed(given):
        if not isinstance(item, Tensor | Value):
            raise ArgumentError(f"grad: {what} must be a Tensor or a Value, but got {type(item).__name__}")
        if item.dtype not in dtypes.FLOATS:
            raise DTypeError(
                f"grad: {what} must be floating-point, but got {item.type}; an integer or a bool has no gradient"
            )
        values.append(item.value if isinstance(item, Tensor) else item)
        scope.check_visible(values[-1], "grad")
    return values


def _seed(y: Value, cotangent: Any) -> Tensor:
    if cotangent is None or isinstance(cotangent, int | float | np.number):
        return full(y.shape, 1 if cotangent is None else cotangent, y.dtype)
    seed = with_shape(constant(cotangent, y.dtype), y.shape, "grad: the cotangent, like y,")
    scope.check_visible(seed.value, "grad")
    return seed


def _ops_leading_to(values: Sequence[Value]) -> list[Operation]:
    """In program order. Inside a branch or loop, the ops of the blocks around it come first."""
    needed: set[Operation] = set()
    outer_blocks: dict[Any, dict[Any, None]] = {value.block: {} for value in values}
    pending = list(values)
    while pending:
        op = pending.pop().op
        if op and op not in needed:
            needed.add(op)
            used = [*op.operands, *op.captures()]
            outer_blocks.setdefault(op.block, {}).update({v.block: None for v in used if v.block is not op.block})
            pending += used
    return [op for block in TopologicalSorter(outer_blocks).static_order() for op in block.ops if op in needed]
