"""What ONNX import, export and checks share: a source's node as one op, pirkit's marks, and walks over protos."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper

from pir import Operation
from pir.dims import Shape
from pir.dtypes import DType
from pir.errors import Location
from pirkit.formats.onnx_schemas import current_schema

PRODUCER = "pirkit"

SOURCE = "onnx.source"
"""The op's name. Its first operands are the node's inputs; any others only its body reads."""

# The opsets at which an op came to mean something else, or to take its arguments in another way than by name.
_CHANGED_AT = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13,)),
    **dict.fromkeys(("Clip", "OneHot", "Pad", "Resize"), (11,)),
    "Attention": (24,), "BatchNormalization": (9, 14), "DFT": (20,), "Dropout": (10, 12), "GridSample": (20,),
    "GroupNormalization": (21,), "HammingWindow": (29,), "RoiAlign": (16,), "Split": (18,), "TopK": (10,),
}  # fmt: skip


class SourceNode(NamedTuple):
    op_type: str
    version: int
    """The opset that gave the op the meaning which it has in the model."""
    inputs: tuple[int, ...]
    """The places, among the node's, of the inputs that are not omitted."""
    outputs: tuple[int, ...]
    attributes: Mapping[str, Any]
    draws: bool = False

    def attributes_in(self, opset: int, op: Operation) -> dict[str, Any] | None:
        """Those with which the op means the same in `opset`, if there are any. `op` holds this node.

        What was an attribute and has become an input of integers, as the axes of a reduction, goes by its name.
        """
        given = dict(self.attributes)
        if self.version > opset or not current_schema(self.op_type, opset):
            return None
        if given.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn" and opset > 12:
            return None
        if not any(self.version < change <= opset for change in _CHANGED_AT.get(self.op_type, ())):
            return given
        match self.op_type:
            case "Softmax" | "LogSoftmax" | "Hardmax" if given.setdefault("axis", 1) in (-1, op.operands[0].ndim - 1):
                return given
            case "BatchNormalization" if self.outputs == (0,) and given.pop("spatial", 1):
                return given
            case "DFT":
                return {"axis": 1} | given
            case "GridSample":
                return given | {"mode": given.get("mode", "linear").removeprefix("bi")}
            case "RoiAlign":
                return given | {"coordinate_transformation_mode": "output_half_pixel"}
            case "Split" if "split" in given or len(self.inputs) > 1:
                return given
        return None


def coded_shape(old: Shape, new: Shape, unambiguous: bool = False) -> list[int] | None:
    """Reshape's constant for `new`: 0 for a size that `old` has in the same place, and -1 for at most one other.

    Beside a size that may be 0, the -1 is ambiguous.
    """
    coded = [
        size if isinstance(size, int) else 0 if old[axis : axis + 1] == (size,) else -1 for axis, size in enumerate(new)
    ]
    is_ambiguous = unambiguous and 0 in coded and -1 in coded
    return None if coded.count(-1) > 1 or 0 in new or is_ambiguous else coded


def origin_of(node: NodeProto) -> Location:
    """The doc string of a node that pirkit wrote holds its source node or line, and the rules that made it."""
    source, *rules = node.doc_string.split("\n")
    return Location(source, tuple(rules))


def element_code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def graphs_within(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    """The graphs that these hold, at any depth."""
    pending = list(attributes)
    while pending:
        attribute = pending.pop()
        for graph in [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs:
            pending += (each for node in graph.node for each in node.attribute)
            yield graph


def names_read(node: NodeProto) -> set[str]:
    """The names that a node takes from its graph, for its subgraphs too."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {value.name for value in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}


def all_nodes(model: ModelProto, domain: str | None = None) -> Iterator[NodeProto]:
    """Those of subgraphs too, and those of the local functions, or of one domain's, in place of their calls."""
    pending: list[Any] = [each for each in model.functions if domain in (None, each.domain)]
    functions = {(each.domain, each.name) for each in pending}
    pending.append(model.graph)
    while pending:
        for node in pending.pop().node:
            pending += subgraphs(node)
            yield from [node] * ((node.domain, node.op_type) not in functions)
