"""op_check with a reference in PyTorch, with a surrogate gradient, and on a rule that widens by accident."""

import numpy as np
import pytest

import pirkit as pk

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("scratch_rules"), pytest.mark.filterwarnings("error:op_check")]

X = np.random.default_rng(0).standard_normal((3, 4), "float32")


def spread(x: torch.Tensor):
    return x.var(-1)


def test_a_reference_of_torch_tensors():
    gated = pk.register_composite("gated")(lambda x, gates, power: (x * pk.sigmoid(gates[0])) ** power)
    pk.op_check(
        gated, X, [X], attributes={"power": 2}, reference=lambda x, g, power: (x * torch.sigmoid(g[0])) ** power
    )
    with pytest.raises(AssertionError, match="static shapes"):
        pk.op_check(gated, X, [X], 2, reference=lambda x, g, power: (x * g[0].tanh()) ** power)
    with pytest.raises(AssertionError, match="on PyTorch tensors it raised RuntimeError"):
        pk.op_check(gated, X, [X], 2, reference=lambda x, g, power: torch.mm(x, x))
    pk.op_check(pk.register_composite("spread")(lambda x: pk.var(x, -1)), X, reference=spread)  # not NumPy's var


def sign_with(slope):
    return pk.register_composite("binarised", reference=np.sign, vjp=lambda g, y, x: g * slope(x), override=True)(
        lambda x: pk.sign(x)
    )


def test_a_surrogate():
    rule = sign_with(lambda x: 1 - pk.tanh(x) ** 2)
    pk.op_check(rule, X, surrogate=torch.tanh)
    for surrogate, message in [
        (None, "pass that as surrogate="),
        (lambda x: np.tanh(x) * 1.01, "finite differences of the surrogate give"),
        (lambda x: x.sum(), "the surrogate's have"),
        (lambda x: x.nothing, "the surrogate raised AttributeError"),
    ]:
        with pytest.raises(AssertionError, match=message):
            pk.op_check(rule, X, surrogate=surrogate)


def test_a_surrogate_for_several_results():
    @pk.register_composite(reference=lambda x, scale: (np.round(x / scale) * scale, x > 0))
    def stepped(x, scale):
        return x + pk.stop_gradient(pk.round(x / scale) * scale - x), x > 0

    pk.op_check(stepped, X, np.float32(0.25), surrogate=lambda x, scale: (x, x > 0))


def test_float64_inside_is_pointed_out():
    def reference(x):
        return (x / (x > 0).sum()).astype(x.dtype)

    shared = pk.register_composite("shared")(lambda x: x / (x > 0).sum())
    outer = pk.register_composite("narrowed", reference=reference)(lambda x: shared(x).astype(x.dtype))
    with pytest.warns(match="turns float32 into float64, for div of float32 and int64 in rule narrowed > shared"):
        pk.op_check(outer, X)
    pk.register_composite("shared", override=True)(lambda x: x / (x > 0).sum().astype(x.dtype))
    pk.op_check(outer, X)
