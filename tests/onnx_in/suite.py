"""ONNX's backend node cases, run on pirkit.

python -m tests.onnx_in.suite Softmax Gemm     # the cases of some op types, on the interpreter
python -m tests.onnx_in.suite --compiled --processes 2 --table docs/onnx-support.md
"""

import argparse
import functools
import multiprocessing
import pickle
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import pirkit as pk
from pir import dtypes
from pir.errors import UnsupportedError
from pirkit.formats.atomic import replacing
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs
from pirkit.formats.onnx_import.tensors import ELEMENT_TYPES
from tests.onnx_in.models import session_of

PLAIN_TYPES = set(ELEMENT_TYPES) - {TensorProto.BFLOAT16}

_DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the stored result counts a window's overhang, which is no part of `pads`"
    )
}
_NARROW_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT)


class Case(NamedTuple):
    name: str
    op_types: frozenset
    model: bytes
    data_sets: list
    rtol: float
    atol: float
    in_scope: bool
    """It is in the default domain, and has only tensors of pirkit's dtypes, none of them bfloat16."""


class Outcome(NamedTuple):
    verdict: str
    """passed, rounded, disputed, refused, random or failed; support_table.py says what each means."""
    detail: str = ""


def _as_arrays(items):
    return [
        numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) if np.isscalar(x) else x
        for x in items
    ]


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated = load_model_tests(kind="node")
    for case in generated:
        graph = case.model.graph
        in_scope = all(entry.domain in ("", "ai.onnx") for entry in case.model.opset_import) and all(
            value.type.tensor_type.elem_type in PLAIN_TYPES for value in (*graph.input, *graph.output)
        )
        data_sets = [(_as_arrays(inputs), _as_arrays(outputs)) for inputs, outputs in case.data_sets]
        op_types = frozenset(node.op_type for node in graph.node)
        yield case.name, op_types, case.model.SerializeToString(), data_sets, case.rtol, case.atol, in_scope


@functools.cache
def all_cases():
    """onnx computes its cases when they are first asked for, which is slow, so they are kept in the user's cache."""
    name = f"onnx-{onnx.__version__}-numpy-{np.__version__}-{len(PLAIN_TYPES)}-types.pickle"
    path = platformdirs.user_cache_path("pirkit-tests") / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            Path(temporary).write_bytes(pickle.dumps(list(_generate())))
    return [Case(*fields) for fields in pickle.loads(path.read_bytes())]


def _compare(case, actual, expected, values_too):
    assert len(actual) == len(expected), f"{len(actual)} outputs in place of {len(expected)}"
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, list):
            _compare(case, got, want, values_too)
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{got.dtype}{list(got.shape)} in place of {want.dtype}{list(want.shape)}"
        )
        if values_too and (want.dtype.kind in "biu" or want.dtype in dtypes.NARROW_INTEGERS):
            np.testing.assert_array_equal(got, want)
        elif values_too:
            # As the suite's own runner does, give bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, case.atol)


def _interpreted(model, inputs):
    feed = dict(zip((value.name for value in fed_inputs(model)), inputs, strict=True))
    program = import_onnx(model, example={k: x for k, x in feed.items() if isinstance(x, np.ndarray)}).program
    pk.verify(program)
    outputs = pk.interpret(program, feed)
    return [outputs[value.name] for value in model.graph.output]


def _compiled(model, inputs):
    from pirkit import onnx_backend

    return onnx_backend.prepare(model).run(inputs)


def _in_float64(model, inputs):
    """The outputs by ONNX's reference evaluator, with float64 in place of each narrower float."""

    def widened(array):
        return array.astype(np.float64) if array.dtype.kind == "f" else array

    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    for node in wide.graph.node:
        for each in node.attribute:
            if node.op_type == "Cast" and each.name == "to" and each.i in _NARROW_FLOATS:
                each.i = TensorProto.DOUBLE
            elif each.HasField("t"):
                each.t.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(each.t))))
    feed = {value.name: widened(x) for value, x in zip(fed_inputs(model), inputs, strict=True)}
    return ReferenceEvaluator(wide).run(None, feed)


