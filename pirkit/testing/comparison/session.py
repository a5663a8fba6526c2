"""An ONNX file in onnxruntime, the independent side of a comparison."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from pir.dtypes import Array
from pir.errors import PirError, UnsupportedError
from pir.feed import as_array
from pir.types import TensorType
from pirkit.formats.dynamic_dims import declared_dim
from pirkit.formats.onnx_export.target import DTYPES_BY_SPELLING

_LIMITS_OF_THE_RUNTIME = re.compile("NOT_IMPLEMENTED|not a registered function|No Op registered|IR version|[Oo]pset ")
_RUNTIMES_INTERNALS = re.compile(r"^\d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ .*?\)( const)? (?=[A-Z])")
"""A status code, and the place and signature of the C++ function that failed."""


class RunError(PirError, RuntimeError):
    """A model failed on its inputs."""


class Refused(Exception):
    """onnxruntime cannot open a model."""

    def __init__(self, cause: str, is_invalid: bool) -> None:
        self.cause = cause
        self.is_invalid = is_invalid
        """Whether it finds the model wrong, rather than beyond its limits."""


def installed_runtime() -> ModuleType | None:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        return None


def without_external_data(path: Path) -> onnx.ModelProto:
    return onnx.load(path, "protobuf", load_external_data=False)


class Session:
    def __init__(self, runtime: ModuleType, path: Path, constants: Mapping[str, Array]) -> None:
        self.path, self.runner = path, f"onnxruntime {runtime.__version__}"
        self._runtime, self._constants = runtime, constants
        try:
            self._session = self._opened(str(path))
        except Exception as error:  # onnxruntime's errors share no base
            raise Refused(_cause(error), is_invalid=not _LIMITS_OF_THE_RUNTIME.search(str(error))) from None
        if any(x.type == "tensor(bfloat16)" for x in (*self._session.get_inputs(), *self._session.get_outputs())):
            raise Refused("it takes no bfloat16 arrays", is_invalid=False)

    def inputs(self) -> dict[str, TensorType]:
        return {x.name: self._input_type(x) for x in self._session.get_inputs() if x.name not in self._constants}

    def other_outputs(self) -> list[str]:
        """Those that `run` leaves out, such as sequences, maps and strings."""
        return [x.name for x in self._session.get_outputs() if x.type not in DTYPES_BY_SPELLING]

    def run(self, feed: Mapping[str, Array], edited: onnx.ModelProto | None = None) -> dict[str, Array]:
        """The outputs of the model, or of an `edited` copy of it."""
        session = self._session if edited is None else self._opened(edited.SerializeToString())
        constants = {
            x.name: as_array(self._constants[x.name], self._input_type(x).dtype, f"constant {x.name!r}")
            for x in (*session.get_inputs(), *session.get_overridable_initializers())
            if x.name in self._constants
        }
        try:
            arrays = session.run(None, {**feed, **constants})
        except Exception as error:
            raise RunError(f"{self.path} fails in onnxruntime: {_cause(error)}") from None
        named = zip(session.get_outputs(), arrays, strict=True)
        return {output.name: array for output, array in named if output.type in DTYPES_BY_SPELLING}

    def _opened(self, model: str | bytes) -> Any:
        runtime = self._runtime
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL  # run the model as written
        folder = str(self.path.absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _input_type(self, given: Any) -> TensorType:
        if given.type not in DTYPES_BY_SPELLING:
            raise UnsupportedError(f"{self.path}: the input {given.name!r} is a {given.type}, which cannot be checked")
        shape = (declared_dim(size, given.name, axis) for axis, size in enumerate(given.shape))
        return TensorType(DTYPES_BY_SPELLING[given.type], tuple(shape))


def _cause(error: Exception) -> str:
    text = " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())
    return _RUNTIMES_INTERNALS.sub("", text)[:400]
