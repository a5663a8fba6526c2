"""A user's composite as one ONNX node of its own domain, with its rule as a local function."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from pir import Operation, Program, Tensor, dims
from pir.attributes import Slot, nested_items
from pir.composite import COMPOSITE_TABLE, Composite
from pir.dims import SymDim
from pir.dtypes import Array, DType
from pir.errors import ArgumentError, PirError
from pir.ir import RuleBody
from pir.rule_arguments import tensor_parameters
from pir.types import TensorType
from pirkit.formats.onnx_nodes import PRODUCER, element_code, subgraphs
from prim_rules.rewrites.control import called

Export = Callable[[Program], tuple[ModelProto, Mapping[str, Array]]]


def rule_names(domain: str, op_type: str) -> tuple[str, ...]:
    """Those under which a user's rule stands for an op, the most exact first."""
    return (
        f"{domain}.{op_type}",
        f"{domain}::{op_type}",
        op_type,
        re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op_type).lower(),
    )


def is_users(name: str) -> bool:
    """A built-in rule never stands for another domain's op, which may share its name and mean something else."""
    return name not in COMPOSITE_TABLE or not COMPOSITE_TABLE[name].is_built_in


def user_rule(domain: str, op_type: str) -> Composite | None:
    return next((COMPOSITE_TABLE[n] for n in rule_names(domain, op_type) if n in COMPOSITE_TABLE and is_users(n)), None)


def listed_composites(ops: Iterable[str]) -> dict[str, str]:
    """For each name that a composite of the user's may have, the op of a domain that a target lists for it."""
    qualified = sorted(name for name in ops if "." in name)
    return {own: name for name in qualified for own in rule_names(*name.rsplit(".", 1)) if is_users(own)}


class Call(NamedTuple):
    """What a node of a user's domain means."""

    name: str
    body: RuleBody
    attributes: Mapping[str, Any]
    inputs: tuple[int, ...]
    """The place of each operand. An optional tensor that is left out leaves a gap."""

    @classmethod
    def of(cls, op: Operation) -> Call:
        assert op.body is not None
        signature = COMPOSITE_TABLE[op.name].signature if op.name in COMPOSITE_TABLE else None
        optional, places = tensor_parameters(signature) if signature else [], list[bool]()
        for name in signature.parameters if signature else op.body.tensor_arguments:
            count = sum(isinstance(item, Slot) for item in nested_items(op.body.tensor_arguments.get(name)))
            places += [True] * count or [False] * (name in optional and op.attributes.get(name) is None)
        places += [True] * (len(op.operands) - sum(places))
        return cls(op.name, op.body, op.attributes, tuple(place for place, is_given in enumerate(places) if is_given))


class LocalFunctions:
    """ONNX's functions know no types, but a rule's body does. So each body that differs is an overload."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._overloads: dict[tuple[str, bytes], FunctionProto] = {}
        self._of_bodies: dict[tuple[RuleBody, tuple[DType, ...]], FunctionProto] = {}
        self.notes: list[str] = []

    def add_to(self, model: ModelProto) -> None:
        """Inside a function onnxruntime runs the first overload, whichever is named. So such a caller is inlined."""
        callers = {each.name: each for each in model.functions if _names_overload(each)}
        if callers:
            bodies = [callers.get(node.op_type) if node.domain == PRODUCER else None for node in model.graph.node]
            parts = [each.node if each else [node] for each, node in zip(bodies, model.graph.node, strict=True)]
            _replace(model.graph.node, [node for part in parts for node in part])  # the tensors' names are the same
            _replace(model.functions, [each for each in model.functions if each.name not in callers])
        self.notes += [f"{name} is no function, as onnxruntime would run the wrong overload in it" for name in callers]
        model.functions.extend(self._overloads.values())

    def bind(self, node: NodeProto, call: Call, written: Sequence[DType]) -> None:
        """Complete a node whose op type still holds its domain. `written` are the dtypes of its inputs and outputs."""
        listed = node.op_type
        node.domain, node.op_type = listed.rsplit(".", 1)
        given = {name: value for name, value in call.attributes.items() if value is not None}
        node.attribute.extend(_attribute(listed, name, value) for name, value in given.items())
        if (key := (call.body, tuple(written))) not in self._of_bodies:
            function = _function(*self._export(_program(call, written)), call.inputs)
            function.domain, function.name = node.domain, node.op_type
            function.attribute.extend(given)
            if (text := (listed, function.SerializeToString())) not in self._overloads:
                if count := sum(name == listed for name, _ in self._overloads):
                    function.overload = str(count)
                self._overloads[text] = function
            self._of_bodies[key] = self._overloads[text]
        if overload := self._of_bodies[key].overload:
            node.overload = overload


def _names_overload(graph: FunctionProto | GraphProto) -> bool:
    return any(node.overload or any(map(_names_overload, subgraphs(node))) for node in graph.node)


def _replace(field: Any, messages: Iterable[Any]) -> None:
    copies = [copy.deepcopy(each) for each in messages]
    del field[:]
    field.extend(copies)


def _attribute(listed: str, name: str, value: Any) -> Any:
    if isinstance(value, np.dtype):
        value = element_code(value)
    elif isinstance(value, tuple) and not value:
        return helper.make_attribute(name, [], attr_type=helper.AttributeProto.INTS)
    items = value if isinstance(value, tuple) else [value]
    if not any(all(isinstance(item, kind) for item in items) for kind in (Real, str)):
        raise ArgumentError(f"cannot write {listed} as one node: ONNX has no attribute like {name}={value!r}")
    return helper.make_attribute(name, value)


def _program(call: Call, written: Sequence[DType]) -> Program:
    """The body alone. Each size that is a formula in the model is a symbol of its own here."""
    body = call.body
    types = [x.type for x in body.block.arguments]
    formulas = {size for each in types for size in each.shape if isinstance(size, SymDim)}
    named = {size: dims.symbol(f"size_{place}") for place, size in enumerate(sorted(formulas, key=str))}
    are_plain = all(size.name is not None and not dims.is_fresh(size) for size in formulas)
    if not are_plain and call.name in COMPOSITE_TABLE:
        types = [each.with_shape(named.get(size, size) for size in each.shape) for each in types]  # type: ignore[arg-type]
        arguments = {**body.tensor_arguments, **call.attributes}
        try:
            body = COMPOSITE_TABLE[call.name].retrace(arguments, types[: len(types) - body.takes_key])
        except PirError as error:
            raise ArgumentError(
                f"cannot write {call.name} as a function; fix its sizes with shape= or --shape: {error}"
            ) from None
    with Program() as prog:
        inputs: list[Tensor] = [
            prog.declare("input", f"input_{place}", TensorType(dtype, each.shape)).astype(each.dtype)
            for place, each, dtype in zip(call.inputs, types, written, strict=False)
        ]
        results = called(body.block, inputs)
        for place, (result, dtype) in enumerate(zip(results, written[len(inputs) :], strict=True)):
            prog.output(f"output_{place}", result.astype(dtype))
    return prog


def _function(model: ModelProto, initializers: Mapping[str, Array], places: Sequence[int]) -> FunctionProto:
    function = FunctionProto(input=[f"input_{place}" for place in range(max(places, default=-1) + 1)])
    function.output.extend(output.name for output in model.graph.output)
    for name, array in initializers.items():  # a function has none
        function.node.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
    function.node.extend(model.graph.node)
    for graph in (graph for node in function.node for graph in subgraphs(node)):
        graph.ClearField("value_info")
    return function
