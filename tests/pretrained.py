"""Real models as ONNX files, for the tests marked `models` and for bench/. Each is fetched or exported once."""

import functools
import warnings
from pathlib import Path

import numpy as np
import platformdirs

from pirkit.formats.atomic import replacing

OPSET = 17


@functools.cache
def minilm():
    """input_ids, attention_mask, token_type_ids [batch_size, sequence_length] -> last_hidden_state."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def distilgpt2():
    """input_ids, attention_mask [batch, sequence] -> logits."""
    axes = {0: "batch", 1: "sequence"}
    example = token_feed(2, 5, ("input_ids", "attention_mask"))
    return _exported("distilbert/distilgpt2", "AutoModelForCausalLM", example, axes, axes, use_cache=False)


def resnet50():
    """pixel_values [batch, 3, height, width] -> logits."""
    axes = {0: "batch", 2: "height", 3: "width"}
    return _exported("microsoft/resnet-50", "AutoModelForImageClassification", image_feed(2, 64), axes, {0: "batch"})


def token_feed(batch, length, names=("input_ids", "attention_mask", "token_type_ids"), seed=0):
    """Random tokens. Every row but the first is padded at its end; a single row is too."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, max(length, 2), batch)
    lengths[: int(batch > 1)] = length
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    arrays = {
        "input_ids": rng.integers(1000, 20000, (batch, length)) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    return {name: arrays[name] for name in names}


def image_feed(batch, size, seed=0):
    return {"pixel_values": np.random.default_rng(seed).standard_normal((batch, 3, size, size), np.float32)}


def _exported(repository, loader, example, input_axes, output_axes, **options):
    path = platformdirs.user_cache_path("pirkit-tests") / f"{repository.replace('/', '--')}-opset{OPSET}.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, loader).from_pretrained(repository, attn_implementation="eager")

        def forward(self, *inputs):
            return self.model(**dict(zip(example, inputs, strict=True)), **options).logits

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Logits().eval(),
            tuple(map(torch.from_numpy, example.values())),
            str(temporary),
            input_names=list(example),
            output_names=["logits"],
            dynamic_axes={**dict.fromkeys(example, input_axes), "logits": output_axes},
            opset_version=OPSET,
            dynamo=False,
        )
    return path
