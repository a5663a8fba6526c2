"""distilgpt2: a whole prompt, and one token after it with a key-value cache."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.case import Call
from bench.harness.libraries import torch_call
from bench.models.decoding import LIBRARIES, Decoding, Feed
from bench.models.inference import Forward, Inference
from tests import pretrained

_LAYERS, _WIDTH, _VOCABULARY = 6, 768, 50257
_PROMPT = 128
_WEIGHTS = _LAYERS * 12 * _WIDTH**2 + _WIDTH * _VOCABULARY


def _model() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def _prompt_feed() -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(_VOCABULARY, size=(1, _PROMPT))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _prompt_forward() -> Forward:
    model = _model()
    return lambda ids, mask: [model(ids, attention_mask=mask, use_cache=False).logits]


def _eager_step(path: Path, feed: Feed) -> Call:
    """transformers' own model, with the cache as it makes it."""
    import transformers

    model = _model()

    def step(ids: Any, positions: Any, mask: Any, *past: Any) -> list[Any]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = model(ids, cache, position_ids=positions, attention_mask=mask).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    return torch_call(step, feed.values())


CASES = [
    Inference(pretrained.distilgpt2, _prompt_forward, _prompt_feed).case(
        f"distilgpt2, a prompt of {_PROMPT}", 1.0, flops=2 * _PROMPT * (_WEIGHTS + _LAYERS * _PROMPT * _WIDTH)
    ),
    Decoding(pretrained.distilgpt2_with_cache, pretrained.cache_feed, LIBRARIES | {"eager": _eager_step}).case(
        "distilgpt2", "Models", _PROMPT, 1.0, bytes_moved=4 * (_WEIGHTS + 4 * _LAYERS * _PROMPT * _WIDTH)
    ),
]
