"""The fuzzer's programs and the rules' samples: each is refused, or gives in the reference model what it should."""

import numpy as np
import pytest

import pirkit as pk
from pir import dtypes
from pir.errors import DTypeError, UnsupportedError
from pir.interpreter import run_observed
from tests.fuzz.checks import Case
from tests.fuzz.moves import NAMES
from tests.fuzz.recipes import random_recipe
from tests.mlir.tosa.reference import in_reference_model
from tests.onnx_out.test_composites import CASES, case_program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def outputs_unless_refused(prog, feed, **options):
    try:
        return in_reference_model(prog, feed, **options).outputs
    except (UnsupportedError, DTypeError) as error:
        assert isinstance(error, UnsupportedError) or "cannot narrow" in str(error)
        return None


def fits_the_stand_ins(prog, feed):
    """int64 has to fit in int32, and float32 does not round as bfloat16 does."""
    found, prog = list(feed.values()), prog.clone()
    pk.to_prim(prog)
    run_observed(prog, feed, lambda op, arrays: found.extend(arrays))
    wide = (x for x in found if x.dtype == np.int64)
    return all(np.abs(x.astype(float)).max(initial=0) < 2**31 for x in wide) and dtypes.BFLOAT16 not in {
        x.dtype for x in found
    }


@pytest.mark.parametrize("seed", range(400))
def test_a_random_program(seed):
    recipe = random_recipe(seed, NAMES)
    case = Case(recipe._replace(exact=True, sizes=(tuple(size or 2 for size in recipe.sizes[0]),)))
    prog, feed, expected = case.program, case.feeds[0], case.expected[0]
    symbols = {symbol for x in prog.inputs.values() for symbol in x.type.symbols}
    shape = {symbol.name: size for symbol, size in case.built.runs[0].items() if symbol in symbols}
    if fits_the_stand_ins(prog, feed) and (found := outputs_unless_refused(prog, {**prog.state, **feed}, shape=shape)):
        floats = [name for name, x in expected.items() if x.dtype in dtypes.FLOATS]
        case.assert_agrees({name: found[name].astype(x.dtype) for name, x in expected.items()}, expected, floats)


@pytest.mark.parametrize("name", sorted(CASES))
def test_the_samples_of_a_rule(name):
    for case in CASES[name][:3]:
        prog, feed = case_program(case)
        if (found := outputs_unless_refused(prog, feed)) is not None:
            for output, x in pk.interpret(prog, feed).items():
                scale = np.abs(x[np.isfinite(x)].astype(float)).max(initial=1) * (x.dtype in dtypes.FLOATS)
                np.testing.assert_allclose(
                    found[output].astype(float), x.astype(float), 0, 1e-4 * scale, err_msg=output
                )
