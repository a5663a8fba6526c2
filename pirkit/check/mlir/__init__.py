"""Checking an MLIR file against its source: in the dialect's own tools, or else as far as pirkit can by itself."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from passes.legalize.conversion import converted_data
from passes.legalize.legalization import Options
from pir import Program
from pir.dtypes import Array
from pir.state import key_from_seed
from pir.types import TensorType
from pirkit.check.comparing import compare_models
from pirkit.check.mlir.iree import Iree
from pirkit.check.mlir.tools import Tools
from pirkit.check.mlir.tosa import TosaReference
from pirkit.check.model import Backend, Model
from pirkit.check.report import Comparison
from pirkit.check.request import Request
from pirkit.formats.mlir.export import Signature, closed_copy, dialect_named
from pirkit.formats.mlir.preview import preview

TOOLS: dict[str, type[Tools]] = {
    "stablehlo": Iree,
    "tosa": TosaReference,
}
"""For each of the dialects, what runs its files."""


class MlirFile(NamedTuple):
    """A file, and what it was written from."""

    path: Path
    target: str
    signature: Signature
    prog: Program
    options: Options
    shape: Mapping[str, int]


def compare_mlir(source: Model, file: MlirFile, request: Request, backend: Backend | None = None) -> Comparison:
    """`backend` is the user's own, to run the file in place of the dialect's tools."""
    tools = TOOLS[file.target]
    if backend is None and (missing := tools.missing()):
        legal = Model(preview(file.prog, dialect_named(file.target), file.options, file.shape), name=file.path.name)
        report = compare_models(source, legal, request, locates=False)
        report.notes.append(
            f"{file.path.name} itself was not run, only the legalised program that it was converted from: "
            f"{missing[0]} is not on PATH; it comes with {tools.packages}"
        )
        return report
    with TemporaryDirectory(prefix="pirkit-") as folder:
        backend = backend or _ByName(tools(file.path, file.signature, Path(folder)))
        return compare_models(source, _FileModel(file, backend), request, locates=False)


class _ByName:
    def __init__(self, tools: Tools) -> None:
        self.name, self._tools = tools.name, tools

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        arguments, results = self._tools.signature
        given = self._tools.run([feed[name] for name, _ in arguments])
        return {name: array for (name, _), array in zip(results, given, strict=True)}


class _FileModel(Model):
    """Its program is the source's, which says what its inputs mean and what its state starts as."""

    def __init__(self, file: MlirFile, backend: Backend) -> None:
        super().__init__(closed_copy(file.prog, file.shape), backend=backend, name=file.path.name)
        self._arguments = dict(file.signature.arguments)

    @functools.cached_property
    def inputs(self) -> dict[str, TensorType]:
        return {name: self._arguments[name] for name in self.program().inputs}

    @functools.cached_property
    def optional_inputs(self) -> dict[str, TensorType]:
        return {name: self._arguments[name] for name in self.program().updates}

    def whole_feed(self, feed: Mapping[str, Array], seed: int = 0) -> dict[str, Array]:
        state, key = self.program().state, np.array(key_from_seed(seed), np.uint64)
        given = {name: converted_data(state[name], each.dtype) for name, each in self.optional_inputs.items()}
        return {name: feed.get(name, given.get(name, key)) for name in self._arguments}
