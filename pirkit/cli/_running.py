"""--threads, and running a program with its progress shown."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

import pirkit as pk
from pir.dtypes import Array
from pirkit.backend.progress import reporting
from pirkit.cli._progress import working


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=_thread_count, metavar="N", help="default: one for each core")


def compile_and_run(prog: pk.Program, feed: Mapping[str, Array], threads: int | None = None) -> dict[str, Array]:
    with working("compiling and running") as count, reporting(count):
        return pk.compile(prog, threads=threads)(feed)


def _thread_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, but is {text!r}")
    return int(text)
