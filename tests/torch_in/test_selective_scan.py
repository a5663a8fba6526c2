"""The example's model trains as its twin in pure PyTorch does."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import pirkit as pk
from tests.torch_in.compiling import compiled

STEPS = 25


def scan_in_pytorch(u, delta, a, b, c):
    decays, inputs = torch.exp(delta[..., None] * a), torch.einsum("btd,btd,btn->btdn", delta, u, b)
    states = [inputs[:, 0]]
    for time in range(1, u.shape[1]):
        states.append(decays[:, time] * states[-1] + inputs[:, time])
    return torch.einsum("btdn,btn->btd", torch.stack(states, 1), c)


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda model: model, id="eager"),
        pytest.param(compiled, id="pirkit"),
        pytest.param(lambda model: torch.compile(model, fullgraph=True), id="inductor", marks=pytest.mark.slow),
    ],
)
def test_it_follows_its_twin(scratch_rules, wrap):
    example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / "selective_scan.py"))
    twin, model = example.Recaller(scan_in_pytorch), example.Recaller(pk.torch_op(example.selective_scan))
    model.load_state_dict(twin.state_dict())
    expected, found = example.train(twin, STEPS), example.train(wrap(model), STEPS)
    assert_close(found, expected, rtol=1e-4, atol=0)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-3)
    assert found[-1] < found[0] / 2
