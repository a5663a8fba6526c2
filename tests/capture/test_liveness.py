import ast
import runpy
import textwrap

import numpy as np
import pytest

import pirkit as pk
from pirkit.capture.syntax.liveness import Liveness
from pirkit.capture.syntax.names import names_in


def parsed(source):
    return ast.parse(textwrap.dedent(source)).body


def used_names(statements):
    """The names that some path reads before it writes them, and those that are written."""
    liveness, names = Liveness(statements), names_in(statements)
    return {name for name in names.read if liveness.reaches(name, liveness.entry)}, names.written


@pytest.mark.parametrize(
    ("source", "read", "written"),
    [
        ("if 1:\n  x = a + b\nelse:\n  x = a + d\ny = x + c", "a b c d", "x y"),
        ("if p:\n  x = 1\nuse(x)", "p x use", "x"),
        ("if p:\n  i = 0\nelse:\n  i = a\nwhile i < n:\n  t = s\n  s = i\n  i += 1", "p a n s", "i t s"),
        ("for i in r:\n  x = i\nuse(x, i)", "r x i use", "i x"),
        ("while True:\n  x = 1\n  if p:\n    break\nuse(x)", "p use", "x"),
        ("while p:\n  if q:\n    continue\n    dead\n  x = y\n  y = 1", "p q y", "x y"),
        ("try:\n  x = f()\nexcept E as e:\n  g(x, e, z)", "f E g x z", "x e"),
        ("try:\n  return a\nfinally:\n  b", "a b", ""),
        ("with m:\n  x = f()\nx", "m f x", "x"),
        ("y = [i * k for i in xs if i > lo]", "k xs lo", "y"),
        ("y = [x for x in x]", "x", "y"),
        ("y = [(t := i) for i in xs]\nt", "xs t", "y t"),
        ("def f(p, q=d):\n  r = 1\n  return p + q + r + w\ng = lambda u: u + v", "d w v", "f g"),
        ("def f():\n  nonlocal n\n  n = 1", "n", "f"),
        ("del x\nimport os.path", "x", "x os"),
    ],
)
def test_used_names(source, read, written):
    assert used_names(parsed(source)) == (set(read.split()), set(written.split()))


def test_what_a_closure_reads_stays_live():
    _, branch, _ = statements = parsed("f = lambda: x\nif p:\n  x = y = 1\nf()")
    liveness = Liveness(statements)
    assert liveness.live_among(["x", "y"], liveness.exits[branch].normally) == ("x",)


def sequential_branches(count):
    return "".join(f"if x > {i}:\n    x = x - a\nelse:\n    x = x + b\n" for i in range(count))


def test_work_grows_in_proportion_to_sequential_branches():
    few, many = (Liveness(parsed(sequential_branches(count))).visits for count in (50, 500))
    assert many <= 10 * few
    assert used_names(parsed(sequential_branches(500)))[0] == {"x", "a", "b"}


def test_500_sequential_branches_are_captured(tmp_path):
    path = tmp_path / "long.py"
    path.write_text(f"def long(x, a, b):\n{textwrap.indent(sequential_branches(500), '    ')}    return x")
    function = runpy.run_path(path)["long"]
    args = np.int64(7), np.int64(2), np.int64(3)
    prog = pk.to_static(function).program(*args)
    assert prog.op_counts()["cond"] == 500
    assert pk.interpret(prog, dict(zip("xab", args, strict=True)))["output"] == function(*args)
