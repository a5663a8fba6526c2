"""Building a program from a function of tensors, and comparing its compiled form with the interpreter."""

import numpy as np

import pirkit as pk


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def built(function, *arrays, shapes=None):
    """The program, and its feed. `shapes` replaces the arrays' own, to make some dims symbolic."""
    feed = {f"x{number}": array for number, array in enumerate(arrays)}
    shapes = shapes or [array.shape for array in arrays]
    with pk.Program() as prog:
        inputs = [prog.input(name, shape, feed[name].dtype) for name, shape in zip(feed, shapes, strict=True)]
        results = function(*inputs)
        for number, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            prog.output(f"y{number}", result)
    return prog, feed


def kernels_of(prog):
    """The kernels of a run, in order, those of regions included."""
    return [kernel for segment in pk.compile(prog)._runner.segments() for kernel in segment.kernels]


def kernel_count(prog):
    return len(kernels_of(prog))


def assert_compiles_right(prog, feed, tolerance=1e-5):
    expected, actual = pk.interpret(prog.clone(), feed), pk.compile(prog.clone())(feed)
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        wide = wanted.astype("float64")
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        np.testing.assert_allclose(actual[name].astype("float64"), wide, rtol=tolerance, atol=tolerance * scale)
