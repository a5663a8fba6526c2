"""distilgpt2: a whole prompt, and one token after it with a key-value cache."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.libraries import CACHE, normal
from bench.models.inference import Forward, Inference, export
from tests import pretrained

_LAYERS, _WIDTH, _HEADS, _VOCABULARY = 6, 768, 12, 50257
_PROMPT = 128
_WEIGHTS = _LAYERS * 12 * _WIDTH**2 + _WIDTH * _VOCABULARY
_CACHES = [f"{kind}{layer}" for layer in range(_LAYERS) for kind in ("keys", "values")]


def _model() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def _prompt_feed() -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(_VOCABULARY, size=(1, _PROMPT))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _prompt_forward() -> Forward:
    model = _model()
    return lambda ids, mask: [model(ids, attention_mask=mask, use_cache=False).logits]


def _step_feed() -> dict[str, np.ndarray]:
    caches = {name: normal([1, _HEADS, _PROMPT, _WIDTH // _HEADS], seed) for seed, name in enumerate(_CACHES)}
    return {"token": np.array([[464]]), "position": np.array([[_PROMPT]]), **caches}


def _step_forward(model: Any) -> Forward:
    """The next token's logits, then the longer caches. They are plain tensors, so that the step can be exported."""
    import torch

    def step(token: Any, position: Any, *caches: Any) -> list[Any]:
        h = model.transformer.wte(token) + model.transformer.wpe(position)
        longer = []
        for block, keys, values in zip(model.transformer.h, caches[::2], caches[1::2], strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(h)).reshape(1, 3 * _HEADS, 1, -1).split(_HEADS, 1)
            longer += [torch.cat([keys, k], 2), torch.cat([values, v], 2)]
            mixed = torch.nn.functional.scaled_dot_product_attention(q, *longer[-2:])
            h = h + block.attn.c_proj(mixed.reshape(1, 1, _WIDTH))
            h = h + block.mlp(block.ln_2(h))
        return [model.lm_head(model.transformer.ln_f(h)), *longer]

    return step


def _step_file() -> Path:
    path = CACHE / "distilgpt2-step.onnx"
    if not path.exists():
        model = _model()
        export(_step_forward(model), model, _step_feed(), path, dynamic_axes={name: {2: "past"} for name in _CACHES})
    return path


CASES = [
    Inference(pretrained.distilgpt2, _prompt_forward, _prompt_feed).case(
        f"distilgpt2, a prompt of {_PROMPT}", 1.0, flops=2 * _PROMPT * (_WEIGHTS + _LAYERS * _PROMPT * _WIDTH)
    ),
    Inference(_step_file, lambda: _step_forward(_model()), _step_feed).case(
        f"distilgpt2, one token after {_PROMPT}", 1.0, bytes_moved=4 * (_WEIGHTS + 2 * len(_CACHES) * _PROMPT * _WIDTH)
    ),
]
