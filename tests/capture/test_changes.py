"""Each scenario gives a function and a change to something that it reads. No cached graph may outlive the change."""

import builtins
import collections
import dataclasses
import enum
import functools
import math
import types

import numpy as np
import pytest

import pirkit as pk
from tests.capture.oracle import among, assert_same, floats

X = floats(1, 2, 3)
LIBRARY = math
STAYS_ONE_GRAPH = []


def check_change(function, change):
    static = pk.to_static(function)
    before = function(X)
    assert_same(static(X), before)
    change()
    assert not np.array_equal(function(X), before)
    assert_same(static(X), function(X))
    return static


@among(STAYS_ONE_GRAPH)
def built_in_is_shadowed(patch):
    return lambda x: abs(x), lambda: patch.setitem(globals(), "abs", lambda x: -x)


@among(STAYS_ONE_GRAPH)
def built_in_is_replaced(patch):
    patch.setattr(builtins, "FACTOR", 2, raising=False)
    return lambda x: x * FACTOR, lambda: patch.setattr(builtins, "FACTOR", 3)  # noqa: F821


@among(STAYS_ONE_GRAPH)
def built_in_function_is_replaced(patch):
    return lambda x: x * len(bin(2)), lambda: patch.setattr(builtins, "bin", lambda _: "other")


@among(STAYS_ONE_GRAPH)
def global_names_another_module(patch):
    return lambda x: x * LIBRARY.pi, lambda: patch.setitem(globals(), "LIBRARY", types.SimpleNamespace(pi=3))


@among(STAYS_ONE_GRAPH)
def missing_global_is_defined(patch):
    def function(x):
        try:
            return x * FACTOR
        except NameError:
            return x

    return function, lambda: patch.setitem(globals(), "FACTOR", 3)


@among(STAYS_ONE_GRAPH)
def empty_cell_is_filled(patch):
    def function(x):
        try:
            return x * factor
        except NameError:
            return x

    def change():
        nonlocal factor
        factor = 3

    factor: int
    return function, change


def classes():
    class Base:
        size = 2

        def __init__(self):
            self.factor = 2

        @property
        def twice(self):
            return 4

        def __getattr__(self, name):
            return 2

    class Derived(Base):
        def inherited(self):
            return super().size

    return Base, Derived


@among(STAYS_ONE_GRAPH)
def property_is_replaced(patch):
    base, derived = classes()
    instance = derived()
    return lambda x: x * instance.twice, lambda: setattr(base, "twice", 5)


@among(STAYS_ONE_GRAPH)
def what_super_finds_is_replaced(patch):
    base, derived = classes()
    instance = derived()
    return lambda x: x * instance.inherited(), lambda: setattr(base, "size", 5)


@among(STAYS_ONE_GRAPH)
def class_gains_what_getattr_gave(patch):
    base, _ = classes()
    instance = base()
    return lambda x: x * instance.other, lambda: setattr(base, "other", 5)


@among(STAYS_ONE_GRAPH)
def getattr_is_replaced(patch):
    base, _ = classes()
    instance = base()
    return lambda x: x * instance.other, lambda: setattr(base, "__getattr__", lambda self, name: 5)


@among(STAYS_ONE_GRAPH)
def init_is_replaced(patch):
    base, _ = classes()
    return lambda x: x * base().factor, lambda: setattr(base, "__init__", lambda self: setattr(self, "factor", 5))


@among(STAYS_ONE_GRAPH)
def class_gains_a_special_method(patch):
    base, _ = classes()
    instance = base()
    return lambda x: x if instance else -x, lambda: setattr(base, "__len__", lambda self: 0)


@among(STAYS_ONE_GRAPH)
def keyword_of_a_partial_changes(patch):
    scaled = functools.partial(lambda x, factor: x * factor, factor=2)
    return lambda x: scaled(x), lambda: scaled.keywords.update(factor=3)


@among(STAYS_ONE_GRAPH)
def value_of_an_enum_is_edited(patch):
    presets = enum.Enum("Presets", {"SMALL": [2]})
    return lambda x: x * presets.SMALL.value[0], lambda: presets.SMALL.value.insert(0, 3)


@among(STAYS_ONE_GRAPH)
def name_in_a_pattern_changes(patch):
    modes = types.SimpleNamespace(fast=1)

    def function(x):
        match x.ndim:
            case modes.fast:
                return x
        return -x

    return function, lambda: setattr(modes, "fast", 2)


@pytest.mark.parametrize("scenario", STAYS_ONE_GRAPH)
def test_a_change_of_what_was_looked_up_traces_again(scenario, monkeypatch, compiled):
    assert str(check_change(*scenario(monkeypatch)).explain()) == "one graph"
    assert len(compiled) == 2


SETTING = 1


class Dial:
    """Python calls these methods with no call in the source."""

    def __index__(self):
        return SETTING

    def __bool__(self):
        return SETTING == 1

    def __eq__(self, other):
        return other == SETTING

    def __lt__(self, other):
        return other > SETTING

    def __gt__(self, other):
        return other < SETTING

    def __iter__(self):
        return iter([SETTING, SETTING])


class Options:
    def keys(self):
        return ["factor"]

    def __getitem__(self, name):
        return SETTING


class Reader:
    def __init__(self, _):
        self.value = SETTING


class Scaled(collections.namedtuple("Scaled", "value")):
    def __new__(cls, value):
        return super().__new__(cls, value * SETTING)


@dataclasses.dataclass
class Defaults:
    value: int = dataclasses.field(default_factory=lambda: SETTING)


DIAL, OPTIONS, UFUNC = Dial(), Options(), np.frompyfunc(lambda _: SETTING, 1, 1)


