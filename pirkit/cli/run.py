"""Compile a model and run it once."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path

import pirkit as pk
from pir.dtypes import Array
from pir.text.listing import readable
from pir.types import TensorType
from pirkit.backend.progress import reporting
from pirkit.cli._arrays import read_arrays, write_arrays
from pirkit.cli._models import add_model_arguments, load_model
from pirkit.cli._progress import working


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--input", type=Path, metavar="FILE", help="an .npz file with an array for each input")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the .npz file to write the outputs to")
    add_threads_argument(parser)


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=_thread_count, metavar="N", help="default: one for each core")


def run(arguments: argparse.Namespace) -> int:
    feed = read_arrays(arguments.input) if arguments.input else {}
    outputs = compile_and_run(load_model(arguments, only_feed=feed), feed, arguments.threads)
    if arguments.output:
        write_arrays(outputs, arguments.output)
    for name, array in outputs.items():
        print(f"{readable(name)}: {TensorType(array.dtype, array.shape)}")
        if not arguments.output:
            print(array)
    return 0


def compile_and_run(prog: pk.Program, feed: Mapping[str, Array], threads: int | None = None) -> dict[str, Array]:
    with working("compiling and running") as count, reporting(count):
        return pk.compile(prog, threads=threads)(feed)


def _thread_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, but is {text!r}")
    return int(text)
