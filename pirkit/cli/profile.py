"""Time each kernel of a model, and name the source ops that it came from."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pir import Program
from pir.dtypes import Array
from pir.errors import ArgumentError, OutOfRangeError, ShapeError
from pir.text.listing import readable
from pir.types import TensorType
from pirkit.backend.progress import reporting
from pirkit.check.feeds import candidate_feeds
from pirkit.cli._inputs import add_input_or_shape_arguments, given_feed, given_sizes
from pirkit.cli._json import add_json_argument, errors_as_json, print_json
from pirkit.cli._models import add_model_arguments, load_model
from pirkit.cli._progress import working
from pirkit.cli._running import add_threads_argument
from pirkit.formats.dynamic_dims import dynamic_dims, sizes_by_symbol

if TYPE_CHECKING:
    from pirkit.backend.profiling import Profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_or_shape_arguments(parser)
    add_threads_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from pirkit.backend.profiling import profile

    with errors_as_json(arguments):
        sizes, feed = given_sizes(arguments), given_feed(arguments)
        prog = load_model(arguments, only_feed=feed)
        names = dynamic_dims(value.type for value in prog.inputs.values())
        left_open = [name for name in names if name not in sizes and feed is None]
        with working("compiling and timing") as count, reporting(count):
            if feed is None:
                feed, measured = _profile_on_generated(prog, sizes, arguments.threads)
            else:
                measured = profile(prog, feed, arguments.threads)
    report = _report(feed, measured)
    if arguments.json:
        print_json(report)
    else:
        print("\n".join(_lines(report, left_open)))
    return 0


def _profile_on_generated(
    prog: Program, sizes: Mapping[str, int], threads: int | None
) -> tuple[dict[str, Array], Profile]:
    """The first generated inputs on which the model runs, and its profile on them."""
    from pirkit.backend.profiling import profile

    failures = []
    for feed in candidate_feeds(prog, sizes_by_symbol(sizes, (value.type for value in prog.inputs.values()))):
        try:
            return feed, profile(prog, feed, threads)
        except (OutOfRangeError, ShapeError) as error:
            failures.append(error)
    raise ArgumentError(f"found no inputs on which the model runs; give some with --input. {failures[0]}")


def _report(feed: Mapping[str, Array], measured: Profile) -> dict[str, Any]:
    total = sum(measured.steps.values())
    kernels = [
        {
            "name": step.name,
            "seconds": seconds,
            "share": seconds / total,
            "results": [str(value.type) for value in step.results],
            "sources": [{"op": op.name, "location": op.location.source} for op in step.sources],
            "primitives": [op.name for op in step.primitives],
        }
        for step, seconds in sorted(measured.steps.items(), key=lambda timing: -timing[1])
    ]
    return {
        "ok": True,
        "inputs": {name: str(TensorType(array.dtype, array.shape)) for name, array in feed.items()},
        "threads": measured.threads,
        "runs": measured.runs,
        "seconds": measured.seconds,
        "kernels": kernels,
    }


def _lines(report: Mapping[str, Any], left_open: list[str]) -> Iterator[str]:
    """`left_open` are the dims that the user gave no size."""
    yield from (f"{readable(name)}: {input_type}" for name, input_type in report["inputs"].items())
    if left_open:
        yield f"Small sizes stand in for {readable(', '.join(left_open))}; give real ones with --shape DIM=SIZE."
    kernels = report["kernels"]
    yield f"threads: {report['threads']}; each time is the median of {report['runs']} runs"
    total = sum(kernel["seconds"] for kernel in kernels)
    yield f"a whole call: {report['seconds'] * 1e3:.3f} ms; its kernels, timed one by one: {total * 1e3:.3f} ms"
    yield ""
    yield f"{'ms':>10}{'share':>8}  {'kernel':<13}source ops"
    for kernel in kernels:
        figures = f"{kernel['seconds'] * 1e3:>10.3f}{kernel['share']:>8.1%}  {kernel['name']:<13}"
        for number, line in enumerate(_source_lines(kernel["sources"])):
            yield (" " * len(figures) if number else figures) + line


def _source_lines(sources: list[Mapping[str, str]]) -> Iterator[str]:
    """A line for each node of the model, or each line of the user's code."""
    for location, group in itertools.groupby(sources, key=lambda source: source["location"]):
        names = readable(", ".join(dict.fromkeys(source["op"] for source in group)))
        yield f"{names} at {readable(location)}" if location else names
