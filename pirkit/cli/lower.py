"""Lower a model to primitives, to the ONNX ops that a target has, or to TOSA or StableHLO.

The output is a .pir, .onnx or .mlir file. If the model cannot be written in the target's ops, nothing is written.
"""

from __future__ import annotations

import argparse
import gc
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passes import prune, simplify, to_prim
from passes.lowering import composite_names
from pir import PirError, Program, composites
from pir.collector import collector_paused
from pir.errors import ArgumentError
from pir.program import copy_program
from pir.tensor_names import inner_names, numbered_values
from pirkit.check.narrowing import Narrowing
from pirkit.check.report import Comparison
from pirkit.check.request import Request
from pirkit.cli._checking import (
    add_inputs_argument,
    add_judging_arguments,
    check_reduce_and_runner,
    compared,
    given_request,
)
from pirkit.cli._inputs import add_shape_argument, given_sizes
from pirkit.cli._json import add_json_argument, errors_as_json, print_json
from pirkit.cli._lowering import (
    TARGET_FLAGS,
    Source,
    Written,
    add_target_arguments,
    given_flags,
    keeps_nodes,
    kept_names,
    lower_to_onnx,
    read_source,
)
from pirkit.cli._mlir import check_mlir_flags, compared_mlir, lower_to_mlir
from pirkit.cli._models import add_model_arguments, given_limits, is_the_model, load_rules
from pirkit.cli._progress import working
from pirkit.formats import save
from pirkit.formats.dynamic_dims import sizes_by_symbol

if TYPE_CHECKING:
    from pirkit.check.mlir import MlirFile

