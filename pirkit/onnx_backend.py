"""ONNX's standard Backend interface, on compiled kernels.

    from pirkit import onnx_backend
    outputs = onnx_backend.prepare(model).run(inputs)

A model is imported at its first run. Where an input decides a shape, it is imported again for each new value.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from pir import PirError
from pir.dtypes import Array
from pir.errors import ArgumentError, ShapeError, UnsupportedError
from pir.feed import as_array
from pir.forks import ForkSafe
from pirkit.compile import compile
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.containers import Lengths, assembled, members_of, tensor_inputs
from pirkit.formats.onnx_import.inputs import fed_inputs, input_dtype
from pirkit.formats.onnx_import.meanings import Meanings, opsets_of
from pirkit.formats.onnx_schemas import NEWEST_OPSET

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MAX_VERSIONS = 16


class _Call(NamedTuple):
    feed: Mapping[str, Array]
    constants: Mapping[str, Array]
    """The initializers that it overrides."""
    lengths: Lengths
    unranked: Collection[str]
    """Those in `feed` whose rank the model does not declare."""


class _Version(NamedTuple):
    """The model, compiled for the runs whose inputs have certain values and shapes."""

    run: Callable[[Mapping[str, Array]], Mapping[str, Array]]
    outputs: Mapping[str, Any]
    constants: Mapping[str, Array]
    lengths: Lengths
    values: Mapping[str, Array]
    shapes: Mapping[str, tuple[int, ...]]

    def fits(self, call: _Call) -> bool:
        given = {**call.feed, **call.constants}
        return (
            (self.constants.keys(), self.lengths) == (call.constants.keys(), call.lengths)
            and all(given[name].shape == shape for name, shape in self.shapes.items())
            and all(np.array_equal(given[name], array) for name, array in {**self.values, **self.constants}.items())
        )


class PreparedModel(BackendRep):
    def __init__(self, model: ModelProto, threads: int | None) -> None:
        Meanings(model).check_all_known(model, opsets_of(model.opset_import), keep_unknown=False)
        self._model, self._threads = model, threads
        self._required = {value.name: value for value in fed_inputs(model)}
        for value in self._required.values():
            input_dtype(*tensor_inputs(value, {value.name: 1}))
        self._declared = {value.name: value for value in model.graph.input}
        self._output_names = [value.name for value in model.graph.output]
        self._outputs = namedtupledict("Outputs", self._output_names)
        self._versions: deque[_Version] = deque(maxlen=_MAX_VERSIONS)
        self._turns = ForkSafe()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take arrays in the order of the model's inputs, or by name; give the outputs, by position or name."""
        call = self._call(inputs)
        version = self._version(call, exact_shapes=False)
        try:
            results = version.run(call.feed)
        except ShapeError:
            if version.shapes.keys() == call.feed.keys():
                raise
            # A size of 1 may change a rank, which a program follows only where it knows the size.
            version = self._version(call, exact_shapes=True)
            results = version.run(call.feed)
        outputs: list[Any] = [assembled(version.outputs[name], results) for name in self._output_names]
        return self._outputs(*outputs)

    def _call(self, inputs: Any) -> _Call:
        if not isinstance(inputs, Mapping):
            items = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(items) != len(self._required):
                raise ArgumentError(f"the model takes the inputs {list(self._required)}, but was given {len(items)}")
            inputs = dict(zip(self._required, items, strict=True))
        if not self._required.keys() <= inputs.keys() <= self._declared.keys():
            raise ArgumentError(f"the model takes the inputs {list(self._required)}, but was given {list(inputs)}")
        feed, constants, lengths, unranked = dict[str, Array](), dict[str, Array](), dict[str, int | None](), []
        for name, given in inputs.items():
            members, length = members_of(self._declared[name], given)
            lengths |= length
            for value, data in zip(tensor_inputs(self._declared[name], length), members, strict=True):
                array = as_array(_plain(data), input_dtype(value), f"input {value.name!r}")
                (feed if name in self._required else constants)[value.name] = array
                if name in self._required and not value.type.tensor_type.HasField("shape"):
                    unranked.append(value.name)
        return _Call(feed, constants, lengths, unranked)

    def _version(self, call: _Call, exact_shapes: bool) -> _Version:
        with self._turns.lock:
            for version in self._versions:
                if version.fits(call) and (version.shapes.keys() == call.feed.keys() or not exact_shapes):
                    return version
            try:
                version = self._compile(call, exact_shapes)
            except (ShapeError, UnsupportedError):
                if exact_shapes:
                    raise
                version = self._compile(call, exact_shapes=True)
            self._versions.appendleft(version)
            return version

    def _compile(self, call: _Call, exact_shapes: bool) -> _Version:
        feed, constants, lengths, unranked = call
        model = import_onnx(self._model, constants, example=feed, exact_shapes=exact_shapes, lengths=lengths)
        return _Version(
            compile(model.program, threads=self._threads),
            model.outputs,
            {name: array.copy() for name, array in constants.items()},
            lengths,
            {name: feed[name].copy() for name in model.specialised_on},
            {name: feed[name].shape for name in (feed if exact_shapes else unranked)},
        )


def _plain(data: Any) -> Any:
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else data


class PirkitBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device, the model's ops and the types of its inputs are supported."""
        try:
            cls.prepare(model, device)
        except PirError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: ModelProto, device: str = "CPU", threads: int | None = None, **kwargs: Any
    ) -> PreparedModel:
        if not isinstance(model, ModelProto):
            raise ArgumentError(f"prepare takes an onnx.ModelProto, not a {type(model).__name__}; see onnx.load")
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device!r} is not supported; use 'CPU'")
        return PreparedModel(model, threads)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Sequence[Any] | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or the newest."""
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise ArgumentError(f"the node takes the inputs {names}, but was given {len(inputs)}")
        named = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feed = {name: as_array(_plain(data), None, f"input {name!r}") for name, data in named.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", NEWEST_OPSET))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(feed)


is_compatible = PirkitBackend.is_compatible
prepare = PirkitBackend.prepare
run_model = PirkitBackend.run_model
run_node = PirkitBackend.run_node
supports_device = PirkitBackend.supports_device
