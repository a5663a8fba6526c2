"""ONNX as a Target: op types, an opset and limits. Only ONNX's own nodes are legal."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pirkit.formats.onnx_export.ops  # noqa: F401  (fills the table)
from passes.legalize.constants import Constants
from passes.legalize.conversion import converted_constants
from passes.legalize.search import Legalizer
from passes.legalize.target import RELUCTANT, Refusal, Target
from passes.legalize.walk import Walk
from passes.legalize.ways import Ways
from pir import Operation, Tensor, Value, dims, dtypes
from pir.composite import COMPOSITE_TABLE
from pir.dtypes import BOOL, DType
from pir.errors import DTypeError
from pir.ops import slice_axes
from pir.rewrite import Rewrite
from pir.types import TensorType
from pirkit.formats.exporting.sizes import SIZE_TYPE, Prelude
from pirkit.formats.onnx_export import edges
from pirkit.formats.onnx_export.nodes import CONVERTERS, NODE, WHOLE_AS, Node, node_of, nodes
from pirkit.formats.onnx_export.ops.source import AS_FUNCTION, foreign_refusal
from pirkit.formats.onnx_functions import listed_composites
from pirkit.formats.onnx_limits import Limits, default_attributes
from pirkit.formats.onnx_loosening import loosen
from pirkit.formats.onnx_nodes import SOURCE
from pirkit.formats.onnx_schemas import Schema, current_schema, dtype_problem, first_opset
from pirkit.formats.onnxruntime_ops import SELDOM_IMPLEMENTED, SIGNATURES

_FIX_SIZES = "or fix the model's dynamic sizes with shape= or --shape DIM=SIZE"
_USUAL_RANK = 4
_NARROWED = {dtypes.INT64: dtypes.as_dtype("int32"), dtypes.FLOAT64: dtypes.FLOAT32}


class OnnxTarget(Target):
    keeps_requirements = False  # ONNX has no assertion; an assumption gets a check of its own
    folds_weights = True
    is_host = False

    prelude: Prelude
    constants: Constants

    def __init__(
        self,
        ops: Iterable[str] | None,
        opset: int,
        narrow: bool = False,
        kept: frozenset[str] | None = None,
        limits: Mapping[str, Limits] | None = None,
        **on_every_tensor: Any,
    ) -> None:
        """`kept` are the op types that may stay whole; None allows all that the target has."""
        super().__init__(ops, **on_every_tensor)
        self.opset, self.narrow, self.kept, self.limits = opset, narrow, kept, limits or {}
        self.conversions = {wide: self.stored(dtype) for wide, dtype in _NARROWED.items() if narrow} | self.conversions
        self.listed = listed_composites(self.ops or kept or ())
        self.wished: set[int] = set()
        """The later opsets in which an op that the user named could stay whole."""
        self.missed: set[int] = set()
        """The later opsets that have a named op which a converter asked for."""
        self._host: OnnxTarget | None = None

    def names(self, op_type: str) -> bool:
        """Whether the user asked for this op by name."""
        return op_type in (self.ops or ()) or op_type in (self.kept or ())

    def keeps(self, op_type: str) -> bool:
        is_on_offer = op_type not in SIGNATURES or self.is_host or self.names(op_type)  # onnxruntime's go by name
        return is_on_offer and (self.kept is None or op_type in self.kept)

    def wish_for(self, op_type: str) -> None:
        self.wished.add(first_opset(op_type, self.opset) or self.opset)

    def host(self) -> OnnxTarget:
        self._host = OnnxTarget(None, self.opset, self.narrow)
        self._host.is_host = True
        return self._host

    def prepare(self, walk: Walk, freeze: bool) -> None:
        prog = walk.progress.prog
        edges.guard_assumptions(prog.entry)
        prelude = Prelude(walk.progress)
        for each in filter(None, (self, self._host)):
            each.prelude, each.constants = prelude, walk.progress.constants
        if freeze:
            loosen(walk.legalizer)
        edges.draw_key(walk)
        # Backends are weak above rank 4, so a rank that the model lacks is used only where nothing else fits.
        modest = copy.copy(self)
        values = (*prog.entry.arguments, *(x for op in prog.walk() for x in op.results))
        modest.max_rank = max(_USUAL_RANK, *(x.ndim for x in values), 0)
        if self.max_rank is None or self.max_rank > modest.max_rank:
            walk.preferred = Legalizer(walk.progress, modest, Ways(walk.legalizer.ways.own, False))

    def finish(self, walk: Walk) -> None:
        edges.give_results_nodes(walk)

    def conversions_of(self, op: Operation) -> Sequence[Rewrite]:
        return [AS_FUNCTION] if op.body and op.name in self.listed else CONVERTERS.get(op.name, ())

    def raisable(self) -> list[str]:
        """To a backend a quantisation node marks an integer kernel, so none is made of plain arithmetic."""
        names = (name for name in COMPOSITE_TABLE if not name.endswith("quantize_linear"))
        return [name for name in names if name in self.listed or any(map(self.names, WHOLE_AS.get(name, ())))]

    def name_of(self, op: Operation) -> str:
        node = op.attributes["source"] if op.name == SOURCE else node_of(op)
        return node.op_type if node else op.attributes["op_type"] if op.name == "foreign" else op.name

    def is_final(self, op: Operation) -> bool:
        return NODE in op.attributes

    def is_lazy(self, op: Operation) -> bool:
        return op.name == "read_dim"

    def axis_size(self, x: Tensor, axis: int) -> Tensor:
        if self.opset >= 15:
            return nodes("Shape", x, start=axis, end=axis + 1, gives=[SIZE_TYPE])[0]
        return slice_axes(nodes("Shape", x, gives=[SIZE_TYPE.with_shape([x.ndim])])[0], [axis], [1])

    def size_quotient(self, top: Tensor, bottom: Tensor) -> Tensor:
        return nodes("Div", top, bottom, gives=[SIZE_TYPE])[0]

    def constant_operands(self, op: Operation) -> Sequence[Value]:
        node: Node = op.attributes[NODE]
        limits = self.limits.get(node.op_type)
        return [x for i, x in zip(node.inputs, op.operands, strict=True) if i in limits.constant] if limits else ()

    def hint(self, op: Operation, lacking: Sequence[str]) -> str:
        if op.name == "scan" and (symbols := dims.symbols(op.attributes["length"])):
            return "" if any(map(dims.is_fresh, symbols)) else f"{_FIX_SIZES}, which unrolls the loop"
        if "batch_norm" in op.location.rules and not self.constants.frozen:
            return "or pass freeze=True or --freeze, which folds a batch norm into the weights before it"
        return op.attributes.get("hint", _FIX_SIZES if "Shape" in lacking else "")

    def cost(self, op: Operation) -> int:
        node: Node = op.attributes[NODE]
        data = op.operands[1:2] if node.op_type == "Where" else op.operands[:1]
        seldom = () if node.is_source else SELDOM_IMPLEMENTED.get(node.op_type, ())
        is_seldom = any(self.stored(x.dtype) in seldom for x in data)
        allowed = limits.dtypes if (limits := self.limits.get(node.op_type)) else None
        # Whether indices count among an op's dtypes is not said, so they had better.
        indices = op.operands[1:2] if allowed and node.op_type.startswith(("Gather", "Scatter")) else ()
        is_doubtful = any(self.stored(x.dtype) not in (allowed or ()) and "int32" in (allowed or ()) for x in indices)
        return super().cost(op) + RELUCTANT * (is_seldom or is_doubtful)

    def refusal(self, op: Operation) -> Refusal | None:
        if (node := node_of(op)) is None:
            return Refusal("")
        op_type = node.op_type
        if node.foreign or node.call:
            lacking, written = node.foreign and foreign_refusal(node.foreign, self), self.written(op)
            return lacking or self._tensor_refusal(op, node, written) or self._limit_refusal(op, node, None, written)
        if (schema := current_schema(op_type, self.opset)) is None:
            later = first_opset(op_type, self.opset)
            self.missed.update([later] if later and self.names(op_type) else ())
            remedy = f"; pass opset={later} or --opset {later}, or a later one" if later else ""
            return Refusal(op_type, f"{op_type} is not in opset {self.opset}{remedy}", later or self.opset)
        if not self.has(op_type) or (node.only_if_named and not self.names(op_type)):
            return Refusal(op_type)
        written = self.written(op)
        if problem := _attribute_problem(op, schema):
            return Refusal(op_type, f"{op_type} {problem} in opset {self.opset}")
        if problem := dtype_problem(schema.formals(node.inputs, node.outputs), written):
            later = 16 if op.regions and self.opset < 16 else None  # which gave If, Loop and Scan bfloat16
            return Refusal(op_type, f"{op_type} {problem} in opset {self.opset}", later, is_about_dtype=True)
        return self._tensor_refusal(op, node, written) or self._limit_refusal(op, node, schema, written)

    def written(self, op: Operation) -> list[DType]:
        """The dtypes of a node's operands and results. One that the standard wants as it is, as a shape, is cast."""
        node, own = op.attributes[NODE], [x.dtype for x in (*op.operands, *op.results)]
        schema = current_schema(node.op_type, self.opset) if self.conversions and not node.foreign else None
        if schema is None:
            return list(map(self.stored, own)) if node.call else own
        pairs = zip(own, schema.formals(node.inputs, node.outputs), strict=True)
        return [self.stored(dtype) if self.stored(dtype) in formal.dtypes else dtype for dtype, formal in pairs]

    def _tensor_refusal(self, op: Operation, node: Node, written: Sequence[DType]) -> Refusal | None:
        if BOOL in self.conversions and node.op_type == "Cast" and op.result.dtype == BOOL:
            return Refusal(node.op_type, "the target has no bool")
        for value, dtype in zip((*op.operands, *op.results), written, strict=True):
            if dtype == dtypes.INT64 and value.ndim <= 1 and value.op and value.op.name == "constant":
                continue  # shapes and axes are exempt
            if limit := self.broken_limit(value.type):
                return Refusal(node.op_type, limit)
            if dtype != self.stored(value.dtype) and self.dtypes is not None:
                return Refusal(node.op_type, f"the target's dtypes lack {dtype}, which {node.op_type} needs")
            if dtype != self.stored(value.dtype) and not self.has("Cast"):
                return Refusal("Cast")
            try:  # without a host to leave the node to, the writer raises this
                converted_constants([value.op] if self._host and value.op else [], self)
            except DTypeError as error:
                return Refusal(node.op_type, error.args[0])
        return None

    def _limit_refusal(self, op: Operation, node: Node, schema: Schema | None, written: list[DType]) -> Refusal | None:
        if (limits := self.limits.get(op_type := node.op_type)) is None:
            return None
        if limit := limits.broken_by(op_type, op, schema, node.inputs, written):
            return Refusal(op_type, limit)
        for position, x in zip(node.inputs, op.operands, strict=True):
            is_stored = x.op is None and x.block is self.prelude.entry and x not in self.constants.inputs
            if position in limits.constant and not is_stored and not self.constants.is_fixed(x):
                return Refusal(op_type, f"limits.{op_type}.constant has {position}, but that input is not fixed")
        with default_attributes(op, schema):
            if limits.predicate and not self.asked(limits.predicate, op):
                return Refusal(op_type, f"the predicate for {op_type} refuses it")
        return None


def _attribute_problem(op: Operation, schema: Schema) -> str:
    for name, value in op.attributes.items():
        if name not in schema.attribute_types and name not in (NODE, "defines"):
            return f"has no {name}"
        if isinstance(value, TensorType):
            return f"takes only a constant {name}"
    return ""
