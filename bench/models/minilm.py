"""all-MiniLM-L6-v2, a six-layer BERT encoder."""

from __future__ import annotations

import functools
from typing import Any

from bench.models.inference import LIBRARIES, Forward, Inference
from tests import pretrained

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, WIDTH, HEADS = 6, 384, 12


def flops(batch: int, length: int) -> int:
    """Of the matrix products: four projections, a feed-forward four times as wide, and attention's two."""
    return 2 * LAYERS * batch * length * (12 * WIDTH**2 + 2 * length * WIDTH)


def torch_model() -> Any:
    import transformers

    return transformers.AutoModel.from_pretrained(REPOSITORY, add_pooling_layer=False)


def _torch_forward() -> Forward:
    model = torch_model()
    return lambda ids, mask, types: [model(ids, attention_mask=mask, token_type_ids=types).last_hidden_state]


def at_size(batch: int, length: int) -> Inference:
    return Inference(pretrained.minilm, _torch_forward, functools.partial(pretrained.token_feed, batch, length))


CASES = [
    at_size(batch, length).case(
        f"MiniLM, {batch}×{length}",
        1.05,
        (*LIBRARIES, "autotuned"),
        flops=flops(batch, length),
        bytes_moved=4 * LAYERS * 12 * WIDTH**2,
    )
    for batch, length in ((1, 16), (1, 128), (8, 128))
]
