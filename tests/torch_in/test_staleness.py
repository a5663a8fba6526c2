"""A compiled graph sees what has changed since it was built."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pirkit as pk
from pirkit.torch_backend import runner
from tests.torch_in.compiling import compiled
from tests.torch_in.function_module import Function


def fused_step(model):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.SGD([model.weight], 0.5, fused=True).step()


@pytest.mark.parametrize("mode", [torch.inference_mode, pytest.param(torch.no_grad, marks=pytest.mark.slow)])
def test_frozen_weights_are_read_again_after_any_write_and_only_then(mode, monkeypatch):
    reads, freeze = [], runner._Instance.freeze
    monkeypatch.setattr(runner._Instance, "freeze", lambda *args: reads.append(freeze(*args)))
    changes = [lambda m: m.load_state_dict(nn.Linear(128, 128).state_dict()), lambda m: m.weight.data.mul_(2)]
    changes += [fused_step, lambda m: m.weight.detach().numpy().fill(0.5)]
    with mode():
        model, x = nn.Linear(128, 128), torch.randn(2, 128)
        graphs = compiled(model, frozen=True), compiled(lambda x: model(x), frozen=True)
        for change in (lambda m: None, *changes):
            change(model)
            for graph in graphs * 2:
                assert_close(graph(x), model(x), atol=1e-4, rtol=1e-4)
    assert len(reads) == len(graphs) * (len(changes) + 1)


@torch.inference_mode()
def test_a_weight_whose_writes_leave_no_sign_is_not_frozen():
    model, x = nn.Linear(128, 128), torch.randn(2, 128)
    model.weight = nn.Parameter(torch.from_numpy(np.ones((128, 128), "float32")))
    ours = compiled(model, frozen=True)
    for _ in range(2):
        assert_close(ours(x), model(x), atol=1e-4, rtol=1e-4)
        model.load_state_dict(nn.Linear(128, 128).state_dict())


@pytest.mark.filterwarnings("ignore:pirkit runs")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2,), (1,), 3) + 0,
        lambda x: x[1:].as_strided((2,), (2,)) + 0,
        lambda x: x.as_strided((2,), (1,), 3).mul_(2) + 0,
    ],
)
def test_as_strided_counts_from_the_start_of_each_inputs_memory(function, dynamic, interpreted):
    ours = compiled(function, dynamic, strict=not dynamic)
    for start in (1, 2, 3, 0):
        bases = torch.arange(9.0), torch.arange(9.0)
        assert_close(*((each(b[start : start + 6]), b) for each, b in zip((ours, function), bases, strict=True)))


def test_an_offset_that_pytorch_has_lost_is_an_error(interpreted):
    ours, base = compiled(lambda x: x.mul_(2).as_strided((2,), (1,), 3) + 0), torch.arange(9.0)
    assert ours(base[:6]).tolist() == [6, 8]
    with pytest.raises(Exception, match="as_strided with an offset cannot follow a write"):
        ours(base[1:7])


def test_as_strided_in_training(interpreted):
    def function(x):
        return x.as_strided((2,), (1,), 3).square()

    ours, base = compiled(function), torch.arange(9.0, requires_grad=True)
    for start in (1, 2):
        ys = [each(base[start : start + 6]) for each in (ours, function)]
        assert_close(*((y, *torch.autograd.grad(y.sum(), base)) for y in ys))


def test_a_program_cannot_address_the_memory_around_its_input():
    module, base = Function(lambda x: x.as_strided((2,), (1,), 3) + 0), torch.arange(12.0)
    assert pk.interpret(pk.from_torch(module, base), {"x": base.numpy()})["output"].tolist() == [3, 4]
    for view in (base[1:7], base[::2]):
        with pytest.raises(pk.PirError, match="as_strided addresses the memory around"):
            pk.from_torch(module, view)