def extends_in_place(x):
    items = []
    items += DIAL
    return x * items[0]


def assigns_a_slice(x):
    items = [0]
    items[:] = DIAL
    return x * items[0]


def unpacks_a_part(x):
    _, (first, _) = 0, DIAL
    return x * first


def unpacks_after_a_star(x):
    _, *_, (first, _) = 0, 1, 2, DIAL
    return x * first


def unpacks_in_a_chain(x):
    _ = first, _ = DIAL
    return x * first


def sorts_in_place(x):
    items = [1.5, DIAL]
    items.sort()
    return x if items[0] is DIAL else -x


IMPLICIT = {
    "bound of a slice": lambda x: x * len([1, 2, 3][:DIAL]),
    "index of a list": lambda x: x * [1, 2, 3][DIAL],
    "repeat": lambda x: x * len([0] * DIAL),
    "any": lambda x: x * any([DIAL]),
    "filter": lambda x: x * len(list(filter(None, [DIAL]))),
    "max": lambda x: x * (max(1.5, DIAL) is DIAL),
    "sorted": lambda x: x * (sorted([1.5, DIAL])[0] is DIAL),
    "key": lambda x: x * min([0, 1], key=lambda i: [1.5, DIAL][i]),
    "sort": sorts_in_place,
    "not equal": lambda x: x * (DIAL != 1),
    "equal lists": lambda x: x * ([DIAL] == [1]),
    "in": lambda x: x * (1 in [DIAL]),
    "count": lambda x: x * [DIAL].count(1),
    "union": lambda x: x * max({0}.union(DIAL)),
    "extend": extends_in_place,
    "slice": assigns_a_slice,
    "nested targets": unpacks_a_part,
    "targets after a star": unpacks_after_a_star,
    "chained targets": unpacks_in_a_chain,
    "targets of a comprehension": lambda x: x * sum(a for a, _ in [DIAL]),
    "keywords": lambda x: x * (lambda factor: factor)(**OPTIONS),
    "dict display": lambda x: x * {**OPTIONS}["factor"],
    "class as a callback": lambda x: x * next(map(Reader, [0])).value,
    "named tuple": lambda x: x * Scaled(2).value,
    "default factory": lambda x: x * Defaults().value,
    "ufunc": lambda x: x * UFUNC(0),
}


@pytest.mark.parametrize("name", IMPLICIT)
def test_code_that_python_calls_by_itself_is_not_baked_in(name, monkeypatch):
    check_change(IMPLICIT[name], lambda: monkeypatch.setitem(globals(), "SETTING", 2))


def test_an_op_does_not_keep_the_items_of_a_deque():
    shape = collections.deque([3, 1])
    check_change(lambda x: x.reshape(shape), shape.reverse)


def test_objects_that_are_only_passed_on_leave_one_graph():
    steps = {pk.relu: pk.Sequential(pk.relu), pk.tanh: pk.Sequential(pk.exp)}

    def function(x):
        chosen = [step for _, (key, step) in enumerate(steps.items()) if key in (pk.relu, abs)]
        return max(chosen, key=len)(x) + steps[pk.relu](x, **{})

    assert_same(pk.interpret(pk.to_static(function).program(X), {"x": X})["output"], X * 2)


def test_the_variable_of_a_comprehension_is_no_global(monkeypatch, compiled):
    static = pk.to_static(lambda x: sum([x * step for step in range(3)]))
    for step in range(3):
        monkeypatch.setitem(globals(), "step", step)
        assert_same(static(X), X * 3)
    assert len(compiled) == 1


@pytest.mark.parametrize("default", [{"factor": 2}, (1, 2), [X]])
def test_a_container_that_is_passed_keeps_its_identity(default):
    static = pk.to_static(lambda x, given: x if given is default else -x)
    twin = type(default)(list(default.items() if isinstance(default, dict) else default))
    assert_same([static(X, twin), static(X, default)], [-X, X])


def test_a_mode_is_set_though_it_was_so_during_the_trace():
    layer = pk.Linear(3, 3).eval()

    @pk.to_static
    def evaluate(x):
        layer.eval()
        return layer(x)

    evaluate(X)
    layer.train()
    evaluate(X)
    assert not layer.training


def test_an_overridden_rule_is_used_also_inside_another():
    inner = pk.register_composite("changing_inner", override=True)(lambda x: x * 2)
    outer = pk.register_composite("changing_outer", override=True)(lambda x: inner(x) + 1)
    static = pk.to_static(lambda x: outer(x))
    assert_same(static(X), X * 2 + 1)
    pk.register_composite("changing_inner", override=True)(lambda x: x * 3)
    assert_same(static(X), X * 3 + 1)


def test_a_function_may_ask_whether_a_parameter_is_trainable():
    layer = pk.LayerNorm(3)
    static = pk.to_static(lambda x: x if layer.weight.trainable else -x, full_graph=True)
    assert_same(static(X), X)
    layer.weight.trainable = False
    assert_same(static(X), -X)


@pytest.mark.parametrize("pair", [({0.0: 1}, {-0.0: 1}), ({(1,): 1}, {(1.0,): 1}), (range(0, 3, 2), range(0, 4, 2))])
def test_equal_arguments_that_python_can_tell_apart_are(pair):
    static = pk.to_static(lambda given: repr(given))
    assert list(map(static, pair)) == list(map(repr, pair))


def test_sizes_that_are_put_in_a_set_are_inspected():
    def distinct_sizes(x):
        sizes = set()
        sizes.update(x.shape)
        return len(sizes)

    static = pk.to_static(distinct_sizes)
    assert [static(np.ones(shape)) for shape in ((2, 3), (3, 3))] == [2, 1]
