"""prune: remove what no output or update needs."""

from __future__ import annotations

from collections.abc import Iterable

from pir import Block, Operation, Program, Value
from pir.dims import SymDim
from pir.errors import ArgumentError, did_you_mean


def prune(prog: Program, outputs: Iterable[str] | None = None, *, keep_state: bool = True) -> None:
    """Remove every op that no output and no update needs, inside regions too.

    `outputs` names the outputs to keep. Inputs always stay; parameters and buffers do unless `keep_state` is false.
    """
    if outputs is not None:
        kept = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in kept:
            if not isinstance(name, str) or name not in prog.outputs:
                known = did_you_mean(name, prog.outputs) or f"; it has {', '.join(map(repr, prog.outputs))}"
                raise ArgumentError(f"prune: the program has no output named {name!r}{known}")
        prog.remove_results("output", prog.outputs.keys() - kept)
    remove_dead_ops(prog.entry)
    if not keep_state:
        state, updated = {**prog.parameters, **prog.buffers}, prog.updates
        prog.remove_arguments([name for name, value in state.items() if not value.users and name not in updated])


def remove_dead_ops(block: Block, needed: set[SymDim] | None = None) -> None:
    """Erase the ops that the block's results do not need. `needed` gains the outer sizes that the rest use."""
    needed = set() if needed is None else needed
    ops = block.ops
    has_data_sizes = any(op.defines for op in ops)
    track_sizes = has_data_sizes or block.parent is not None
    for op in reversed(ops):
        if op.name == "require":
            needed |= op.mentioned_symbols()
        elif any(result._users for result in op.results) or not needed.isdisjoint(op.defines):
            if op.name in ("cond", "while", "scan"):
                op = _without_dead_results(op, needed)
            for region in op.regions:
                remove_dead_ops(region, needed)
            if track_sizes:
                needed |= _used_symbols(op)
                needed.difference_update(op.defines)
        else:
            op.erase()


def _used_symbols(op: Operation) -> set[SymDim]:
    return op.mentioned_symbols().union(*(operand.type.symbols for operand in op.operands))


def _without_dead_results(op: Operation, needed: set[SymDim]) -> Operation:
    """The control-flow op, less the results that nothing needs and whatever it carries only for them."""
    live = {
        i
        for i, result in enumerate(op.results)
        if result.users or (not needed.isdisjoint(op.defines) and needed & result.type.symbols)
    }
    carried = 0 if op.name == "cond" else op.attributes.get("carried", len(op.results))
    body = op.regions[-1]
    arguments = set(range(len(op.operands))) if op.name == "cond" else _needed_arguments(op, live, carried)
    live |= {position for position in arguments if position < carried}
    if len(live) == len(op.results) and len(arguments) == len(op.operands):
        return op
    results = [op.results[position] for position in sorted(live)]
    for region in op.regions if op.name == "cond" else [body]:
        region.results = [region.results[position] for position in sorted(live)]
    for region in op.regions if op.name != "cond" else ():
        remove_dead_ops(region)
        region.remove_arguments([value for position, value in enumerate(region.arguments) if position not in arguments])
    attributes = dict(op.attributes)
    if "defines" in attributes:
        attributes["defines"] = tuple(s for s in op.defines if any(s in result.shape for result in results))
    if "carried" in attributes:
        attributes["carried"] = sum(position < carried for position in live)
    operands = [op.operands[position] for position in sorted(arguments)]
    regions, op.regions = op.regions, ()
    slim = Operation(op.name, operands, [result.type for result in results], attributes, regions, op.location)
    assert op.block is not None
    op.block.insert(slim, op)
    for position, result in enumerate(results):
        slim.adopt(position, result)
    op.erase()
    return slim


def _needed_arguments(loop: Operation, live: set[int], carried: int) -> set[int]:
    """The positions of the loop's arguments that its live results, its condition and its requirements depend on."""
    body = loop.regions[-1]
    positions = {value: position for region in loop.regions for position, value in enumerate(region.arguments)}
    definers: dict[SymDim, Operation | Value] = {s: op for region in loop.regions for op in region for s in op.defines}
    definers |= {symbol: value for value in body.arguments for symbol in loop.defines if symbol in value.shape}
    pending: list[Operation | Value] = [body.results[position] for position in live]
    pending += [body.arguments[position] for position in live if position < carried]
    pending += [result for test in loop.regions[:-1] for result in test.results]
    pending += [op for region in loop.regions for op in region if op.name == "require"]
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
