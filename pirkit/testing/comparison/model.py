"""One side of a comparison: a model, and what runs it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError

from pir import Program
from pir.dtypes import Array
from pir.errors import FormatError, UnsupportedError
from pir.interpreter import interpret
from pir.text.listing import readable
from pir.types import TensorType
from pirkit.formats import read_model
from pirkit.formats.detection import detect_format
from pirkit.formats.onnx_export.model import NEXT
from pirkit.formats.onnx_export.protos import PRODUCER
from pirkit.testing.comparison.probes import Probed, probe_program, probe_session
from pirkit.testing.comparison.session import Refused, Session, installed_runtime, without_external_data

INTERPRETER = "pirkit's interpreter"


def overriding(constants: Mapping[str, Array], path: Path) -> dict[str, Array]:
    """The constants for which the model at `path` has an input with a default, as only ONNX can."""
    if not constants or detect_format(path) != "onnx":
        return {}
    try:
        graph = without_external_data(path).graph
    except DecodeError:
        return {}  # opening the model will say what is wrong with it
    optional = {value.name for value in graph.input} & {tensor.name for tensor in graph.initializer}
    return {name: array for name, array in constants.items() if name in optional}


class Model:
    """A model file. An ONNX model runs in onnxruntime if that is installed and able to, and else on the interpreter."""

    def __init__(
        self, path: Path, program: Program | None = None, constants: Mapping[str, Array] | None = None
    ) -> None:
        """`program` is the file's, if it has been read already."""
        self.path, self.constants = path, dict(constants or {})
        self.notes: list[str] = []
        self._program = program
        self._session = self._opened() if detect_format(path) == "onnx" else None
        self.runner = self._session.runner if self._session else INTERPRETER
        for name in self._session.other_outputs() if self._session else ():
            self.notes.append(f"{readable(name)} was not compared, since pirkit lacks its type")
        if self.constants:
            self.readable_program()  # reading checks them

    def program(self) -> Program:
        if self._program is None:
            self._program = read_model(self.path, self.constants, keep_unknown=True)
        return self._program

    def readable_program(self) -> Program | None:
        """None for a model that only onnxruntime can read."""
        try:
            return self.program()
        except UnsupportedError:
            if self._session is None:
                raise
            return None

    @functools.cached_property
    def inputs(self) -> dict[str, TensorType]:
        if self._session:
            return self._session.inputs()
        return {name: value.type for name, value in self.program().inputs.items()}

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs, and the new value of each updated parameter or buffer, named as in an exported model."""
        if self._session:
            return self._session.run(feed)
        program = self.program().clone()
        outputs = interpret(program, feed)
        return {name + NEXT: program.state[name] for name in program.updates} | outputs

    def probe(self, feed: Mapping[str, Array]) -> Probed:
        return probe_session(self._session, feed) if self._session else probe_program(self.program(), feed)

    def _opened(self) -> Session | None:
        runtime = installed_runtime()
        if runtime is None:
            self.notes.append("pirkit stood in for an independent runtime; for one, pip install onnxruntime")
            return None
        try:
            return Session(runtime, self.path, self.constants)
        except Refused as refusal:
            self.program()  # pirkit's reader says more about a bad file, so its error comes first
            if refusal.is_invalid and without_external_data(self.path).producer_name == PRODUCER:
                raise FormatError(f"{self.path}: onnxruntime refuses the model: {refusal.cause}") from None
            self.notes.append(f"onnxruntime cannot run {self.path.name}: {refusal.cause}")
            return None
