"""The float32 cases of ONNX's backend suite, written as MLIR and run in a dialect's own tools.

python -m tests.mlir.sweep stablehlo                  # all of them
python -m tests.mlir.sweep tosa -k conv --every 3     # a sample
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from pir.errors import UnsupportedError
from pirkit.check.mlir import TOOLS
from pirkit.check.session import RunError
from pirkit.formats.mlir.export import Signature, write_mlir
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs
from tests.mlir.batches import iree_in_one_module, path_with_iree
from tests.onnx_in.suite import Outcome, all_cases, judged

_BATCH = 40


class Job(NamedTuple):
    path: Path
    signature: Signature
    arguments: list


def one_by_one(target):
    def run(jobs):
        for job in jobs:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    yield TOOLS[target](job.path, job.signature, Path(folder)).run(job.arguments)
            except RunError as error:
                yield error

    return run


BATCHED = {"stablehlo": iree_in_one_module}
"""Quicker ways than a process for each file. Each maps jobs to their results, or to a RunError for one that fails."""


def float32_cases():
    """Those that read or write float32, and besides only bools and whole-byte integers.

    A function's expansion is left out beside the function.
    """

    def floats(case):
        inputs, outputs = case.data_sets[0]
        return {x.dtype.name for x in (*inputs, *outputs) if x.dtype.kind not in "biu"}

    return [c for c in all_cases() if c.in_scope and "_expanded" not in c.name and floats(c) == {"float32"}]


def _job(case, target, path, options):
    model, inputs = onnx.load_from_string(case.model), case.data_sets[0][0]
    feed = dict(zip((value.name for value in fed_inputs(model)), inputs, strict=True))
    prog = import_onnx(model, example=feed).program
    pairs = (pair for name, x in prog.inputs.items() for pair in zip(x.shape, feed[name].shape, strict=True))
    shape = {dim.name: size for dim, size in pairs if not isinstance(dim, int)}
    signature = write_mlir(prog, path, target=target, shape=shape, **options).signature
    return Job(path, signature, [np.asarray(feed.get(name, 1)).astype(x.dtype) for name, x in signature.arguments])


def _judged(case, job, results):
    if isinstance(results, RunError):
        return Outcome("failed", str(results))
    model, (inputs, expected) = onnx.load_from_string(case.model), case.data_sets[0]
    named = {name: x for (name, _), x in zip(job.signature.results, results, strict=True)}
    actual = [named[value.name] for value in model.graph.output]
    declared = dict(job.signature.results)
    actual = [  # in the source's dtype, where the file declares a stand-in for it
        x.astype(want.dtype) if x.dtype == declared[value.name].dtype else x
        for x, want, value in zip(actual, expected, model.graph.output, strict=True)
    ]
    try:
        return judged(case, model, inputs, actual, expected)
    except AssertionError as error:
        return Outcome("wrong", str(error))


def sweep(cases, target, **options):
    """For each case, in order: passed, rounded or random, as in the suite; refused; failed in the tools; or wrong."""
    run = BATCHED.get(target) or one_by_one(target)
    for start in range(0, len(cases), _BATCH):
        batch, outcomes, jobs = cases[start : start + _BATCH], {}, {}
        with tempfile.TemporaryDirectory() as folder:
            for number, case in enumerate(batch):
                try:
                    jobs[number] = _job(case, target, Path(folder, f"{number}.mlir"), options)
                except UnsupportedError as error:
                    outcomes[number] = Outcome("refused", str(error))
            for (number, job), results in zip(jobs.items(), run(list(jobs.values())), strict=True):
                outcomes[number] = _judged(batch[number], job, results)
        yield from (outcomes[number] for number in range(len(batch)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=list(TOOLS))
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="only the cases with this in their name")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case")
    parser.add_argument("--allow-approximate", action="store_true")
    options = parser.parse_args()
    cases = [case for case in float32_cases() if any(text in case.name for text in options.k)][:: options.every]
    counts, os.environ["PATH"] = Counter(), path_with_iree()
    outcomes = sweep(cases, options.target, allow_approximate=options.allow_approximate)
    for case, (verdict, detail) in zip(cases, outcomes, strict=True):
        counts[verdict] += 1
        if detail:
            print(f"{verdict} {case.name}: {' '.join(detail.split())[:400]}", flush=True)
    print(f"{len(cases)} cases: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return counts["failed"] + counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
