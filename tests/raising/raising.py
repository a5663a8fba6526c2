"""Building a program from a function, raising it, and holding it to what it gave before."""

import contextlib
from unittest import mock

import numpy as np

import pirkit as pk
from pir import dims
from pir.composite import COMPOSITE_TABLE


@contextlib.contextmanager
def only_built_in_rules():
    """Other tests register rules, which raising would find too."""
    built_in = {name: composite for name, composite in COMPOSITE_TABLE.items() if composite.is_built_in}
    with mock.patch.dict(COMPOSITE_TABLE, built_in, clear=True):
        yield


def program(function, *shapes, dtype="float32"):
    """A shape may end in a dtype of its own."""
    with pk.Program() as prog:
        typed = [(each[:-1], each[-1]) if each and each[-1] in ("bool", "int64") else (each, dtype) for each in shapes]
        result = function(*(prog.input(f"x{place}", *each) for place, each in enumerate(typed)))
        for place, y in enumerate(result if isinstance(result, tuple) else [result]):
            prog.output(f"y{place}", y)
    return prog


def feed_for(prog, seed=0, **sizes):
    rng, feed = np.random.default_rng(seed), {}
    for name, x in prog.inputs.items():
        shape = [dims.evaluate(n, {s: sizes.get(s.name, 5) for s in dims.symbols(n)}) for n in x.shape]
        numbers = rng.standard_normal(shape)
        feed[name] = np.asarray(numbers > -0.5 if x.dtype.kind in "bi" else numbers).astype(x.dtype)
    return feed


def raised(prog, names=None, feeds=None, tolerance=2e-5):
    """The ops that were raised, in order."""
    feeds = feeds or [feed_for(prog)]
    expected, before = [pk.interpret(prog, feed) for feed in feeds], set(prog.walk())
    report = pk.to_composite(prog, names)
    pk.verify(prog)
    for feed, wanted in zip(feeds, expected, strict=True):
        for name, y in pk.interpret(prog, feed).items():
            np.testing.assert_allclose(y, wanted[name], rtol=tolerance, atol=tolerance, err_msg=name, strict=True)
    ops = [op for op in prog.walk() if op.body and op not in before]
    assert report.raised == {name: [op.name for op in ops].count(name) for name in report.raised}
    return ops


def lowered(function, *shapes, **options):
    prog = program(function, *shapes, **options)
    pk.to_prim(prog)
    pk.simplify(prog)
    return prog


def names_of(ops):
    return [op.name for op in ops]
