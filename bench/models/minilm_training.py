"""A training step of MiniLM with dropout: forward, backward and a plain gradient-descent update of every weight.

The ONNX file has no dropout, so the encoder is written out here for pirkit and JAX.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import inductor, normal, pirkit_call, torch_call
from bench.models.minilm import HEADS, LAYERS, REPOSITORY, WIDTH, flops, torch_model
from tests.pretrained import token_feed

_BATCH, _LENGTH = 8, 128
_DROP, _EPSILON, _LEARNING_RATE = 0.1, 1e-12, 0.05


def _weights_file() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, "model.safetensors"))


def _weights() -> dict[str, np.ndarray]:
    from safetensors.numpy import load_file

    stored = load_file(_weights_file())
    return {name: array for name, array in stored.items() if array.dtype == np.float32 and "pooler" not in name}


def _feed() -> dict[str, np.ndarray]:
    return token_feed(_BATCH, _LENGTH) | {"target": normal([WIDTH], seed=0)}


def _loss(ops: Any, weights: Mapping[str, Any], ids: Any, mask: Any, types: Any, target: Any) -> Any:
    def dense(name: str, x: Any) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalised(name: str, x: Any) -> Any:
        return ops.layer_norm(
            x, [WIDTH], weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], _EPSILON
        )

    def added(name: str, x: Any, residual: Any) -> Any:
        return normalised(name, ops.dropout(dense(f"{name}.dense", x), _DROP) + residual)

    def by_head(x: Any) -> Any:
        return x.reshape((_BATCH, _LENGTH, HEADS, -1)).transpose((0, 2, 1, 3))

    words, kinds, places = (weights[f"embeddings.{of}_embeddings.weight"] for of in ("word", "token_type", "position"))
    h = ops.dropout(normalised("embeddings", words[ids] + kinds[types] + places[:_LENGTH]), _DROP)
    padding = (1 - mask[:, None, None, :].astype("float32")) * -1e30
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (by_head(dense(f"{layer}.attention.self.{part}", h)) for part in ("query", "key", "value"))
        shares = ops.softmax(q @ k.transpose((0, 1, 3, 2)) / math.sqrt(WIDTH // HEADS) + padding)
        mixed = (ops.dropout(shares, _DROP) @ v).transpose((0, 2, 1, 3)).reshape(h.shape)
        h = added(f"{layer}.attention.output", mixed, h)
        h = added(f"{layer}.output", ops.gelu(dense(f"{layer}.intermediate.dense", h)), h)
    return _squared_error(h, target)


def _squared_error(hidden: Any, target: Any) -> Any:
    return ((hidden - target) * (hidden - target)).mean()


def _pirkit() -> Call:
    import pirkit as pk

    feed = _feed()
    with pk.Program() as prog:
        weights = {name: prog.parameter(name, array) for name, array in _weights().items()}
        loss = _loss(pk, weights, *(prog.input(name, array.shape, array.dtype) for name, array in feed.items()))
        for weight, gradient in zip(weights.values(), pk.grad(loss, list(weights.values())), strict=True):
            prog.update(weight, weight - _LEARNING_RATE * gradient)
        prog.output("loss", loss)
    return pirkit_call(prog, feed)


def _torch(compiled: Callable[[Any], Any] = lambda function: function) -> Call:
    import torch

    model = torch_model().train()
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE, fused=True)

    @compiled
    def forward(ids: Any, mask: Any, types: Any, target: Any) -> Any:
        return _squared_error(model(ids, attention_mask=mask, token_type_ids=types).last_hidden_state, target)

    def step(*tensors: Any) -> list[Any]:
        optimizer.zero_grad()
        loss = forward(*tensors)
        loss.backward()
        optimizer.step()
        return [loss]

    return torch_call(step, list(_feed().values()), gradients=True)


def _jax() -> Call:
    import jax

    def step(weights: Any, key: Any, *arrays: Any) -> tuple[Any, Any, Any]:
        keys = iter(jax.random.split(key, 2 + 3 * LAYERS))
        ops = SimpleNamespace(
            dropout=lambda x, p: jax.numpy.where(jax.random.bernoulli(next(keys), p, x.shape), 0, x / (1 - p)),
            layer_norm=lambda x, shape, w, b, epsilon: jax.nn.standardize(x, epsilon=epsilon) * w + b,
            gelu=lambda x: jax.nn.gelu(x, approximate=False),
            softmax=jax.nn.softmax,
        )
        loss, gradients = jax.value_and_grad(lambda weights: _loss(ops, weights, *arrays))(weights)
        return loss, jax.tree.map(lambda w, g: w - _LEARNING_RATE * g, weights, gradients), next(keys)

    jitted, arrays = jax.jit(step, donate_argnums=0), list(_feed().values())
    state = [jax.device_put(_weights()), jax.random.key(0)]

    def call() -> list[np.ndarray]:
        loss, *state[:] = jax.block_until_ready(jitted(*state, *arrays))
        return [np.asarray(loss)]

    return call


CASES = [
    # What is compared is the loss after two updates, so it depends on the gradients. The masks differ by library.
    Case(
        f"MiniLM training step, {_BATCH}×{_LENGTH}",
        "Training",
        {"pirkit": _pirkit, "eager": _torch, "inductor": lambda: _torch(inductor), "jax": _jax},
        must_reach=1.3,
        fetch=_weights_file,
        tolerance=2e-2,
        flops=3 * flops(_BATCH, _LENGTH),
    )
]
