"""Print a model's text and a summary, or draw it as a web page or a Graphviz graph."""

from __future__ import annotations

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from pir import PRIMITIVES, Program, Value
from pir.collector import collector_paused
from pir.errors import ArgumentError, ShapeError, UnsupportedError
from pir.text.listing import readable
from pir.text.printer import program_text
from pirkit.cli._inputs import add_shape_argument, given_ranks, given_sizes
from pirkit.cli._lowering import TARGET_FLAGS, add_target_arguments, given_flags, lower_to_onnx, read_source
from pirkit.cli._models import add_model_arguments, given_constants, given_limits, load_model, load_rules
from pirkit.cli._progress import working
from pirkit.formats import read_model
from pirkit.formats.atomic import replacing
from pirkit.formats.file_errors import UnknownOpsError, UnknownTypeError
from pirkit.viewer.graphviz import dot_graph

_STANDARD_OUTPUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--summary", action="store_true", help="leave out the program's text")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write a page with the ops, their primitives and the fused kernels"
    )
    parser.add_argument(
        "--dot",
        type=Path,
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="write a Graphviz graph; without FILE, to standard output",
    )
    lowering = parser.add_argument_group("to show what `pirkit lower` would write, in the page of --html")
    add_target_arguments(lowering)
    add_shape_argument(lowering, "fix a dynamic dim, and fold what follows from it")


def run(arguments: argparse.Namespace) -> int:
    files = [path for path in (arguments.html, arguments.dot) if path]
    if len({os.path.realpath(path) for path in (arguments.model, *files)}) <= len(files):
        raise ArgumentError("the model, --html and --dot must be different files, or one would overwrite another")
    if arguments.summary and _STANDARD_OUTPUT in files:
        raise ArgumentError("--summary would be mixed into the picture on standard output; write the picture to a file")
    if arguments.target is not None:
        _check_target_flags(arguments)
        _write(_target_page(arguments), arguments.html)
        return 0
    if flags := given_flags(arguments, (*TARGET_FLAGS, "keep", "shape", "no_raise")):
        raise ArgumentError(f"{flags} can only be used with --target")
    try:
        prog = load_model(arguments)
    except UnknownOpsError as unknown:
        return _show_with_unknown_ops(arguments, unknown)
    except UnknownTypeError as lacking:
        _show_nodes(arguments)
        print(f"pirkit: note: {lacking}", file=sys.stderr)
        return 0
    return _show(prog, arguments)


def _show_with_unknown_ops(arguments: argparse.Namespace, unknown: UnknownOpsError) -> int:
    """They stand in the program if the model declares their types. Otherwise there are only the file's own nodes."""
    try:
        constants, ranks = given_constants(arguments), given_ranks(arguments)
        _show(read_model(arguments.model, constants, keep_unknown=True, ranks=ranks), arguments)
    except (UnsupportedError, ShapeError):  # an op may need a size that an unknown one hides
        _show_nodes(arguments)
    print(f"pirkit: note: {unknown}", file=sys.stderr)
    return 0


def _show_nodes(arguments: argparse.Namespace) -> None:
    from pirkit.viewer.onnx_listing import node_lines, nodes_graph, nodes_page, read_nodes, summary_lines  # loads onnx

    model = read_nodes(arguments.model)
    if arguments.html:
        _write(nodes_page(model, arguments.model.name), arguments.html)
    if arguments.dot:
        _write(nodes_graph(model), arguments.dot)
    if arguments.summary:
        print("\n".join(summary_lines(model)))
    elif not (arguments.html or arguments.dot):
        print("\n".join([*node_lines(model.graph), *(f"# {line}" for line in summary_lines(model))]))


def _show(prog: Program, arguments: argparse.Namespace) -> int:
    if arguments.html:
        from pirkit.viewer.kernels import kernels_page  # loads the backend

        with working("lowering and fusing"):
            page = kernels_page(prog, arguments.model.name)
        _write(page, arguments.html)
    if arguments.dot:
        _write(dot_graph(prog), arguments.dot)
    if arguments.summary:
        print("\n".join(_summary(prog)))
    elif not (arguments.html or arguments.dot):
        # A person is spared the data of large constants. A file gets it all, and the summary as comments, so it loads.
        print(program_text(prog, store=(lambda array: "not shown") if sys.stdout.isatty() else None))
        print("\n".join(f"# {line}" for line in _summary(prog)))
    return 0


def _check_target_flags(arguments: argparse.Namespace) -> None:
    if not arguments.html or arguments.dot or arguments.summary:
        raise ArgumentError(
            "--target needs --html, and rules out --dot and --summary; for those, show what `pirkit lower` writes"
        )
    if os.path.realpath(arguments.target) == os.path.realpath(arguments.html):
        raise ArgumentError("--target and --html must be different files, or the page would overwrite the target")


def _target_page(arguments: argparse.Namespace) -> str:
    """The page is read from the file that `lower` writes, so the two cannot disagree."""
    from pirkit.viewer.target import target_page  # loads onnx

    limits = given_limits(load_rules(arguments.rules))
    with collector_paused(), tempfile.TemporaryDirectory(prefix="pirkit-") as folder:
        source, lowered = read_source(arguments, given_sizes(arguments), keep_unknown=True), Path(folder, "model.onnx")
        with working("lowering"):
            written = lower_to_onnx(source, arguments, limits, lowered)
            return target_page(arguments.model, source.prog, lowered, written.report)


def _write(text: str, path: Path) -> None:
    if path == _STANDARD_OUTPUT:
        print(text, end="")
        return
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def _op_count_lines(prog: Program) -> list[str]:
    counts = prog.op_counts().most_common()
    return [f"{count:>7} {readable(name)}{'' if name in PRIMITIVES else ' (composite)'}" for name, count in counts]


def _summary(prog: Program) -> Iterator[str]:
    for heading, values in (("inputs", prog.inputs), ("outputs", prog.outputs)):
        yield f"{heading}:"
        yield from (f"  {readable(name)}: {value.type}" for name, value in values.items())
    yield f"parameters: {_amount(prog.parameters)}"
    yield f"buffers: {_amount(prog.buffers)}"
    yield f"ops: {prog.op_counts().total()}"
    yield from _op_count_lines(prog)


def _amount(values: Mapping[str, Value]) -> str:
    sizes = [(math.prod(value.shape), value.dtype.itemsize) for value in values.values()]
    elements, size = sum(count for count, _ in sizes), sum(count * itemsize for count, itemsize in sizes)
    return f"{len(values)}, with {elements:,} elements in {size:,} bytes" if values else "0"
