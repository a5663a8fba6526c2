"""An ONNX model in onnxruntime, the independent side of a comparison."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from pir.dtypes import Array
from pir.errors import PirError
from pirkit.check.onnx_file import OnnxFile
from pirkit.check.sliding_caches import with_unused_rows_zeroed

_LIMITS_OF_THE_RUNTIME = re.compile("NOT_IMPLEMENTED|not a registered function|No Op registered|IR version|[Oo]pset ")
_RUNTIMES_INTERNALS = re.compile(r"^\d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ .*?\)( const)? (?=[A-Z])")
"""A status code, and the place and signature of the C++ function that failed."""
_NOT_IN_NUMPY = re.compile(r"bfloat16|float[468]|int[24]\b")
_FEW_NODES = 64


class RunError(PirError, RuntimeError):
    """A model failed on its inputs."""


class Refused(RunError):
    """onnxruntime cannot open a model."""

    def __init__(self, cause: str, is_invalid: bool) -> None:
        super().__init__(cause)
        self.is_invalid = is_invalid
        """Whether it finds the model wrong, rather than beyond its limits."""


def installed_runtime() -> ModuleType | None:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        return None


class Session:
    def __init__(self, file: OnnxFile, name: str = "the model") -> None:
        runtime = installed_runtime()
        if runtime is None:
            raise Refused("it is not installed", is_invalid=False)
        self.name, self._model_name = f"onnxruntime {runtime.__version__}", name
        model = with_unused_rows_zeroed(file.model).SerializeToString()
        try:
            self._session = runtime.InferenceSession(model, _options(runtime, file), providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base
            raise Refused(_cause(error), is_invalid=not _LIMITS_OF_THE_RUNTIME.search(str(error))) from None
        for edge in (*self._session.get_inputs(), *self._session.get_outputs()):
            if _NOT_IN_NUMPY.search(edge.type):
                raise Refused(f"it passes no {edge.type} to NumPy", is_invalid=False)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        sequences = [each.name for each in self._session.get_inputs() if "seq(" in each.type]
        unstacked = {name: [np.asarray(x) for x in feed[name]] for name in sequences if name in feed}
        try:
            results = self._session.run(None, {**feed, **unstacked})
        except Exception as error:
            raise RunError(f"{self._model_name} fails in onnxruntime: {_cause(error)}") from None
        return as_tensors({x.name: result for x, result in zip(self._session.get_outputs(), results, strict=True)})


def as_tensors(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence or a map becomes its elements in one row, and a second tensor that tells its structure."""
    tensors = {}
    for name, output in outputs.items():
        if isinstance(output, list | dict) or output is None:
            leaves = list(_leaves(output))
            tensors[name] = np.concatenate([x.ravel() for _, x in leaves]) if leaves else np.zeros(0, np.float32)
            tensors[f"the layout of {name}"] = np.array([f"{key}{list(x.shape)}" for key, x in leaves] or [""], object)
        else:
            array = np.asarray(output)
            tensors[name] = array.astype(object) if array.dtype.kind == "U" else array  # as onnxruntime has strings
    return tensors


def _leaves(output: Any, key: str = "") -> Iterator[tuple[str, Array]]:
    if isinstance(output, list | dict):
        for place, item in sorted(output.items()) if isinstance(output, dict) else enumerate(output):
            yield from _leaves(item, f"{key}[{place!r}]")
    elif output is not None:
        yield key, np.asarray(output, np.float32 if isinstance(output, float) else None)  # a map holds float32


def _options(runtime: ModuleType, file: OnnxFile) -> Any:
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL  # run the model as written
    options.enable_cpu_mem_arena = False  # it would keep the largest trial's memory
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy the weights
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    op_types = [node.op_type for node in file.nodes()]
    # ScatterND's threads race where indices repeat, and each of the LSTM's quantises its own part of the batch.
    if len(op_types) < _FEW_NODES or {"ScatterND", "DynamicQuantizeLSTM"}.intersection(op_types):
        options.intra_op_num_threads = 1
    if file.folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.folder))
    return options


def _cause(error: Exception) -> str:
    text = " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())
    return _RUNTIMES_INTERNALS.sub("", text)[:400]