def _is_stored_rounding(case, model, inputs, actual, expected):
    """Whether `actual` misses the stored result only by that result's own rounding errors.

    Then it is within the suite's tolerance of the float64 result, and no further from it than the stored one is.
    """
    for got, stored, exact in zip(actual, expected, _in_float64(model, inputs), strict=True):
        if got.dtype.kind != "f":
            return False
        got, stored = got.astype(np.float64), stored.astype(np.float64)
        is_close = np.allclose(got, exact, case.rtol, case.atol)
        if not (is_close and np.linalg.norm(got - exact) <= np.linalg.norm(stored - exact)):
            return False
    return True


def _expects_numpys_stream(case):
    draws = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    return draws or case.name.startswith("test_bernoulli")


def judged(case, model, inputs, actual, expected):
    """How one data set passes. An AssertionError if it does not."""
    is_random = _expects_numpys_stream(case)
    _compare(case, actual, expected, values_too=False)
    if case.name in _DISPUTED:
        feed = dict(zip((value.name for value in fed_inputs(model)), inputs, strict=True))
        np.testing.assert_allclose(actual[0], session_of(model).run(None, feed)[0], case.rtol, 1e-6)
        return Outcome("disputed", _DISPUTED[case.name])
    try:
        _compare(case, actual, expected, not is_random)
    except AssertionError:
        if not _is_stored_rounding(case, model, inputs, actual, expected):
            raise
        return Outcome("rounded", _gap(case, actual[0], expected[0]))
    return Outcome("random" if is_random else "passed")


def run_case(case, compiled=False):
    model, outcome = onnx.load_from_string(case.model), None
    try:
        for inputs, expected in case.data_sets:
            actual = (_compiled if compiled else _interpreted)(model, inputs)
            found = judged(case, model, inputs, actual, expected)
            outcome = outcome if outcome and outcome.verdict == "rounded" else found
    except UnsupportedError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
    return outcome


def _gap(case, got, stored):
    got, stored = got.astype(np.float64), stored.astype(np.float64)
    misses = np.abs(got - stored)[~np.isclose(got, stored, case.rtol, case.atol)]
    return f"{misses.size} of {got.size} elements are up to {misses.max(initial=0):.2g} from the stored ones"


def _selected(options):
    for case in all_cases():
        named = not options.op_types or case.op_types & set(options.op_types)
        expanded = "_expanded" in case.name and options.op_types and not options.expanded
        if (case.in_scope or options.all_types) and named and options.k in case.name and not expanded:
            yield case


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("op_types", nargs="*", help="run only the cases of these ops")
    parser.add_argument("-k", default="", metavar="TEXT", help="run only the cases with this in their name")
    parser.add_argument("--expanded", action="store_true", help="with op types: also the function bodies that use them")
    parser.add_argument("--all-types", action="store_true", help="also bfloat16, strings, sequences and other domains")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--trace", action="store_true", help="show the traceback of each failure")
    parser.add_argument("--table", type=Path, help="write the support table here")
    options = parser.parse_args()
    cases, run = list(_selected(options)), functools.partial(run_case, compiled=options.compiled)
    if options.processes > 1:
        with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
            outcomes = pool.map(run, cases, chunksize=16)
    else:
        outcomes = list(map(run, cases))
    for case, (verdict, detail) in zip(cases, outcomes, strict=True):
        if detail:
            summary = " ".join(detail.partition("Traceback")[0].split())[:240]
            print(f"{verdict} {case.name}: {detail if options.trace else summary}")
    counts = Counter(outcome.verdict for outcome in outcomes)
    print(f"{len(cases)} cases: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if options.table:
        from tests.onnx_in.support_table import support_table

        options.table.write_text(support_table(cases, outcomes, options.compiled))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
