"""cond, while and scan as If, Loop and Scan, or without them where that is exact."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pir import Block, Operation, dims, dtypes
from pir.dims import Dim, SymDim
from pir.types import TensorType
from pirkit.formats.onnx_export.folding import uniform_data
from pirkit.formats.onnx_export.forms import LOOP_ITEM, LOOP_STACK
from pirkit.formats.onnx_export.gaps import FIX_SIZES, Gap
from pirkit.formats.onnx_export.graph import Graph, Term, Wire, as_term
from pirkit.formats.onnx_export.target import Lacking

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.translation import Translator

RunRegion = Callable[[Block, Sequence[Term]], list[Term]]

_COUNT = TensorType(dtypes.INT64, ())
_FLAG = TensorType(dtypes.BOOL, ())
_LONGEST_UNROLLED = 1024
_MAY_FAIL = frozenset({"gather", "scatter", "while", "require", "read_dim", "foreign"})


def branch(translator: Translator, op: Operation, operands: Sequence[Term], run: RunRegion) -> list[Term]:
    (predicate,) = operands
    if (decided := uniform_data(predicate)) is not None:
        return run(op.regions[0 if decided else 1], ())
    types = [translator.type_of(result) for result in op.results]
    if not translator.builder.target.has("If") and not op.defines and all(map(_is_harmless, op.regions)):
        with translator.inner_sizes():
            choices = zip(*(run(region, ()) for region in op.regions), types, strict=True)
        return [translator.apply("select", [_spread(predicate, result), x, y], result) for x, y, result in choices]
    graphs = {}
    for name, region in zip(("then_branch", "else_branch"), op.regions, strict=True):
        with translator.builder.subgraph() as graphs[name], translator.inner_sizes():
            translator.finish(run(region, ()))
    return _steering_node(translator, "If", op, [predicate.wire], types, graphs)


def _spread(predicate: Term, result: TensorType) -> Term:
    return predicate._replace(type=TensorType(dtypes.BOOL, result.shape))


def _is_harmless(block: Block) -> bool:
    """Whether the block may run though it is not taken: it ends, and cannot fail."""
    return all(_is_harmless(op.body.block) if op.body else op.name not in _MAY_FAIL for op in block.walk())


def loop(translator: Translator, op: Operation, operands: Sequence[Term], run: RunRegion) -> list[Term]:
    """Loop tests at the end of its body, so the condition is written twice."""
    builder, (test, body) = translator.builder, op.regions
    types = [translator.type_of(result) for result in op.results]

    def goes_on(carried: Sequence[Term]) -> Term:
        with translator.inner_sizes():
            translator.bind_carried(types, carried, op.defines)
            return run(test, list(map(as_term, (term.wire for term in carried), types)))[0]

    initial = [translator.exposed(term) for term in operands]
    starts = goes_on(initial)
    with builder.subgraph() as graph, translator.inner_sizes():
        carried = _loop_arguments(translator, graph, types)[2:]
        translator.bind(carried, op.defines)
        following = [translator.exposed(term) for term in run(body, carried)]
        translator.finish([goes_on(following), *following])
    limit = op.attributes["max_iterations"]
    most = None if limit is None else _count(translator, limit)
    inputs = [most, starts.wire, *(term.wire for term in initial)]
    return _steering_node(translator, "Loop", op, inputs, types, {"body": graph})


def scan(translator: Translator, op: Operation, operands: Sequence[Term], run: RunRegion) -> list[Term]:
    target, length = translator.builder.target, translator.dim(op.attributes["length"])
    has_scan = target.has("Scan") and target.opset >= 9 and len(operands) > op.attributes["carried"]
    if length == 0:
        write = _unrolled
    elif has_scan and (dims.is_nonnegative(length - 1) or not target.has("Loop")):  # runtimes refuse an empty Scan
        write = _as_scan
    elif not target.has("Loop") and isinstance(length, int) and length <= _LONGEST_UNROLLED:
        write = _unrolled
    else:
        write = _as_loop
    return write(translator, op, operands, run, length)


def _as_scan(
    translator: Translator, op: Operation, operands: Sequence[Term], run: RunRegion, length: Dim
) -> list[Term]:
    (body,), carried = op.regions, op.attributes["carried"]
    inputs = [translator.exposed(term).wire for term in operands]
    with translator.builder.subgraph() as graph, translator.inner_sizes():
        graph.inputs = [_argument(translator, translator.type_of(argument)) for argument in body.arguments]
        translator.finish(run(body, graph.inputs))
    attributes: dict[str, Any] = {"body": graph, "num_scan_inputs": len(operands) - carried}
    if op.attributes["reverse"]:
        attributes["scan_input_directions"] = [1] * (len(operands) - carried)
        attributes |= {"scan_output_directions": [1] * (len(op.results) - carried)} if op.results[carried:] else {}
    return _steering_node(translator, "Scan", op, inputs, list(map(translator.type_of, op.results)), attributes)


def _as_loop(
    translator: Translator, op: Operation, operands: Sequence[Term], run: RunRegion, length: Dim
) -> list[Term]:
    builder, carried, reverse = translator.builder, op.attributes["carried"], op.attributes["reverse"]
    types = [translator.type_of(result) for result in op.results]
    initial = [translator.exposed(term).wire for term in operands[:carried]]
    xs = [translator.spelt_out(term) for term in operands[carried:]]
    inputs = [_count(translator, length), builder.constant(np.array(True)).wire, *initial]
    with builder.subgraph() as graph, translator.inner_sizes():
        step, goes_on, *carry = _loop_arguments(translator, graph, types[:carried])
        translator.finish([goes_on, *run(op.regions[0], [*carry, *_items(translator, xs, step, reverse)])])
    results = _steering_node(translator, "Loop", op, inputs, types, {"body": graph})
    return results[:carried] + [translator.apply(LOOP_STACK, [y], y.type, reverse=reverse) for y in results[carried:]]


def _unrolled(
    translator: Translator, op: Operation, operands: Sequence[Term], run: RunRegion, length: Dim
) -> list[Term]:
    carried, reverse = op.attributes["carried"], op.attributes["reverse"]
    carry, rows = list(operands[:carried]), []
    for step in range(length):
        items = _items(translator, operands[carried:], translator.builder.constant(np.array(step, np.int64)), reverse)
        results = run(op.regions[0], [*carry, *items])
        carry = results[:carried]
        shapes = [y.type.with_shape((1, *y.type.shape)) for y in results[carried:]]
        pairs = zip(results[carried:], shapes, strict=True)
        rows.append([translator.apply("reshape", [y], row, shape=row.shape) for y, row in pairs])
    rows = rows[::-1] if reverse else rows
    stacks = enumerate(map(translator.type_of, op.results[carried:]))
    return carry + [translator.apply("concat", [row[i] for row in rows], stack, axis=0) for i, stack in stacks]


def _items(translator: Translator, xs: Sequence[Term], step: Term, reverse: bool) -> list[Term]:
    return [translator.apply(LOOP_ITEM, [x, step], x.type.with_shape(x.type.shape[1:]), reverse=reverse) for x in xs]


def _argument(translator: Translator, argument_type: TensorType) -> Term:
    return as_term(Wire(translator.builder.target.stored(argument_type.dtype)), argument_type)


def _loop_arguments(translator: Translator, graph: Graph, carried: Sequence[TensorType]) -> list[Term]:
    """The step, which is int64 even in a narrow model, the condition, and what is carried."""
    graph.inputs = [as_term(Wire(dtypes.INT64), _COUNT), *(_argument(translator, each) for each in (_FLAG, *carried))]
    return graph.inputs


def _count(translator: Translator, count: Dim) -> Wire:
    wire = translator.apply("dim_value", [], _COUNT, dim=count).wire
    try:
        return translator.builder.converted(wire, dtypes.INT64)
    except Lacking:
        return translator.search.placeholder(Gap("a loop's length", ("Cast",)), [], [_COUNT])[0].wire


def _steering_node(
    translator: Translator,
    op_type: str,
    op: Operation,
    inputs: Sequence[Wire | None],
    types: Sequence[TensorType],
    attributes: Mapping[str, Any],
) -> list[Term]:
    """Made even if the target lacks it, so that the error also names what its regions lack."""
    builder = translator.builder
    node = builder.new_node(op_type, inputs, [builder.target.stored(each.dtype) for each in types], attributes)
    node.types = types
    if not builder.target.has(op_type):
        if translator.search.depth:
            raise Lacking(op_type)
        is_dynamic = op.name == "scan" and isinstance(translator.dim(op.attributes["length"]), SymDim)
        can_unroll = is_dynamic and not any(map(dims.is_fresh, op.attributes["length"].symbols))
        node.gap = Gap(op.name, (op_type,), hint=f"{FIX_SIZES}, which unrolls the loop" if can_unroll else "")
    elif builder.target.opset < 16 and any(wire and wire.dtype == dtypes.BFLOAT16 for wire in (*inputs, *node.outputs)):
        node.gap = Gap(op.name, reason=f"{op_type} has no bfloat16 in opset {builder.target.opset}", opset=16)
    return list(map(as_term, node.outputs, types))
