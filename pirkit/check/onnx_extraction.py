"""Cutting an ONNX file between named tensors, with its nodes as they are."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from onnx import ValueInfoProto, helper, shape_inference

from pir import PirError, dims
from pir.dims import Dim
from pir.dtypes import Array
from pir.errors import ArgumentError, UnsupportedError, did_you_mean
from pir.tensor_names import inner_names
from pir.types import TensorType
from pirkit.check.model import Model
from pirkit.check.parts.onnx_graph import OnnxGraph
from pirkit.formats.constant_inputs import check_are_inputs


def extract_onnx(
    source: Path,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Array],
    ranks: Mapping[str, int],
    path: Path,
) -> Counter[str]:
    """Write what `extract` would give, and count its nodes by type."""
    model = Model(source, constants=constants, ranks=ranks)
    model.close()
    assert model.file
    graph, declared = OnnxGraph(model.file), [value.name for value in model.file.model.graph.input]
    check_are_inputs(constants, declared)
    known = {*declared, *graph.weights, *graph.writers}
    for name in (*(inputs or ()), *(outputs or ())):
        if name not in known:
            raise ArgumentError(f"the model has no tensor {name!r}{did_you_mean(name, known)}")
    given = dict.fromkeys(inputs or ())
    cut = graph.cut(dict.fromkeys(graph.outputs if outputs is None else outputs), {*given, *constants}.__contains__)
    if computed := [name for name in given if graph.writers.get(name) in cut.nodes]:
        label = graph.nodes[graph.writers[computed[0]]].label
        raise ArgumentError(f"cannot take {computed[0]!r} as an input, since {label} is needed, and computes it too")
    needed = [name for name in declared if name in cut.inputs and name not in given and name not in constants]
    if needed and inputs is not None:
        raise ArgumentError(f"the outputs also depend on {', '.join(map(repr, needed))}; add to the inputs")
    types = _Types(model)
    has_defaults = model.file.model.ir_version >= 4  # before, every weight was listed among the inputs
    with_defaults = [name for name in declared if has_defaults and name in cut.weights and name not in constants]
    fed = [types.declared(name) for name in (*given, *needed, *with_defaults)]
    bound = {name: array for name, array in model.whole_feed({}).items() if name in cut.inputs and name not in given}
    graph.write(cut, fed, list(map(types.declared, cut.outputs)), bound, path)
    return graph.op_counts(cut)


class _Types:
    """pirkit works out an inner tensor's type itself where it can, since a file's `value_info` may be stale."""

    def __init__(self, model: Model) -> None:
        assert model.file
        self._model, self._proto = model, model.file.model
        self._dim_names: dict[Dim, str] = {}

    def declared(self, name: str) -> ValueInfoProto:
        graph = self._proto.graph
        if found := next((x for x in graph.input if x.name == name), None):
            return found
        if tensor := next((x for x in graph.initializer if x.name == name), None):
            return helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        if each := self._imported.get(name):
            shape = [self._spelling(dim, f"{name}_{axis}") for axis, dim in enumerate(each.shape)]
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), shape)
        if name not in self._inferred:
            raise UnsupportedError(f"cannot tell the type of {name!r}; declare it in the model's value_info")
        return self._inferred[name]

    def _spelling(self, dim: Dim, new_name: str) -> int | str:
        if isinstance(dim, int):
            return dim
        return self._dim_names.setdefault(dim, dim.name if dim.name and not dims.is_fresh(dim) else new_name)

    @functools.cached_property
    def _imported(self) -> dict[str, TensorType]:
        with suppress(PirError):
            return {name: x.type for name, x in inner_names(self._model.program()).items() if x}
        return {}

    @functools.cached_property
    def _inferred(self) -> dict[str, ValueInfoProto]:
        graph = self._proto.graph
        with suppress(shape_inference.InferenceError):
            graph = shape_inference.infer_shapes(self._proto, data_prop=True).graph
        return {x.name: x for x in (*graph.value_info, *graph.output) if x.type.WhichOneof("value")}
