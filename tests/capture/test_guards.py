import collections
import pickle
import sys
import types

import numpy as np
import pytest

import pirkit as pk
from tests.capture.oracle import assert_same, check, check_one_graph, floats

SCALE = 2.0
TABLE = floats(1, 2, 3)
X = floats(1, 1, 1)


def ones(*shape):
    return np.ones(shape, "float32")


def test_only_dtypes_and_ranks_matter_when_no_size_is_inspected(compiled):
    def function(x):
        return x.reshape(x.shape[0], -1).sum(axis=1) / len(x)

    static = check_one_graph(function, [(ones(2, 3),), (ones(5, 7),), (ones(3, 2),)])
    assert len(compiled) == 1
    static(ones(2, 3, 4))
    assert static(np.ones((2, 3))).dtype == np.float64
    assert len(compiled) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] == 3 else x - 1,
        lambda x: x + 1 if x.shape[:1] == (3,) else x - 1,
        lambda x: x + 1 if len(x) in (3, 4) else x - 1,
        lambda x: x + 1 if x.shape[0] % 2 else x - 1,
        lambda x: x * {2: 5, 3: 7}[x.shape[0]],
        lambda x: x * len(f"{x.shape[0] * 4}"),
        lambda x: x / np.sqrt(x.shape[0], dtype="float32"),
        lambda x: sum([row * i for i, row in enumerate(x)]),
    ],
)
def test_an_inspected_size_is_guarded_and_no_other(function, compiled):
    check_one_graph(function, [(ones(3, 2),), (ones(2, 2),), (ones(3, 5),), (ones(2, 4),)])
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x + y, lambda x, y: (x[1:] * 2).squeeze(), lambda x, y: x[:1] + y, lambda x, y: x[:-1] + 1],
)
def test_a_size_of_one_keeps_its_meaning(function):
    check_one_graph(function, [(ones(3), ones(3)), (ones(1), ones(3)), (ones(2), ones(1)), (ones(4), ones(4))])


def test_a_users_rule_that_compares_a_size_sees_the_number():
    @pk.register_composite("halved_if_pair", override=True)
    def halved_if_pair(x):
        return x / 2 if x.shape[0] == 2 else x + 0

    static = pk.to_static(lambda x: halved_if_pair(x))
    assert_same([static(ones(3)), static(ones(2))], [ones(3), ones(2) / 2])


def test_python_arguments_are_told_apart(compiled):
    integers = np.arange(1, 4)
    check_one_graph(lambda x, k: x * k, [(integers, k) for k in (1, 1.0, True, 2, 1)])
    assert len(compiled) == 4
    static = pk.to_static(lambda x, k: pk.arctan2(x * k, -1.0))
    assert static(X, 0.0)[0] > 0 > static(X, -0.0)[0]


def test_arguments_and_results_may_be_nested(compiled):
    Pair = collections.namedtuple("Pair", "left right")

    def function(batch, pair, *rest, scale=1):
        return {"sum": batch["a"] + batch["b"][0] * scale, "more": [Pair(pair.right, None), "text", len(rest)]}

    args = {"a": X, "b": [X * 2]}, Pair(X, X * 3), X
    static = check_one_graph(function, [args, args])
    assert_same(static(*args, scale=3), function(*args, scale=3))
    assert_same(static(pair=args[1], batch=args[0]), function(*args[:2]))
    assert list(static.program(*args).inputs) == ["batch_a", "batch_b_0", "pair_0", "pair_1", "rest_0"]


def test_globals_are_guarded(monkeypatch, compiled):
    def helper(x):
        return x * SCALE + TABLE

    def function(x):
        return helper(x)

    static, module = pk.to_static(function, full_graph=True), sys.modules[__name__]
    monkeypatch.setattr(module, "TABLE", TABLE.copy())
    static(X)
    monkeypatch.setattr(module, "SCALE", float("2.0"))
    monkeypatch.setattr(module, "X", None)
    static(ones(3))
    assert len(compiled) == 1
    monkeypatch.setattr(module, "SCALE", 3.0)
    assert_same(static(ones(3)), floats(4, 5, 6))
    TABLE[0] = 10
    assert_same(static(ones(3)), floats(13, 5, 6))


def test_closures_containers_attributes_and_defaults_are_guarded():
    class Settings:
        shift = 1

        def method(self, x):
            return x

    def relu(x, floor=floats(0)):  # noqa: B008
        return x + floor

    settings, options, space = Settings(), {"factors": [1, 2]}, types.SimpleNamespace(flag=True)
    table, activation = np.ones((3, 2), "float32")[:, 0], relu

    def function(x):
        for factor in options["factors"]:
            x = x * factor
        return settings.method(activation(x + settings.shift) * table.sum() if space.flag else x)

    def rebind():
        nonlocal activation
        activation = abs

    static = pk.to_static(function, full_graph=True)
    for change in [
        lambda: None,
        lambda: options["factors"].append(5),
        lambda: options.update(factors=(-7,)),
        lambda: setattr(Settings, "shift", 2),
        lambda: setattr(settings, "shift", 3),
        lambda: table.__setitem__(1, 4),
        lambda: relu.__defaults__[0].fill(9),
        rebind,
        lambda: setattr(Settings, "method", lambda self, x: -x),
        lambda: setattr(space, "flag", False),
    ]:
        change()
        assert_same(static(X), function(X))
    assert str(static.explain()) == "one graph"