_ONLY_FOR_ONNX = (*TARGET_FLAGS, "external_data")
_ONLY_FOR_CHECKING = ("input", "range", "tolerance", "runner", "reduce")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="a .pir, .onnx or .mlir file")
    add_target_arguments(parser)
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `simplify` has too."""
    parser.add_argument(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="put the weights in a second file (default: only past 2 GB)",
    )
    parser.add_argument("--check", action="store_true", help="run both models, and fail if they differ")
    add_shape_argument(parser, "fix a dynamic dim, and fold what follows from it")
    add_inputs_argument(parser)
    add_judging_arguments(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    with errors_as_json(arguments, "missing", "add"), collector_paused():
        _check_flags(arguments)
        request = given_request(arguments)
        limits = given_limits(load_rules(arguments.rules))
        sizes, to_onnx = given_sizes(arguments), arguments.output.suffix.lower() == ".onnx"
        source = read_source(arguments, sizes, keep_unknown=to_onnx)
        if arguments.check and source.splits_outputs:
            raise ArgumentError("the model returns a sequence or an optional, so --check needs an .onnx output")
        mlir = None
        with working("lowering"):
            if arguments.output.suffix.lower() == ".mlir":
                written, mlir = lower_to_mlir(source, arguments)
            elif to_onnx:
                written = lower_to_onnx(source, arguments, limits, arguments.output, arguments.external_data)
            else:
                written = _write_pir(source, arguments)
        is_plain = to_onnx and source.sizes_to_fix == sizes and not (keeps_nodes(arguments) or source.prog.source_edges)
        prog, op_count = source.prog if is_plain else None, source.op_counts.total()  # else the check reads it again
        del source  # or a large model would be held twice
        comparison = _checked(arguments, request, prog, written, mlir) if arguments.check else None
        if arguments.ends_process:
            gc.freeze()  # or the collector takes the programs apart, only for Python to exit
    report, approximations = written.report, written.approximations
    is_ok = comparison is None or comparison.ok
    if arguments.json:
        checked = comparison.as_data() if comparison is not None else {}
        notes = report["notes"] + checked.get("notes", [])
        print_json({"ok": is_ok, "output": str(arguments.output), **report, **checked, "notes": notes})
    else:
        notes = [f"note: {note}" for note in report["notes"]]
        print(_summary(arguments.output, op_count, report), *approximations, *notes, sep="\n")
        if comparison is not None:
            print(comparison)
    return 0 if comparison is None else comparison.status


def _checked(
    arguments: argparse.Namespace, request: Request, prog: Program | None, written: Written, mlir: MlirFile | None
) -> Comparison:
    from pirkit.check.parts import Lowering

    approximations = written.report.get("approximations", ())
    approximated = {source for each in approximations for source in each["sources"]}
    if any(each["by"] == "float16" for each in approximations):
        request = replace(request, narrowed=Narrowing.FLOAT16)
    lowering = Lowering(approximated, written.numbers)
    try:
        if mlir:
            comparison = compared_mlir(arguments, request, mlir)
        else:
            comparison = compared(arguments, arguments.model, arguments.output, request, prog, lowering)
    except PirError as error:
        error.args = (f"wrote {arguments.output}, but cannot check it: {error.args[0]}", *error.args[1:])
        raise
    if request.tolerance is None and comparison.divergence and comparison.divergence.source in approximated:
        comparison.notes.append("that node was approximated; --tolerance says how much error you accept")
    return comparison


def _check_flags(arguments: argparse.Namespace) -> None:
    suffix = arguments.output.suffix.lower()
    if suffix not in (".onnx", ".pir", ".mlir"):
        raise ArgumentError(
            f"cannot tell which format to write {arguments.output} in: it must end in .pir, .onnx or .mlir"
        )
    if suffix != ".onnx" and arguments.simplifies:
        raise ArgumentError("simplify writes an .onnx file")
    if suffix == ".mlir":
        check_mlir_flags(arguments)
    elif arguments.target in ("stablehlo", "tosa") and not Path(arguments.target).exists():
        raise ArgumentError(f"--target {arguments.target} writes MLIR, so the output must end in .mlir")
    if suffix == ".pir" and (flags := given_flags(arguments, _ONLY_FOR_ONNX)):
        raise ArgumentError(f"{flags} can only be used when the output is an .onnx file")
    if not arguments.check and (flags := given_flags(arguments, _ONLY_FOR_CHECKING)):
        raise ArgumentError(f"{flags} can only be used with --check")
    if arguments.check and is_the_model(arguments.output, arguments):
        raise ArgumentError("--check needs the source, so the output must be another file")
    check_reduce_and_runner(arguments, arguments.model, arguments.output, suffix)


def _summary(output: Path, op_count: int, report: Mapping[str, Any]) -> str:
    after = Counter(report["op_counts"])
    version = f" (opset {report['opset']})" if "opset" in report else ""
    change = f"{_counted(op_count, 'op')} became {after.total()}, of {_counted(len(after), 'kind')}"
    return f"wrote {output}{version}: {change}\n  " + ", ".join(f"{name} {n}" for name, n in after.most_common())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _write_pir(source: Source, arguments: argparse.Namespace) -> Written:
    prog, sizes = source.prog, source.sizes_to_fix
    prog.tensor_names = inner_names(prog)
    kept = {name: _composites_named(name, prog) for name in kept_names(arguments)}
    if sizes:
        prog = copy_program(prog, prog.state, sizes_by_symbol(sizes, (value.type for value in prog.inputs.values())))
    to_prim(prog, blacklist=set().union(*kept.values()))
    simplify(prog)
    prune(prog)
    save(prog, arguments.output)
    counts = prog.op_counts()
    unkept = [name for name, names in kept.items() if names.isdisjoint(counts)]
    notes = [f"kept no {name}: the model has no such composite" for name in unkept]
    numbers = {value: number for number, value in numbered_values(prog).items()}
    named = {name: numbers[value] for name, value in inner_names(prog).items() if value in numbers}
    return Written({"op_counts": dict(counts), "notes": [*source.notes, *notes]}, [], named)


def _composites_named(name: str, prog: Program) -> set[str]:
    """The composite of this name, or else those that ONNX calls so."""
    if name in composites() or name in composite_names([prog.entry]):
        return {name}
    from pirkit.formats.onnx_export.nodes import WHOLE_AS
    from pirkit.formats.onnx_export.options import kept_op_types

    op_types = set(kept_op_types([name])[name])
    return {composite for composite, whole_as in WHOLE_AS.items() if op_types.intersection(whole_as)}
