"""Rewriting a program, and running it before and after."""

import numpy as np

import pirkit as pk
from pir.rewrite import Editor, RewriteSet
from tests.ir.programs import assert_same, program_of


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def rewritten(prog, feed, *rewrites):
    """The report, once the program has been found valid and its results unchanged."""
    before = pk.interpret(prog.clone(), feed)
    report = pk.apply_rewrites(prog, rewrites)
    pk.verify(prog)
    for name, found in pk.interpret(prog, feed).items():
        np.testing.assert_allclose(found, before[name], rtol=1e-5, atol=1e-6, strict=True)
    return report


def assert_becomes(text, expected, *rewrites):
    """IR in, IR out."""
    prog = pk.parse(text)
    feed = {
        name: normal(*(size if isinstance(size, int) else 3 for size in x.shape)) + position
        for position, (name, x) in enumerate(prog.inputs.items())
    }
    rewritten(prog, {name: np.asarray(x, prog.inputs[name].dtype) for name, x in feed.items()}, *rewrites)
    assert str(prog) == str(pk.parse(expected)), prog


def matches(pattern, function, *arrays, shapes=None):
    """The arguments of each match in the program of `function`. Each is shown to be true, by running the pattern."""
    prog, feed = program_of(function, *arrays, shapes=shapes)
    found = []

    @pk.rewrite(pattern)
    def again(*tensors, **attributes):
        found.append((*(str(x.type) for x in tensors), *attributes.values()))
        return pattern(*tensors, **attributes)

    before, rewrites = pk.interpret(prog, feed), RewriteSet([again])
    for op in list(prog.walk()):
        if replacement := rewrites.first(op):
            Editor().apply(replacement)
    pk.verify(prog)
    for name, array in pk.interpret(prog, feed).items():
        assert_same(array, before[name])
    return found
