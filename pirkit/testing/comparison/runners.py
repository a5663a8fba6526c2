"""One side of a comparison: a model, and what runs it."""

from __future__ import annotations

import functools
import importlib
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from pir import Operation, PirError, Program, dims, dtypes
from pir.dtypes import Array
from pir.errors import FormatError, Location, UnsupportedError
from pir.feed import as_array
from pir.interpreter import run_observed
from pir.types import TensorType
from pirkit.formats import read_model
from pirkit.formats.detection import detect_format
from pirkit.formats.onnx_export.model import NEXT
from pirkit.formats.onnx_export.protos import PRODUCER, origin_of
from pirkit.formats.onnx_import.ordering import label, names_read

INTERPRETER = "pirkit's interpreter"


class RunError(PirError, RuntimeError):
    """A model failed on its inputs."""


class Probe(NamedTuple):
    """A value that one source node hands to others."""

    keys: tuple[str, ...]
    """What it may be known by in the other model, the source node first."""
    array: Array


class Probed(NamedTuple):
    probes: list[Probe]
    rules: Mapping[str, list[tuple[str, ...]]]
    """For each source node, the chains of rules that made its ops."""


class Model:
    """A model file. An ONNX model runs in onnxruntime if that is installed and able to, and else on the interpreter."""

    def __init__(
        self, path: Path, program: Program | None = None, constants: Mapping[str, Array] | None = None
    ) -> None:
        self.path, self.notes, self.constants = path, list[str](), dict(constants or {})
        self._given, self._is_onnx = program, detect_format(path) == "onnx"
        self._runtime: Any = _onnxruntime() if self._is_onnx else None
        self._session = self._opened() if self._runtime else None
        self.runner = f"onnxruntime {self._runtime.__version__}" if self._runtime and self._session else INTERPRETER
        if self._is_onnx and not self._runtime:
            self.notes.append("pirkit stood in for an independent runtime; for one, pip install onnxruntime")

    @functools.cached_property
    def program(self) -> Program | None:
        """None for a model that only onnxruntime can read."""
        try:
            return self._read()
        except UnsupportedError:
            if self._session is None:
                raise
            return None

    @functools.cached_property
    def inputs(self) -> dict[str, TensorType]:
        if self._session is None:
            assert self.program is not None
            return {name: value.type for name, value in self.program.inputs.items()}
        return {x.name: self._input_type(x) for x in self._session.get_inputs() if x.name not in self.constants}

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs, and the new value of each updated parameter or buffer, named as in an exported model."""
        if self._session is not None:
            return self._run_session(self._session, feed)
        assert self.program is not None
        program = self.program.clone()
        outputs = run_observed(program, feed, None)
        return {name + NEXT: program.state[name] for name in program.updates} | outputs

    def probe(self, feed: Mapping[str, Array]) -> Probed:
        return self._probe_program(feed) if self._session is None else self._probe_session(feed)

    def _read(self) -> Program:
        return self._given or read_model(self.path, self.constants, keep_unknown=True)

    def _opened(self) -> Any:
        try:
            session = self._new_session(str(self.path))
        except Exception as error:  # onnxruntime's errors share no base
            cause = _cause(error)
            self._given = self._read()  # it says more about a bad file
            is_lowered = onnx.load(self.path, "protobuf", load_external_data=False).producer_name == PRODUCER
            if is_lowered and not any(sign in str(error) for sign in _LIMITS_OF_THE_RUNTIME):
                raise FormatError(f"{self.path}: onnxruntime refuses the model: {cause}") from None
        else:
            types = {value.type for value in (*session.get_inputs(), *session.get_outputs())}
            if "tensor(bfloat16)" not in types:
                return session
            cause = "it takes no bfloat16 arrays"
        self.notes.append(f"onnxruntime cannot run {self.path.name}: {cause}")
        return None

    def _new_session(self, model: str | bytes) -> Any:
        runtime = self._runtime
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL  # run the model as written
        folder = str(self.path.absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _input_type(self, given: Any) -> TensorType:
        name = given.type.removeprefix("tensor(").removesuffix(")")
        name = {"float": "float32", "double": "float64"}.get(name, name)
        if name not in dtypes.BY_NAME:
            raise UnsupportedError(f"{self.path}: the input {given.name!r} is a {given.type}, which cannot be checked")
        shape = [
            size
            if isinstance(size, int) and size >= 0
            else dims.symbol(size if isinstance(size, str) else f"{given.name}_{axis}")
            for axis, size in enumerate(given.shape)
        ]
        return TensorType(dtypes.BY_NAME[name], tuple(shape))

    def _run_session(self, session: Any, feed: Mapping[str, Array]) -> dict[str, Array]:
        bindable = (*session.get_inputs(), *session.get_overridable_initializers())
        constants = {
            x.name: as_array(self.constants[x.name], self._input_type(x).dtype, f"constant {x.name!r}")
            for x in bindable
            if x.name in self.constants
        }
        try:
            arrays = session.run(None, {**feed, **constants})
        except Exception as error:
            raise RunError(f"{self.path} fails in onnxruntime: {_cause(error)}") from None
        named = zip(session.get_outputs(), arrays, strict=True)
        return {output.name: array for output, array in named if isinstance(array, np.ndarray)}

    def _probe_program(self, feed: Mapping[str, Array]) -> Probed:
        assert self.program is not None
        probes: list[Probe] = []
        rules: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)

        def observe(op: Operation, arrays: Any) -> None:
            source = op.location.source
            rules[source].append(op.location.rules + (op.name,) * bool(op.body))
            for result, array in zip(op.results, arrays, strict=True):
                if any(user.location.source != source for user in result.users):
                    probes.append(Probe((source,), np.asarray(array)))

        run_observed(self.program.clone(), feed, observe)
        return Probed(probes, rules)

    def _probe_session(self, feed: Mapping[str, Array]) -> Probed:
        model = onnx.load(self.path, "protobuf", load_external_data=False)
        is_lowered = model.producer_name == PRODUCER
        origins = [origin_of(node) if is_lowered else Location(label(node)) for node in model.graph.node]
        readers: defaultdict[str, set[str | None]] = defaultdict(set, {x.name: {None} for x in model.graph.output})
        rules: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
        for node, origin in zip(model.graph.node, origins, strict=True):
            rules[origin.source].append(origin.rules)
            for name in names_read(node):
                readers[name].add(origin.source)
        keys = {}
        for node, origin in zip(model.graph.node, origins, strict=True):
            for name in filter(None, node.output):
                if readers[name] - {origin.source}:
                    keys[name] = (origin.source, label(node) if is_lowered else f"the tensor {name}")
        returned = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in keys if name not in returned)
        arrays = self._run_session(self._new_session(model.SerializeToString()), feed)
        return Probed([Probe(keys[name], arrays[name]) for name in keys if name in arrays], rules)


_LIMITS_OF_THE_RUNTIME = (
    "NOT_IMPLEMENTED",
    "not a registered function",
    "No Op registered",
    "IR version",
    "Opset ",
    "opset ",
)


_RUNTIMES_INTERNALS = re.compile(r"^\d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ .*?\)( const)? (?=[A-Z])")
"""A status code, and the place and signature of the C++ function that failed."""


def _onnxruntime() -> Any:
    with suppress(ImportError):
        return importlib.import_module("onnxruntime")
    return None


def _cause(error: Exception) -> str:
    text = " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())
    return _RUNTIMES_INTERNALS.sub("", text)[:400]
