"""The flags that shape a lowering, and lowering a model to ONNX by them, which `lower` and `show` share."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from passes.rewriting import REGISTERED, has_pattern, matched_sources
from pir import Program
from pir.errors import ArgumentError
from pirkit.cli._inputs import given_ranks
from pirkit.cli._models import given_constants
from pirkit.cli._progress import working
from pirkit.formats import read_model
from pirkit.formats.detection import detect_format

TARGET_FLAGS = ("target", "opset", "narrow", "allow_approximate", "freeze", "fallback")
"""Those that are options of `write_onnx` as they stand."""


class Source(NamedTuple):
    prog: Program
    metadata: Mapping[str, str]
    sizes_to_fix: Mapping[str, int]
    """Those of --shape, unless the reader has fixed them."""
    op_counts: Counter[str]
    opset: int | None = None
    notes: Sequence[str] = ()
    splits_outputs: bool = False
    """Whether the program has tensors in place of a sequence that the model returns."""


class Written(NamedTuple):
    report: dict[str, Any]
    approximations: list[str]
    """A line for each."""
    numbers: Mapping[str, int] | None = None
    """Of the source's tensors, in the text of a .pir file."""


def add_target_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--target", metavar="OPS", help="a .toml file, a file or list of ONNX ops; or tosa or stablehlo"
    )
    parser.add_argument("--keep", action="append", default=[], metavar="OP", help="keep this op whole; may be repeated")
    parser.add_argument("--opset", type=int, metavar="N", help="the ONNX version to write (default: 18, or as needed)")
    parser.add_argument("--narrow", action="store_true", help="turn int64 and float64 into 32 bits")
    parser.add_argument("--allow-approximate", action="store_true", help="approximate ops that have no exact form")
    parser.add_argument(
        "--freeze", action="store_true", help="treat weights as constants: fold them, and drop unused ones"
    )
    parser.add_argument("--fallback", action="store_true", help="leave what the target cannot have to the host")
    parser.add_argument("--no-raise", action="store_true", help="do not look for the target's large ops in small ones")
    parser.set_defaults(simplifies=False)


def given_flags(arguments: argparse.Namespace, names: Iterable[str]) -> str:
    """Which of these the command line has, for a message."""
    values = {name: getattr(arguments, name) for name in names}
    given = [name for name, value in values.items() if value is not False and value not in (None, [])]  # 0 counts
    return ", ".join(f"--{name.replace('_', '-')}" for name in given)


def keeps_nodes(arguments: argparse.Namespace) -> bool:
    return bool(arguments.target or arguments.keep or arguments.simplifies)


def read_source(arguments: argparse.Namespace, sizes: Mapping[str, int], keep_unknown: bool) -> Source:
    constants, ranks = given_constants(arguments), given_ranks(arguments)
    with working(f"reading {arguments.model}"):
        if detect_format(arguments.model) != "onnx":
            if arguments.simplifies:
                raise ArgumentError(f"simplify takes an ONNX model, and {arguments.model} is none; use `pirkit lower`")
            prog = read_model(arguments.model, constants, ranks=ranks)
            return Source(prog, {}, sizes, prog.op_counts())
        from pirkit.formats.onnx_import import import_onnx

        keep_nodes = keep_unknown and keeps_nodes(arguments)
        edges: dict[str, Any] = {"keep_opaque": True} if keep_unknown else {"lengths": {}}
        edges["ranks"] = ranks
        read = partial(import_onnx, arguments.model, constants, keep_unknown, sizes, **edges)
        # A pattern matches pirkit's ops, which a node that is kept would hide.
        patterns = list(filter(has_pattern, REGISTERED)) if keep_nodes and not arguments.simplifies else []
        matched = matched_sources(read().program, patterns) if patterns else ()
        imported = read(keep_nodes=keep_nodes, but_nodes=matched)
        notes = [
            f"the input {name} decides a shape, so its default is built in; give another with --constants"
            for name in sorted(imported.built_in_defaults)
        ]
        foreign = (op.attributes for op in imported.program.walk() if op.name == "foreign")
        if kept := sorted({each["op_type"] for each in foreign if any(each["opaque"])}):
            notes.append(f"nodes that work on strings, containers or the like stay as they are: {', '.join(kept)}")
        splits = not all(isinstance(names, str) for names in imported.outputs.values())
        return Source(imported.program, imported.metadata, {}, imported.op_counts, imported.opset, notes, splits)


def kept_names(arguments: argparse.Namespace) -> list[str]:
    if not all(text.strip(", \t") for text in arguments.keep):
        raise ArgumentError("--keep takes the name of an op, but got none")
    return [name for text in arguments.keep for name in text.replace(",", " ").split()]


def lower_to_onnx(
    source: Source, arguments: argparse.Namespace, limits: Any, path: Path, external_data: bool | None = None
) -> Written:
    from pirkit.formats.onnx_export import write_onnx, write_simplified

    if arguments.simplifies:
        is_changed = given_flags(arguments, ("shape", "rank", "constants", "rules", "external_data"))
        original = None if is_changed else arguments.model
        written = write_simplified(
            source.prog, path, source.op_counts, source.opset, source.metadata, external_data, original
        )
    else:
        options = {name: getattr(arguments, name) for name in TARGET_FLAGS}
        options |= {"keep": kept_names(arguments), "shape": source.sizes_to_fix, "metadata": source.metadata}
        options["raising"] = not arguments.no_raise
        written = write_onnx(source.prog, path, limits=limits, external_data=external_data, **options)
    listed = {name: list(map(asdict, getattr(written, name))) for name in ("approximations", "partitions", "left_out")}
    report = {"opset": written.opset, "op_counts": dict(written.op_counts), **listed, "overflows": written.overflows}
    report |= {"raised": dict(written.raised), "notes": [*source.notes, *written.notes]}
    return Written(report, written.details())
