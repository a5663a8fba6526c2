"""Small programs for the tests of the IR and of the passes."""

import numpy as np

import pirkit as pk


def program_of(function, *arrays, shapes=None):
    """A program that applies `function` to inputs like `arrays`, and its feed. Its outputs are y0, y1, ..."""
    feed = {f"x{position}": np.asarray(array) for position, array in enumerate(arrays)}
    shapes = shapes or [array.shape for array in feed.values()]
    with pk.Program() as prog:
        results = function(*(prog.input(name, s, x.dtype) for (name, x), s in zip(feed.items(), shapes, strict=True)))
        for position, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            prog.output(f"y{position}", result)
    pk.verify(prog)
    return prog, feed


def computed(function, *arrays, shapes=None, run=pk.interpret):
    """What `function` gives for `arrays`: one array, or a list of several."""
    results = list(run(*program_of(function, *arrays, shapes=shapes)).values())
    return results[0] if len(results) == 1 else results


def assert_same(got, expected):
    """Equal in shape, dtype and every element, with the sign of zero."""
    got, expected = np.asarray(got), np.asarray(expected)
    np.testing.assert_array_equal(got, expected, strict=True)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zeros].astype(float)), np.signbit(expected[zeros].astype(float)))


def op_names(block):
    return [op.name for op in block.ops]


def floats(*values):
    return np.array(values, np.float32)
