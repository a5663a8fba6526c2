"""prune: remove what no output or update needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pir import Block, Operation, Program, Tensor, Value
from pir.dims import SymDim
from pir.errors import ArgumentError, did_you_mean
from pir.primitives.collectives import is_home_mark
from pir.program import check_program


def prune(prog: Program, outputs: Iterable[str] | None = None, *, keep_state: bool = True) -> None:
    """Remove every op that no output and no update needs, inside regions too.

    `outputs` names the outputs to keep. Inputs always stay; parameters and buffers do unless `keep_state` is false.
    """
    check_program(prog, "prune")
    if outputs is not None:
        kept = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str | Tensor) else [outputs]
        for name in kept:
            if not isinstance(name, str) or name not in prog.outputs:
                known = did_you_mean(name, prog.outputs) or f"; it has {', '.join(map(repr, prog.outputs))}"
                raise ArgumentError(f"prune: the program has no output named {name!r}{known}")
        prog.remove_results("output", prog.outputs.keys() - kept)
    remove_dead_ops(prog.entry)
    if not keep_state:
        state, updated = {**prog.parameters, **prog.buffers}, prog.updates
        unused = [name for name, value in state.items() if _is_only_marked(value) and name not in updated]
        for mark in [op for name in unused for op in state[name].users]:
            mark.erase()
        prog.remove_arguments(unused)


def remove_dead_ops(block: Block) -> set[SymDim]:
    """Erase the ops that the block's results do not need. For a region, return the outer sizes that the rest use.

    An op is needed for a result, for a size that it finds in its data, or because it is a `require`, prints, holds
    an assumption or places an argument on a mesh.
    """
    sizes: set[SymDim] = set()
    ops = block.ops
    tracks_sizes = block.parent is not None or any(op.defines for op in ops)
    for op in reversed(ops):
        if not (any(result._users for result in op.results) or _is_declaration(op) or sizes.intersection(op.defines)):
            op.erase()
            continue
        if op.name == "cond":
            op = _slimmed_cond(op, sizes)
        elif op.name in ("while", "scan"):
            op = _slimmed_loop(op, sizes)
        for region in op.regions:
            sizes |= remove_dead_ops(region)
        if tracks_sizes:
            sizes |= _used_symbols(op)
            sizes.difference_update(op.defines)
    return sizes


def carried_count(loop: Operation) -> int:
    """How many of a loop's first operands and results are its variables. A scan's others are sequences."""
    count: int = loop.attributes.get("carried", len(loop.results))
    return count


def holds_assumption(op: Operation) -> bool:
    """Whether a branch or loop has an assumption inside. Its results' types rest on that, so it runs even if unused."""
    return op.name in ("cond", "while", "scan") and any(
        inner.name == "require" and inner.attributes.get("assumed") for region in op.regions for inner in region.walk()
    )


def _is_declaration(op: Operation) -> bool:
    return op.name == "require" or is_home_mark(op) or holds_assumption(op) or op.prints


def _is_only_marked(value: Value) -> bool:
    return all(is_home_mark(op) and not op.result.users for op in value.users)


def _used_symbols(op: Operation) -> set[SymDim]:
    return op.mentioned_symbols().union(*(operand.type.symbols for operand in op.operands))


def _live_results(op: Operation, needed_sizes: set[SymDim]) -> set[int]:
    own_sizes = needed_sizes.intersection(op.defines)
    return {position for position, result in enumerate(op.results) if result.users or own_sizes & result.type.symbols}


def _slimmed_cond(op: Operation, needed_sizes: set[SymDim]) -> Operation:
    """The op, less the results that nothing needs."""
    live = sorted(_live_results(op, needed_sizes))
    if len(live) == len(op.results):
        return op
    for branch in op.regions:
        branch.results = [branch.results[position] for position in live]
    return _rebuilt(op, op.operands, live, {})


def _slimmed_loop(loop: Operation, needed_sizes: set[SymDim]) -> Operation:
    """The loop, less the results that nothing needs and whatever it takes or carries only for them."""
    carried = carried_count(loop)
    wanted = _live_results(loop, needed_sizes)
    arguments = _needed_arguments(loop, wanted, carried)
    still_carried = {position for position in arguments if position < carried}
    live = sorted(wanted | still_carried)
    if len(live) == len(loop.results) and len(arguments) == len(loop.operands):
        return loop
    body = loop.regions[-1]
    body.results = [body.results[position] for position in live]
    for region in loop.regions:
        remove_dead_ops(region)
        region.remove_arguments([value for position, value in enumerate(region.arguments) if position not in arguments])
    operands = [loop.operands[position] for position in sorted(arguments)]
    return _rebuilt(loop, operands, live, {"carried": len(still_carried)} if loop.name == "scan" else {})


def _rebuilt(op: Operation, operands: Sequence[Value], live: Sequence[int], changes: Mapping[str, int]) -> Operation:
    """An op in place of `op` that takes over its regions and its live results."""
    assert op.block is not None
    results = [op.results[position] for position in live]
    attributes = {**op.attributes, **changes}
    if op.defines:
        attributes["defines"] = tuple(size for size in op.defines if any(size in result.shape for result in results))
    regions, op.regions = op.regions, ()
    slim = Operation(op.name, operands, [result.type for result in results], attributes, regions, op.location)
    op.block.insert(slim, op)
    slim.adopt(dict(zip(slim.results, results, strict=True)))
    op.erase()
    return slim


def _needed_arguments(loop: Operation, live: set[int], carried: int) -> set[int]:
    """The positions of the loop's arguments that its live results, condition, requirements and prints depend on."""
    body = loop.regions[-1]
    positions = {value: position for region in loop.regions for position, value in enumerate(region.arguments)}
    definers: dict[SymDim, Operation | Value] = {s: op for region in loop.regions for op in region for s in op.defines}
    definers |= {symbol: value for value in body.arguments for symbol in loop.defines if symbol in value.shape}
    pending: list[Operation | Value] = [body.results[position] for position in live]
    pending += [body.arguments[position] for position in live if position < carried]
    pending += [result for test in loop.regions[:-1] for result in test.results]
    pending += [op for region in loop.regions for op in region if _is_declaration(op)]
    seen: set[Operation | Value] = set()
    while pending:
        item = pending.pop()
        if item in seen or item.block not in loop.regions:
            continue
        seen.add(item)
        if isinstance(item, Operation):
            inside = [item, *(inner for region in item.regions for inner in region.walk())]
            pending += [*item.operands, *item.captures()]
            pending += [definers[symbol] for op in inside for symbol in _used_symbols(op) if symbol in definers]
        elif item.op:
            pending.append(item.op)
        elif positions[item] < carried:
            pending += [body.results[positions[item]], body.arguments[positions[item]]]
    return {position for value, position in positions.items() if value in seen}
