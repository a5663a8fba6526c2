"""Running an MLIR file in its dialect's own tools."""

from __future__ import annotations

import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pir.dtypes import Array
from pirkit.check.command_backend import check_ending
from pirkit.formats.mlir.export import Signature

_ERROR = re.compile("error|assert|invalid|unimplemented|please report", re.IGNORECASE)


class Tools(ABC):
    """One file, ready to run. Making it compiles or validates the file, and raises RunError if that fails."""

    name: ClassVar[str]
    programs: ClassVar[Sequence[str]]
    packages: ClassVar[str]
    """What to install for them."""

    def __init__(self, path: Path, signature: Signature, folder: Path) -> None:
        """`folder` is empty, and is there for as long as this is used."""
        self.path, self.signature, self.folder = path.absolute(), signature, folder.absolute()

    @classmethod
    def missing(cls) -> list[str]:
        return [program for program in cls.programs if shutil.which(program) is None]

    @abstractmethod
    def run(self, arguments: Sequence[Array]) -> list[Array]:
        """The results of `main`. The arguments have the dtypes of the signature."""

    def call(self, program: str, *words: str | Path) -> str:
        """Run one of the programs, with no shell, and give what it prints."""
        done = subprocess.run(
            [program, *map(str, words)], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        printed = done.stdout.decode(errors="replace")
        errors = [line for line in printed.splitlines() if _ERROR.search(line)]
        check_ending(program, done.returncode, errors[0].removeprefix(str(self.path))[:400] if errors else printed)
        return printed
