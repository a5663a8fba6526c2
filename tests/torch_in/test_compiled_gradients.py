"""Under torch.compile, the backward pass belongs to the forward pass that ran."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pirkit as pk
from pir.composite import COMPOSITE_TABLE
from pirkit.formats.torch_import.table import CONVERTERS, aten_op
from tests.torch_in.compiling import assert_same_step, compiled

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize(
    ("settings", "training"),
    [
        ({}, True),
        pytest.param({"bias": False, "bidirectional": True, "batch_first": True}, False, marks=pytest.mark.slow),
    ],
)
@torch._dynamo.config.patch(allow_rnn=True)
def test_an_lstm_whose_input_needs_no_gradient(settings, training):
    model, x = nn.LSTM(4, 5, **settings).train(training), torch.randn(3, 2, 4)
    found = []
    for function in (compiled(model), model):
        y, (_, c) = function(x)
        found.append([y, *torch.autograd.grad(y.square().sum() + c.sum(), model.parameters())])
    assert_close(*found)


@torch._dynamo.config.patch(allow_rnn=True)
def test_pytorch_is_never_given_a_workspace_that_it_did_not_fill(monkeypatch):
    monkeypatch.delitem(CONVERTERS, aten_op("mkldnn_rnn_layer_backward"))
    y, _ = compiled(nn.LSTM(4, 5), strict=False)(torch.randn(3, 2, 4))
    with pytest.raises(pk.PirError, match="mkldnn_rnn_layer_backward"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:pirkit runs")
@pytest.mark.parametrize(("mode", "padding"), [("sum", None), ("sum", 1), ("mean", 1), ("mean", None)])
@pytest.mark.parametrize("to_the_end", [False, True])
@pytest.mark.slow
def test_what_a_bag_hands_to_pytorchs_backward_op(mode, padding, to_the_end):
    ids, offsets = torch.tensor([0, 0, 1, 3, 1, 2]), torch.tensor([0, 3, 3, 6] if to_the_end else [0, 3, 3])
    operands = [torch.randn(4, 2, requires_grad=True)] + [torch.randn(6, requires_grad=True)] * (mode == "sum")

    def function(weight, shares=None):
        return F.embedding_bag(ids, weight, offsets, None, 2, True, mode, False, shares, to_the_end, padding)

    both = compiled(function, strict=False), function
    assert_close(*(torch.autograd.grad(each(*operands).square().sum(), operands) for each in both))


@pytest.fixture
def override():
    originals = dict(COMPOSITE_TABLE)
    yield lambda name, rule, **more: pk.register_composite(name, override=True, **more)(rule)
    for name, original in originals.items():
        if COMPOSITE_TABLE[name] is not original:
            pk.register_composite(name, override=True)(original.rule)
            COMPOSITE_TABLE[name] = original


def assert_same_gradient(ours, eager, x):
    x = x.requires_grad_()
    assert_close(*((y, *torch.autograd.grad(y.square().sum(), x)) for y in (ours(x), eager(x))))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_overridden_rule_brings_its_gradient(override, dynamic):
    override("relu", lambda x: 3 * x)
    ours = compiled(lambda x: F.relu(x) + (x * x).relu_().sin(), dynamic)
    assert_same_gradient(ours, lambda x: 3 * x + (3 * x * x).sin(), torch.tensor([-1.0, 1]))


def test_a_gradient_alone_may_be_overridden(override):
    override("relu", COMPOSITE_TABLE["relu"].rule, vjp=lambda g, y, x: g)
    assert_same_gradient(compiled(lambda x: x.relu() + 1), lambda x: x + (x.relu() - x).detach() + 1, torch.randn(6))


def test_an_override_reaches_ops_with_several_results_and_rules_that_call_it(override):
    override("layer_norm", lambda x, shape, weight=None, bias=None, epsilon=0: x * 2 * weight + bias)
    override("sigmoid", lambda x: x * x)
    norm, x = nn.LayerNorm(4), torch.randn(3, 4)
    ours = compiled(lambda x: F.glu(norm(x)))
    assert_same_gradient(ours, lambda x: 2 * x[:, :2] * (2 * x[:, 2:]) ** 2, x)


@pytest.mark.slow
def test_an_override_leaves_the_gradients_of_other_ops_alone(override):
    override("sigmoid", lambda x: x * x)
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(inplace=True), nn.Tanh())
    assert_same_step(model, torch.randn(3, 2, 4), twin=copy.deepcopy(model))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_activations_after_a_conv_are_saved_with_their_channels_last(dynamic):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(6, 5, 2), nn.Flatten()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model = nn.Sequential(*layers)
        twin = copy.deepcopy(model)
        assert_same_step(model, torch.randn(3, 2, 8, 10), twin=twin, ours=compiled(twin, dynamic))
    assert any(x.shape == (3, 6, 6, 8) and x.stride(1) == 1 for x in saved)
