"""The example's training step: against PyTorch, under recompute, and resumed from a file."""

import numpy as np
import pytest

import pirkit as pk
from examples.train_transformer import HEADS, LAYERS, WIDTH, batch, training_step


def losses(prog, steps):
    step = pk.compile(prog)
    return [step(batch(number, size=8))["loss"] for number in steps]


def pytorch_losses(initial, steps):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in initial.items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        return functional.layer_norm(x, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"])

    optimiser, found = torch.optim.AdamW(weights.values(), lr=1e-2), []
    for number in steps:
        tokens = torch.from_numpy(batch(number, size=8)["tokens"])
        x = weights["tokens.weight"][tokens[:, :-1]] + weights["places.weight"]
        for name in (f"layer{depth}" for depth in range(LAYERS)):
            normed = norm(f"{name}.norm1", x)
            q, k, v = (linear(f"{name}.{part}", normed).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in "qkv")
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(f"{name}.out", mixed.transpose(1, 2).flatten(2))
            x = x + linear(f"{name}.down", functional.gelu(linear(f"{name}.up", norm(f"{name}.norm2", x))))
        loss = functional.cross_entropy(linear("head", norm("norm", x)).flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return found


def test_twenty_steps_match_pytorch():
    prog = training_step(dropout=0)
    expected = pytorch_losses({name: prog.state[name] for name in prog.parameters}, range(20))
    np.testing.assert_allclose(losses(prog, range(20)), expected, rtol=0, atol=1e-4)


def test_it_learns_with_dropout():
    found = losses(training_step(), range(250))
    assert np.mean(found[-20:]) < 0.7 * np.mean(found[:20])


def test_resumed_training_continues_bit_for_bit(tmp_path):
    prog = training_step()
    losses(prog, range(3))
    pk.save(prog, tmp_path / "checkpoint.pir")
    resumed = pk.load(tmp_path / "checkpoint.pir")
    np.testing.assert_array_equal(losses(resumed, range(3, 6)), losses(prog, range(3, 6)))
    for name, array in prog.state.items():
        np.testing.assert_array_equal(resumed.state[name], array, strict=True)


def test_recompute_changes_no_loss():
    plain, recomputed = (
        [pk.interpret(prog, batch(number, size=2))["loss"] for number in range(3)]
        for prog in (training_step(), training_step(recompute=True))
    )
    np.testing.assert_array_equal(recomputed, plain)
