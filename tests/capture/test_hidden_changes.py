"""Changes that no assignment to a variable or an attribute of the user's announces."""

import enum
import math
import types
from typing import NamedTuple

import numpy as np
import pytest

import pirkit as pk

X = np.float32([1, 2])


def test_a_patched_library_is_noticed(monkeypatch):
    def imported(x):
        from math import tau

        return x * tau

    functions = [pk.to_static(f, full_graph=True) for f in (lambda x: x * math.tau, imported, lambda x: pk.relu(x))]
    for function in functions:
        function(X)
    monkeypatch.setattr(math, "tau", -1.0)
    monkeypatch.setattr(pk, "relu", pk.negative)
    np.testing.assert_array_equal([function(X) for function in functions], [-X] * 3)


def test_a_change_of_class_is_noticed():
    class Plain:
        pass

    class Negated:
        pass

    mode = Plain()
    static = pk.to_static(lambda x: -x if isinstance(mode, Negated) else x * 1)
    static(X)
    mode.__class__ = Negated
    np.testing.assert_array_equal(static(X), -X)


def test_edits_inside_a_layer_are_noticed():
    layer = pk.Layer()
    layer.factor, layer.parts = 1, {"first": []}
    static = pk.to_static(lambda x: x * layer.factor + len(layer.parameters()))
    results = [static(X)]
    vars(layer).update(factor=2)
    results.append(static(X))

    layer.parts = []
    for _ in range(2):
        static(X)
        layer.parts.append(pk.Linear(1, 1))
        results.append(static(X))
    np.testing.assert_array_equal(results, [X, X * 2, X * 2 + 2, X * 2 + 4])


def test_the_operators_of_enums_and_named_tuples_are_followed():
    cfg = types.SimpleNamespace(tau=2)

    class Mode(enum.Enum):
        ON = 1

        def __rmul__(self, x):
            return x * cfg.tau

        def __float__(self):
            return float(cfg.tau)

    class Pair(NamedTuple):
        first: int

        def __neg__(self):
            return cfg.tau

        def __getitem__(self, index):
            return cfg.tau

    pair = Pair(0)
    functions = [lambda x: x * Mode.ON, lambda x: x * float(Mode.ON), lambda x: x * -pair, lambda x: x * pair[0]]
    statics = list(map(pk.to_static, functions))
    for cfg.tau in (2, 3):
        np.testing.assert_array_equal([static(X) for static in statics], [X * cfg.tau] * 4)


CALLS = {
    "argument": lambda t: pk.to_static(lambda x: pk.relu(x))(t),
    "nested": lambda t: pk.to_static(lambda batch: pk.relu(batch["x"][0]))(batch={"x": [t]}),
    "spec": lambda t: pk.to_static(lambda x: pk.relu(x), [pk.InputSpec([None])])(t),
    "layer": lambda t: pk.Sequential(pk.relu)(t),
    "attribute": lambda t: pk.to_static(lambda batch: pk.relu(batch.x))(types.SimpleNamespace(x=t)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_torch_tensor_does_not_lose_its_gradient(call):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([-1.0, 2.0], requires_grad=True)
    with torch.no_grad():
        assert call(tensor).tolist() == [0, 2]
    assert call(tensor.detach()).tolist() == [0, 2]
    with pytest.raises(pk.PirError, match=r"requires a gradient.*tensor.detach\(\).*pk.torch_op"):
        call(tensor)
