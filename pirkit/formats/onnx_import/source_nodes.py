"""Keeping a model's nodes as ops, for an export that is to leave them as they are.

Their meanings are imported as ever, between two markers, since what is known of shapes must flow from one to the
next. Afterwards the ops between the markers become the node's body.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import AttributeProto

from pir import Block, Operation, Tensor, Value, dtypes, scope
from pir.ir import Insertions, RuleBody
from pir.outlining import outlined
from pir.tensor import emit
from pir.types import TensorType
from pirkit.formats.dim_arithmetic import MAX_DIMS, is_small
from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_nodes import SOURCE, SourceNode, coded_shape
from pirkit.formats.source_node import Item
from pirkit.formats.static_values import StaticValues

_BEGIN, _END = "onnx.begin", "onnx.end"
_NOT_KEPT = (AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.SPARSE_TENSOR, AttributeProto.TYPE_PROTO)


def may_keep(node: Node, items: Sequence[Item]) -> bool:
    is_plain = all(each.type not in _NOT_KEPT for each in node.attributes.values()) and node.op_type != "Constant"
    return is_plain and not any(isinstance(item, list | tuple) for item in items) and "Optional" not in node.op_type


@contextmanager
def marked(node: Node, items: Sequence[Item], results: list[Item]) -> Iterator[None]:
    """Mark the ops that are emitted inside as the node's. By the end, `results` must hold its outputs."""
    begin = _marker(_BEGIN, [], {})
    added = Insertions(scope.current_scope().block.terminator)
    yield
    wanted = [position for position in range(len(results)) if node.wants(position)]
    if not wanted or not all(isinstance(results[position], Tensor) for position in wanted):
        begin.erase()
        return
    own: set[Value] = {result for op in added.ops() for result in op.results}
    outputs = []
    for position in wanted:  # each must be a value of its own, so that its users are known to be this output's
        x: Any = results[position]
        results[position] = x = x if x.value in own else emit("identity", x)
        own.discard(x.value)
        outputs.append(x.value)
    inputs = {position: item.value for position, item in enumerate(items) if isinstance(item, Tensor)}
    attributes = {name: node.dtype(name) if name in ("to", "dtype") else node[name] for name in node.attributes}
    assert node.schema is not None
    draws = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial", "Dropout")
    source = SourceNode(
        node.op_type, node.schema.definition.since_version, tuple(inputs), tuple(wanted), attributes, draws
    )
    _marker(_END, [*inputs.values(), *outputs], {"source": source})


def _marker(name: str, operands: Sequence[Value], attributes: dict[str, Any]) -> Operation:
    return scope.append(name, operands, lambda at: Operation(name, operands, (), attributes, (), at))


def gather_nodes(block: Block, static: StaticValues) -> None:
    """Make an op of each marked node. Tensors of sizes that are equal become one, and those of numbers constants."""
    group: list[Operation] | None = None
    shapes: dict[Hashable, Value] = {}
    ends = []
    for op in block.ops:
        if op.name == _END:
            ends.append((op, group or []))
            group = None
        elif op.name == _BEGIN:
            op.erase()
            group = []
        elif group is not None:
            group.append(op)
        for region in op.regions if group is None else ():
            gather_nodes(region, static)
    contents = [
        _content(static, end.operands[-1]) if len(end.attributes["source"].outputs) == 1 else None for end, _ in ends
    ]
    for (end, ops), content in zip(ends, contents, strict=True):
        output = end.operands[-1]
        if content is not None and (first := shapes.setdefault(content, output)) is not output:
            output.replace_uses(first)
            end.erase()
        else:
            _outline(end, [op for op in ops if op.block])


def _content(static: StaticValues, value: Value) -> Hashable:
    if value.dtype in dtypes.FLOATS or not is_small(value, MAX_DIMS):
        return None
    content = static.peek(value)
    if content.array is None or not content.is_complete or content.assumptions or content.is_numeric:
        return None
    return (value.type, tuple(content.array.flat)) if content.is_exact else None


def _outline(end: Operation, ops: Sequence[Operation]) -> None:
    source: SourceNode = end.attributes["source"]
    inputs, outputs = list(end.operands[: len(source.inputs)]), end.operands[len(source.inputs) :]
    location, block = end.location, end.block
    assert block is not None
    end.erase()
    outside = _size_readers(ops, outputs) | {op for op in ops if op.name == "require" and op.attributes.get("assumed")}
    members = [op for op in ops if op not in outside]
    own = {
        *members,
        *(x for op in members for region in op.regions for b in region.nested_blocks() for x in (*b, b.terminator)),
    }
    leaks = any(x not in outputs and not own.issuperset(x.users) for op in members for x in op.results)
    is_constant = all(x.op and x.op.name == "constant" for x in outputs)
    if leaks or is_constant or len(set(outputs)) < len(outputs) or any(x.op not in own for x in outputs):
        return
    if source.op_type == "Reshape" and not source.attributes.get("allowzero"):
        coded = coded_shape(inputs[0].shape, outputs[0].shape, unambiguous=True)
        if coded is not None and inputs[1].op and inputs[1].op.name != "constant":
            data = np.array(coded, dtypes.INT64)
            shape = Operation("constant", (), [TensorType(data.dtype, data.shape)], {"value": data}, (), location)
            inputs[1] = block.insert(shape, members[0]).result

    def make(operands: Sequence[Value], body: Block) -> Operation:
        return Operation(
            SOURCE, operands, [x.type for x in outputs], {"source": source}, (), location, RuleBody(body, {}, False)
        )

    outlined(members, make, inputs, outputs)


def _size_readers(ops: Sequence[Operation], outputs: Sequence[Value]) -> set[Operation]:
    """The ops that read sizes from the node's small inputs. They stay outside, for any later op that needs those."""
    found: set[Operation] = set()
    for reader in (op for op in ops if op.name == "read_dim"):
        chain = {reader}
        for op in reversed(ops):
            if any(user in chain for x in op.results for user in x.users):
                chain.add(op)
        if all(
            op is reader or (not op.defines and all(is_small(x) and x not in outputs for x in op.results))
            for op in chain
        ):
            found |= chain
    return found