def test_a_table_may_be_indexed_by_a_tensor():
    check_one_graph(lambda ids: TABLE[ids] + TABLE[ids[0]], [(np.array([2, 0]),)])


def test_writes_reach_the_callers_arrays():
    def function(x, others):
        x[1:] = x[:-1]
        others["y"] += x
        x.reshape(3, 1)[0] *= 5
        return x

    static = check_one_graph(function, [(floats(1, 2, 3), {"y": floats(1, 1, 1)})])
    memory = np.arange(6, dtype="float32")
    strided = memory[::2]
    assert static(strided, {"y": ones(3)}) is strided
    assert_same(memory, floats(0, 1, 0, 3, 2, 5))
    frozen = floats(1, 2, 3)
    frozen.flags.writeable = False
    with pytest.raises(pk.PirError, match="'x', which is a read-only"):
        static(frozen, {"y": ones(3)})


def test_arguments_that_share_memory_behave_as_in_numpy():
    memory = np.zeros(4, "float32")

    def function(x, y):
        x += 1
        y *= 2
        return x + y + memory[:3], x is y

    for pick in (lambda: [memory[:3]] * 2, lambda: (memory[:3], memory[1:]), lambda: (memory[1:], ones(3))):
        outcomes = []
        for each in (function, pk.to_static(function)):
            memory[:] = [1, 2, 3, 4]
            outcomes.append((each(*pick()), memory.copy()))
        assert_same(*outcomes)


def test_results_are_not_shared_between_calls():
    static = pk.to_static(lambda x: (np.zeros(2), [x + 1]))
    first = static(X)
    first[0][0] = first[1][0][0] = 9
    assert_same(static(X), (np.zeros(2), [X + 1]))


def test_input_spec_keeps_its_sizes_symbolic(compiled):
    def function(x):
        for i in range(x.shape[0]):
            x = x + i
        return x * 2 if x.shape[0] == 3 else x

    spec = [pk.InputSpec(["batch", 2], "float32")]
    static = check_one_graph(function, [(ones(n, 2),) for n in (3, 1, 0, 5)], input_spec=spec)
    assert len(compiled) == 1
    assert_same(static([[1, 1]]), ones(1, 2))
    for prog in (static.program(), static.program(ones(3, 2)), pk.to_static(function).program(*spec)):
        assert prog.inputs["x"].shape == ("batch", 2)
        assert_same(pk.interpret(prog, {"x": ones(4, 2)})["output"], function(ones(4, 2)))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (ones(2, 3), ones(2), r"'x' must have shape \[n, 2\]"),
        (ones(2, 2), ones(3), r"'y' must have shape \[n\]"),
        (np.ones((2, 2)), ones(2), "'x' must be float32"),
    ],
)
def test_arguments_must_fit_the_spec(x, y, message):
    static = pk.to_static(input_spec=[pk.InputSpec(["n", 2]), pk.InputSpec(["n"])])(lambda x, y: x.sum() + y.sum())
    assert static(ones(2, 2), ones(2)) == 6
    with pytest.raises(pk.PirError, match=message):
        static(x, y)


def test_a_program_can_be_edited_without_changing_the_function():
    def function(x):
        return pk.sum(pk.softmax(x) * x) if x[0] > 0 else pk.sum(x * 3)

    static = check(pk.to_static(function), [(X,)])
    before, prog = static(X), static.program(X)
    assert "softmax" in prog.op_counts()
    with prog:
        prog.output("gradient", pk.grad(prog.outputs["output"], [prog.inputs["x"]])[0])
    pk.to_prim(prog)
    pk.prune(prog, ["gradient"])
    assert_same(pk.interpret(prog, {"x": -X}), {"gradient": X * 3})
    assert_same(static(X), before)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: pk.to_static(3),
        lambda: pk.to_static(pk.Linear),
        lambda: pk.to_static(lambda: (yield)),
        lambda: pk.to_static(abs, input_spec=pk.InputSpec([1])),
        lambda: pk.to_static(lambda x: x, input_spec=[pk.InputSpec([3])] * 2)(X),
        lambda: pk.InputSpec([-2]),
        lambda: pk.InputSpec(3),
    ],
)
def test_misuse_is_a_clear_error(misuse):
    with pytest.raises(pk.PirError):
        misuse()


def test_code_that_is_replaced_is_traced_again():
    class Scale:
        def __call__(self, x):
            return x * 2

    def shift(x):
        return x + 1

    scale = Scale()
    static = pk.to_static(lambda x: shift(scale(x)))
    assert static(floats(1)) == 3
    Scale.__call__ = lambda self, x: x * 5
    assert static(floats(1)) == 6
    shift.__code__ = (lambda x: x + 2).__code__
    assert static(floats(1)) == 7


@pk.to_static
def doubled(x):
    return x * 2


def test_a_decorated_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
