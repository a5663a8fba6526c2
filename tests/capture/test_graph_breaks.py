import collections
import contextlib
import dataclasses
import importlib
import math
import random

import numpy as np
import pytest
import scipy.special

import pirkit as pk
from tests.capture.oracle import SIGNS, assert_same, check, check_one_graph, floats, line_of

CALLS = 0


def without_source(source):
    namespace = {"np": np, "pk": pk}
    exec(source, namespace)
    return namespace["f"]


branching_without_source = without_source("def f(x):\n    return x * 2 if x[0] > 0 else x")
numpy_without_source = without_source("def f(x):\n    x[0] = 1\n    return np.tanh(x)")


def positives(x):
    for item in x:
        if item > 0:
            yield item


def sorts_in_place(x):
    x.sort()
    return x + 1


def appends_in_a_branch(x):
    parts = [x]
    if x[0] > 0:
        parts.append(x * 2)
    return sum(parts)


def writes_to_a_numpy_array(x):
    out = np.zeros(3, "float32")
    out[0] = x[1]
    out += x
    return out


def writes_through_a_librarys_views(x):
    first, rest = np.split(x, [1])
    first[0] = 7
    rest *= 2
    x.flat[1] += 1
    return x + 1


def reads_through_a_librarys_view(x):
    y = x * 2
    column, kept = np.reshape(y[1:], (-1, 1)), collections.deque([y])
    if y[0] > 0:
        y += 5
    column[0] += 1
    return column * 1, kept[0] * 1, y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * float(x.sum()), "float()"),
        (lambda x: x[: int(x[0] > 0) + 1] * x[0].item(), "int()"),
        (lambda x: np.cumsum(x * 2) + x, "cumsum()"),
        (lambda x: scipy.special.expit(x * 2) * x, "expit()"),
        (lambda x: x * math.sqrt(abs(x[0])), "sqrt()"),
        (lambda x: (f"{x[0]:.2f} {x}", x + 1), "formatting"),
        (lambda x: x * [5, 6][(x[0] > 0) * 1], "indexing a list"),
        (lambda x: sum(positives(x), x), "a test in a generator"),
        (lambda x: [row * 2 for row in x[x > 0]], "a size that depends on data"),
        (lambda x: branching_without_source(x + 1), "f has no source"),
        (lambda x: numpy_without_source(x) + x, "f has no source"),
        (sorts_in_place, ".sort()"),
        (appends_in_a_branch, "list.append()"),
        (writes_to_a_numpy_array, "setting an item of a NumPy array"),
        (writes_through_a_librarys_views, "split()"),
        (reads_through_a_librarys_view, "an array shares memory with"),
    ],
)
def test_python_gets_the_values_that_it_needs(function, reason):
    assert reason in str(check(function).explain())
    with pytest.raises(pk.PirError, match="full_graph=True"):
        pk.to_static(function, full_graph=True)(floats(1, 2, 3))


def noisy(x, log):
    log.append("start")
    y = x * 2
    print("y is", y)
    if y.sum() > 0:
        y = y + 1
    log.append(float(y[0]))
    return y * y.numpy().max()


def test_side_effects_happen_once_a_call_in_order(capsys):
    static, log = pk.to_static(noisy), []
    assert_same([static(floats(1, 2), log), static(floats(-1, -2), log)], [floats(15, 25), floats(4, 8)])
    assert log == ["start", 3.0, "start", -2.0]
    assert capsys.readouterr().out == "y is [2. 4.]\ny is [-2. -4.]\n"


def test_explain_gives_each_break_its_line_and_reason():
    breaks = pk.to_static(noisy).explain(floats(1, 2), [])
    assert [each.line for each in breaks] == [line_of(noisy, offset) for offset in (3, 6, 7)]
    assert (
        str(breaks).splitlines()[0] == f"test_graph_breaks.py:{line_of(noisy, 3)}: print() needs the value of a tensor"
    )


def test_full_graph_raises_at_the_line_of_the_break():
    with pytest.raises(pk.PirError, match=rf"line {line_of(noisy, 3)}: print\(\)"):
        pk.to_static(noisy, full_graph=True)(floats(1, 2), [])


def test_segments_compile_once_whatever_values_cross_the_breaks(compiled):
    def function(x, steps):
        x = x[x != 0] + 1
        for _ in range(steps):
            x = x / float(x.sum()) + np.sort(x)
            x[0] = float(x[1])
        return x

    static = check(function, [(floats(1, 2, 3), 3)])
    count = len(compiled)
    for (x,) in SIGNS:
        assert_same(static(x * 3, 6), function(x * 3, 6))
    assert len(compiled) == count


def test_segments_run_in_kernels(kernels):
    check(appends_in_a_branch)


