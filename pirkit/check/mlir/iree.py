"""StableHLO in IREE, on the CPU."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.types import TensorType
from pirkit.check.mlir.tools import Tools
from pirkit.check.session import RunError
from pirkit.formats.mlir.attributes import element_type
from pirkit.formats.mlir.export import Signature

FLAGS = (
    "--iree-input-type=stablehlo",
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-elide-elementsattrs-if-larger=16",  # or an error would print every weight
)


class Iree(Tools):
    name = "IREE"
    programs = ("iree-compile", "iree-run-module")
    packages = "iree-base-compiler iree-base-runtime"
    function = "main"

    def __init__(self, path: Path, signature: Signature, folder: Path) -> None:
        super().__init__(path, signature, folder)
        self._module = self.folder / "module.vmfb"
        try:
            self.call("iree-compile", *FLAGS, self.path, "-o", self._module)
        except RunError as error:
            if "undefined symbol" not in str(error) or not shutil.which("ld"):
                raise
            # IREE's own linker lacks functions of float64, which the system's finds in the C library.
            self.call("iree-compile", *FLAGS, "--iree-llvmcpu-link-embedded=false", self.path, "-o", self._module)

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        words = [f"--module={self._module}", "--device=local-task", f"--function={self.function}"]
        for number, array in enumerate(arguments):
            array.tofile(path := self.folder / f"argument{number}.bin")
            words.append(f"--input={''.join(f'{size}x' for size in array.shape)}{element_type(array.dtype)}=@{path}")
        types = [each for _, each in self.signature.results]
        files = [self.folder / f"result{n}.{'bin' if _is_raw(each) else 'npy'}" for n, each in enumerate(types)]
        self.call("iree-run-module", *words, *(f"--output=@{path}" for path in files))
        shapes = iter(self._raw_shapes(words, types))
        return [
            np.fromfile(path, each.dtype).reshape(next(shapes))
            if _is_raw(each)
            else np.load(path).view(each.dtype)  # IREE's integers have no sign
            for path, each in zip(files, types, strict=True)
        ]

    def _raw_shapes(self, words: Sequence[str], types: Sequence[TensorType]) -> list[list[int]]:
        """A raw file does not say its shape, so a dynamic one takes another run, which prints it."""
        raw = list(filter(_is_raw, types))
        if not any(each.symbols for each in raw):
            return [list(map(int, each.shape)) for each in raw]
        printed = self.call("iree-run-module", *words, "--output_max_element_count=1")
        return [list(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"^((?:\d+x)*)bf16=", printed, re.M)]


def _is_raw(result: TensorType) -> bool:
    return result.dtype == dtypes.BFLOAT16  # which .npy lacks
