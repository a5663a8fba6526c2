"""A training step of MiniLM: forward, backward and a plain gradient-descent update of every weight.

The ONNX file has no dropout, so the encoder is written out here for pirkit and JAX.
"""

from __future__ import annotations

import functools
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
_EPSILON, _LEARNING_RATE = 1e-12, 0.05
_COMPARED = (
    "embeddings.position_embeddings.weight",
    "encoder.layer.0.attention.self.query.weight",
    "encoder.layer.2.output.LayerNorm.weight",
    "encoder.layer.5.intermediate.dense.bias",
)
"""The weights whose gradients a step gives after its loss."""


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
        return normalised(name, ops.dropout(dense(f"{name}.dense", x)) + residual)

    def by_head(x: Any) -> Any:
        return x.reshape((_BATCH, _LENGTH, HEADS, -1)).transpose((0, 2, 1, 3))

    words, kinds, places = (weights[f"embeddings.{of}_embeddings.weight"] for of in ("word", "token_type", "position"))
    h = ops.dropout(normalised("embeddings", words[ids] + kinds[types] + places[:_LENGTH]))
    padding = (1 - mask[:, None, None, :].astype("float32")) * -1e30
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (by_head(dense(f"{layer}.attention.self.{part}", h)) for part in ("query", "key", "value"))
        shares = ops.softmax(q @ k.transpose((0, 1, 3, 2)) / math.sqrt(WIDTH // HEADS) + padding)
        mixed = (ops.dropout(shares) @ v).transpose((0, 2, 1, 3)).reshape(h.shape)
        h = added(f"{layer}.attention.output", mixed, h)
        h = added(f"{layer}.output", ops.gelu(dense(f"{layer}.intermediate.dense", h)), h)
    return _squared_error(h, target)


def _squared_error(hidden: Any, target: Any) -> Any:
    return ((hidden - target) * (hidden - target)).mean()


def _pirkit(drop: float) -> Call:
    import pirkit as pk

    feed = _feed()
    with pk.Program() as prog:
        weights = {name: prog.parameter(name, array) for name, array in _weights().items()}
        ops = SimpleNamespace(
            dropout=lambda x: pk.dropout(x, drop), layer_norm=pk.layer_norm, gelu=pk.gelu, softmax=pk.softmax
        )
        loss = _loss(ops, weights, *(prog.input(name, array.shape, array.dtype) for name, array in feed.items()))
        gradients = dict(zip(weights, pk.grad(loss, list(weights.values())), strict=True))
        for name, weight in weights.items():
            prog.update(weight, weight - _LEARNING_RATE * gradients[name])
        prog.output("loss", loss)
        for name in _COMPARED:
            prog.output(f"gradient of {name}", gradients[name])
    return pirkit_call(prog, feed)


def _torch(drop: float, compiled: Callable[[Any], Any] = lambda function: function) -> Call:
    import torch

    model = torch_model().train()
    model.embeddings.word_embeddings.padding_idx = None  # the others train that row too
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = drop
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE, fused=True)

    @compiled
    def forward(ids: Any, mask: Any, types: Any, target: Any) -> Any:
        return _squared_error(model(ids, attention_mask=mask, token_type_ids=types).last_hidden_state, target)

    def step(*tensors: Any) -> list[Any]:
        optimizer.zero_grad()
        loss = forward(*tensors)
        loss.backward()
        optimizer.step()
        return [loss, *(model.get_parameter(name).grad for name in _COMPARED)]

    return torch_call(step, list(_feed().values()), gradients=True)


def _jax(drop: float) -> Call:
    import jax

    def dropped(x: Any, key: Any) -> Any:
        return jax.numpy.where(jax.random.bernoulli(key, drop, x.shape), 0, x / (1 - drop))

    def step(weights: Any, key: Any, *arrays: Any) -> tuple[Any, Any, Any]:
        keys = iter(jax.random.split(key, 2 + 3 * LAYERS))
        ops = SimpleNamespace(
            dropout=lambda x: dropped(x, next(keys)) if drop else x,
            layer_norm=lambda x, shape, w, b, epsilon: jax.nn.standardize(x, epsilon=epsilon) * w + b,
            gelu=lambda x: jax.nn.gelu(x, approximate=False),
            softmax=jax.nn.softmax,
        )
        loss, gradients = jax.value_and_grad(lambda weights: _loss(ops, weights, *arrays))(weights)
        results = [loss, *(gradients[name] for name in _COMPARED)]
        return results, jax.tree.map(lambda w, g: w - _LEARNING_RATE * g, weights, gradients), next(keys)

    jitted, arrays = jax.jit(step, donate_argnums=0), list(_feed().values())
    state = [jax.device_put(_weights()), jax.random.key(0)]

    def call() -> list[np.ndarray]:
        results, *state[:] = jax.block_until_ready(jitted(*state, *arrays))
        return list(map(np.asarray, results))

    return call


def _case(name: str, drop: float, must_reach: float, **details: Any) -> Case:
    steps = {"pirkit": _pirkit, "eager": _torch, "inductor": lambda drop: _torch(drop, inductor), "jax": _jax}
    setups = {library: functools.partial(step, drop) for library, step in steps.items()}
    name, work = f"MiniLM training step, {_BATCH}×{_LENGTH}, {name}", 3 * flops(_BATCH, _LENGTH)
    return Case(name, "Training", setups, must_reach, fetch=_weights_file, flops=work, **details)


CASES = [
    # The masks differ by library, so only the loss is compared. After two updates it depends on the gradients.
    _case("with dropout", 0.1, 1.3, digest=lambda results: list(results)[:1], tolerance=2e-2),
    _case("without dropout", 0.0, 1.0, tolerance=1e-3),
]
