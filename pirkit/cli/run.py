"""Compile a model and run it once."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

from pir import Program, interpret
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.text.listing import readable
from pir.types import TensorType
from pirkit.check.extraction import named_values
from pirkit.cli._inputs import add_input_argument, given_feed
from pirkit.cli._models import add_model_arguments, is_the_model, load_model
from pirkit.cli._names import add_names_argument, given_names
from pirkit.cli._running import add_threads_argument, compile_and_run
from pirkit.formats.npz_file import write_arrays


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_argument(parser, "an array for each input")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="write the outputs here")
    add_names_argument(parser, "--dump", "inner tensors to give as outputs too, by name")
    parser.add_argument("--find-nan", action="store_true", help="interpret, and stop at the op that makes a NaN or inf")
    add_threads_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.output and is_the_model(arguments.output, arguments):
        raise ArgumentError(f"the outputs would overwrite the model, {arguments.model}; give -o another file")
    feed = given_feed(arguments) or {}
    dumped = given_names(arguments, "dump") or []
    prog = load_model(arguments, only_feed=feed, also_return=dumped)
    for name, value in named_values(prog, dumped).items():
        prog.set_result("output", name, value)
    prog.state.update({name: feed.pop(name) for name in prog.updates if name in feed})
    outputs = _find_nan(prog, feed) if arguments.find_nan else compile_and_run(prog, feed, arguments.threads)
    for name in prog.updates:
        if f"{name}.next" in outputs:
            raise ArgumentError(f"the new value of {name!r} needs the name '{name}.next', but an output has that")
        outputs[f"{name}.next"] = prog.state[name]
    if arguments.output:
        write_arrays(outputs, arguments.output)
    for name, array in outputs.items():
        print(f"{readable(name)}: {TensorType(array.dtype, array.shape)}")
        if not arguments.output:
            print(array)
    return 0


def _find_nan(prog: Program, feed: dict[str, Array]) -> dict[str, Array]:
    given = {**prog.state, **feed}
    outputs = interpret(prog, feed, check_finite=True)
    print("no op makes a NaN or an inf", file=sys.stderr)
    for name, array in given.items():
        if not np.isfinite(array).all():
            print(f"but {readable(name)} holds one from the start", file=sys.stderr)
    return outputs
