"""The user's backend as a command, which reads its inputs from an .npz file and writes its outputs to another."""

from __future__ import annotations

import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from pir.dtypes import Array
from pir.errors import ArgumentError, FormatError, UnsupportedError
from pirkit.check.onnx_file import OnnxFile
from pirkit.check.session import RunError, as_tensors
from pirkit.formats.detection import detect_format
from pirkit.formats.npz_file import read_arrays, write_arrays
from pirkit.system import command_words

_PLACEHOLDER = re.compile(r"\{(model|inputs|outputs)\}")
_LAST_LINES, _LAST_CHARACTERS = 3, 400


class Command:
    """It is split into words as a shell would split it, but no shell runs it, so a path cannot be taken for code."""

    def __init__(self, text: str) -> None:
        try:
            self.words = command_words(text)
        except ValueError as error:
            raise ArgumentError(f"--runner is not a whole command: {str(error).lower()}") from None
        if missing := [each for each in ("{model}", "{inputs}", "{outputs}") if each not in text]:
            raise ArgumentError(
                f"--runner must have {' and '.join(missing)}, as in 'my_backend {{model}} {{inputs}} {{outputs}}'"
            )
        if shutil.which(self.words[0]) is None:
            raise ArgumentError(f"--runner starts with {self.words[0]!r}, which is no program that can be run")

    def __call__(self, model: Path) -> CommandBackend:
        for output in OnnxFile(model).model.graph.output if detect_format(model) == "onnx" else ():
            if output.type.WhichOneof("value") not in ("tensor_type", None):
                raise UnsupportedError(
                    f"the output {output.name!r} is no tensor, so --runner cannot write it to an .npz file; "
                    "give pk.compare a function as its runner"
                )
        return CommandBackend(self, model)


class CommandBackend:
    def __init__(self, command: Command, model: Path) -> None:
        self.name = "the runner"
        self._words, self._model = command.words, model

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        with TemporaryDirectory(prefix="pirkit-") as folder:
            inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
            write_arrays(feed, inputs)
            paths = {"model": self._model.absolute(), "inputs": inputs, "outputs": outputs}
            words = [_PLACEHOLDER.sub(lambda found: str(paths[found[1]]), word) for word in self._words]
            done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            said = check_ending(self.name, done.returncode, done.stdout.decode(errors="replace"))
            if not outputs.exists():
                raise RunError(f"{self.name} wrote no file at {{outputs}}{said}")
            try:
                return as_tensors(read_arrays(outputs))
            except FormatError as error:
                raise RunError(f"what {self.name} wrote is{str(error).removeprefix(f'{outputs}:')}") from None


def check_ending(name: str, status: int, printed: str) -> str:
    """Raise if a process has failed. Otherwise give the end of what it printed, for a message."""
    said = " | ".join(printed.strip().splitlines()[-_LAST_LINES:])
    said = f": {said[-_LAST_CHARACTERS:]}" if said else ""
    if status:
        raise RunError(f"{name} {_ending(status)}{said}")
    return said


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by a signal ({signal.strsignal(-status)})"