def test_side_effects_that_need_no_data_are_repeated_too():
    class Counter:
        calls = 0

    counter, table, draws = Counter(), np.zeros(1), iter(range(10))

    def by_global(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    def by_attribute(x):
        counter.calls += 1
        return x * counter.calls

    def by_array(x):
        np.add(table, 1, out=table)
        return x * table[0].item()

    for function in (by_global, by_attribute, by_array, lambda x: x * next(draws)):
        static = pk.to_static(function, full_graph=True)
        first, second, third = (static(floats(1))[0] for _ in range(3))
        assert (second - first, third - second) == (1, 1)
        assert not static.explain()
        assert "Python runs at every call" in str(static.explain())


def test_random_numbers_of_other_libraries_are_not_baked_in():
    for function in (lambda x: x + random.random(), lambda x: x + np.random.rand()):
        static = pk.to_static(function)
        assert static(floats(0)) != static(floats(0))


def test_tensors_that_python_keeps_become_arrays():
    @dataclasses.dataclass(frozen=True)
    class Result:
        doubled: object

    history, last = [], None

    def function(x, out):
        nonlocal last
        last = x + 1
        history.append((x.sum(), 1))
        out["y"] = out["x"] * 3
        return Result(x * 2)

    x = floats(1, 2)
    out = {"x": x}
    result = pk.to_static(function)(x, out)
    assert_same([result.doubled, last, history, out], [x * 2, x + 1, [(x.sum(), 1)], {"x": x, "y": x * 3}])
    assert out["x"] is x


def test_tensors_that_a_function_without_source_keeps_become_arrays():
    function = without_source("kept = []\ndef f(x):\n    kept.append(x + 1)")
    pk.to_static(function)(floats(1, 2))
    assert_same(function.__globals__["kept"], [floats(2, 3)])


def test_a_global_tensor_of_another_program_is_left_alone(monkeypatch):
    def function(x):
        global CALLS
        CALLS = x * 2

    other = pk.Program().input("other", ["n"], "float32")
    monkeypatch.setitem(globals(), "OTHER", (other, other.shape))
    monkeypatch.setitem(globals(), "CALLS", 0)
    pk.to_static(function)(floats(1, 2))
    assert_same(CALLS, floats(2, 4))
    assert globals()["OTHER"][0] is other


def test_context_managers_enter_and_leave_once_a_call():
    log = []

    @contextlib.contextmanager
    def logged():
        log.append("enter")
        yield 2
        log.append("leave")

    def function(x):
        with logged() as factor:
            if x[0] > 0:
                return x * factor
        return x

    check(function)
    assert log == ["enter", "leave"] * 6


def test_a_bare_except_does_not_swallow_a_break():
    def function(x):
        try:
            return x * float(x[0])
        except:  # noqa: E722
            return x

    check(function)


def test_a_gradient_crosses_a_break():
    @pk.to_static
    def function(x):
        loss = pk.sum(pk.exp(x * 2) * x)
        return float(loss), pk.grad(loss, [x])[0]

    x = floats(0.5, 1)
    assert_same(function(x), (float((np.exp(x * 2) * x).sum()), np.exp(x * 2) * (1 + 2 * x)))


def test_draws_differ_between_calls_with_breaks():
    static = pk.to_static(lambda x: pk.dropout(x * float(x[0]), 0.5))
    assert not np.array_equal(*(static(np.ones(64, "float32")) for _ in range(2)))


def test_a_program_cannot_hold_a_break():
    with pytest.raises(pk.PirError, match=r"one graph.*float\(\)"):
        pk.to_static(lambda x: x * float(x[0])).program(floats(1, 2))
    straight = pk.to_static(without_source("def f(x):\n    return pk.relu(x)"))
    assert dict(straight.program(floats(1, 2)).op_counts()) == {"relu": 1}
    by_size = pk.to_static(without_source("def f(x):\n    return pk.relu(x) if x.shape[0] == 2 else -x"))
    assert dict(by_size.program(floats(1, 2)).op_counts()) == {"relu": 1}


def test_a_file_that_was_edited_after_import_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "edited_after_import.py"
    path.write_text("def f(x):\n    return x + 1\n")
    function = importlib.import_module(path.stem).f
    path.write_text("def f(x):\n    return x - 1\n")
    assert "no source" in str(check(function).explain())


def test_a_closure_still_works_after_its_function_has_returned():
    def function(x):
        def clipped(value):
            if value > 1:
                return 1
            return value

        return x * clipped(5), clipped

    y, clipped = pk.to_static(function)(floats(2))
    assert (y, clipped(3), clipped(0.5)) == (2, 1, 0.5)


def test_local_lists_and_arrays_are_no_side_effect():
    def function(x):
        parts, table = [], np.zeros(3, "float32")
        for i in range(3):
            parts.append(x * i)
            table[i] = math.sqrt(i)
        match len(parts):
            case 3:
                return sum(sorted(parts, key=lambda part: 0)) + table
        return x

    check_one_graph(function)


def test_a_type_is_read_with_no_break():
    check_one_graph(lambda x: (x.reshape(np.shape(x)[0], 1) * np.ndim(x), np.size(x), x.nbytes, x.itemsize))


def test_a_write_is_no_break_once_a_library_has_let_go():
    def function(x):
        x *= np.reshape(x, -1).max()
        x[0] = 1

    assert [each.reason for each in check(function).explain()] == ["reshape() needs the value of a tensor"]
