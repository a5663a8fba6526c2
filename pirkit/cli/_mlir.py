"""`pirkit lower` to an .mlir file, and its check."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from pir.errors import ArgumentError
from pirkit.check.report import Comparison
from pirkit.check.request import Request
from pirkit.cli._lowering import Source, Written, given_flags
from pirkit.cli._models import given_constants
from pirkit.cli._progress import working

if TYPE_CHECKING:
    from pirkit.check.mlir import MlirFile

_NOT_FOR_MLIR = ("opset", "narrow", "fallback", "keep", "external_data", "reduce")


def check_mlir_flags(arguments: argparse.Namespace) -> None:
    from pirkit.formats.mlir.export import dialect_named

    if flags := given_flags(arguments, _NOT_FOR_MLIR):
        raise ArgumentError(f"{flags} cannot be used when the output is an .mlir file")
    if arguments.external_data is not None:
        raise ArgumentError("--no-external-data cannot be used when the output is an .mlir file")
    dialect_named(arguments.target)


def lower_to_mlir(source: Source, arguments: argparse.Namespace) -> tuple[Written, MlirFile]:
    from passes.legalize.legalization import Options
    from passes.rewriting import own_rewrites
    from pirkit.check.mlir import MlirFile
    from pirkit.formats.mlir.export import Export, dialect_named

    options = Options(own_rewrites(()), arguments.allow_approximate, freeze=arguments.freeze)
    export = Export(source.prog, dialect_named(arguments.target), options, source.sizes_to_fix)
    export.write(arguments.output)
    written = export.report
    report = {
        "target": arguments.target,
        "op_counts": dict(written.op_counts),
        **{
            edge: [{"name": name, "type": str(each)} for name, each in named]
            for edge, named in written.signature._asdict().items()
        },
        "approximations": list(map(asdict, written.approximations)),
        "overflows": written.overflows,
        "notes": [*source.notes, *written.notes],
    }
    file = MlirFile(arguments.output, arguments.target, written.signature, source.prog, options, source.sizes_to_fix)
    return Written(report, written.details()), file


def compared_mlir(arguments: argparse.Namespace, request: Request, file: MlirFile) -> Comparison:
    from pirkit.check.command_backend import Command
    from pirkit.check.mlir import compare_mlir
    from pirkit.check.model import Model

    backend = None if arguments.runner is None else Command(arguments.runner)(file.path)
    with working("checking"):
        is_whole = file.shape == request.shape  # or the reader has fixed sizes that the source leaves open
        prog, constants = file.prog if is_whole else None, given_constants(arguments)
        source = Model(arguments.model, program=prog, constants=constants, ranks=request.ranks)
        return compare_mlir(source, file, request, backend)
