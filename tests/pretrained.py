"""Real models as ONNX files, for the tests marked `models` and for bench/. Each is fetched or exported once."""

import functools
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import platformdirs

from pirkit.formats.atomic import replacing

OPSET = 17
GPT_INPUTS = ("input_ids", "attention_mask")


@functools.cache
def _published(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def minilm():
    """input_ids, attention_mask, token_type_ids [batch_size, sequence_length] -> last_hidden_state."""
    return _published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def int8_minilm():
    return _published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def piper():
    """input [batch_size, phonemes], input_lengths, scales -> output."""
    return _published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def kokoro():
    """input_ids [1, sequence_length], style, speed -> waveform."""
    return _published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def distilgpt2():
    """input_ids, attention_mask [batch, sequence] -> logits."""
    axes = {0: "batch", 1: "sequence"}
    example = token_feed(2, 5, GPT_INPUTS)
    return _transformer(
        "distilbert/distilgpt2", "AutoModelForCausalLM", example, dict.fromkeys(example, axes), axes, use_cache=False
    )


def distilgpt2_with_cache():
    """input_ids, position_ids [batch, new], attention_mask [batch, total], past0 to 11 -> logits, present0 to 11."""

    def build():
        import torch
        import transformers

        class Step(torch.nn.Module):
            def __init__(self):
                super().__init__()
                loader = transformers.AutoModelForCausalLM
                self.model = loader.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

            def forward(self, ids, positions, mask, *past):
                cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
                logits = self.model(ids, cache, position_ids=positions, attention_mask=mask).logits
                return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

        return Step()

    tokens = {0: "batch", 1: "new"}
    axes = {"input_ids": tokens, "position_ids": tokens, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {f"past{i}": {0: "batch", 2: "past"} for i in range(12)}
    present = {f"present{i}": {0: "batch", 2: "total"} for i in range(12)}
    return _exported("distilgpt2-with-cache", build, cache_feed(3, 2, batch=2), axes, tokens, present)


def cache_feed(past, new, batch=1):
    rng = np.random.default_rng(past)
    return {
        "input_ids": rng.integers(1000, 20000, (batch, new)),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        **{f"past{i}": rng.standard_normal((batch, 12, past, 64), np.float32) for i in range(12)},
    }


def resnet50():
    """pixel_values [batch, 3, height, width] -> logits."""
    axes = {0: "batch", 2: "height", 3: "width"}
    return _transformer(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        image_feed(2, 64),
        {"pixel_values": axes},
        {0: "batch"},
    )


def whisper():
    """input_features [batch, 80, 3000], decoder_input_ids, decoder_attention_mask [batch, sequence] -> logits."""
    tokens = {0: "batch", 1: "sequence"}
    axes = {"input_features": {0: "batch"}, "decoder_input_ids": tokens, "decoder_attention_mask": tokens}
    return _transformer(
        "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", speech_feed(2, 5), axes, tokens, use_cache=False
    )


def t5():
    """input_ids, attention_mask [batch, sequence], decoder_input_ids [batch, decoded] -> logits."""
    example = token_feed(2, 5, GPT_INPUTS) | {"decoder_input_ids": token_feed(2, 3)["input_ids"]}
    decoded = {0: "batch", 1: "decoded"}
    axes = {name: {0: "batch", 1: "sequence"} for name in GPT_INPUTS} | {"decoder_input_ids": decoded}
    return _transformer("google-t5/t5-small", "AutoModelForSeq2SeqLM", example, axes, decoded, use_cache=False)


def vit():
    """pixel_values [batch, 3, 224, 224] -> logits."""
    axes = {0: "batch"}
    loader = "AutoModelForImageClassification"
    return _transformer("google/vit-base-patch16-224", loader, image_feed(2, 224), {"pixel_values": axes}, axes)


def smollm():
    """input_ids, attention_mask [batch, sequence] -> logits."""
    axes, example = {0: "batch", 1: "sequence"}, token_feed(2, 5, GPT_INPUTS)
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return _transformer(
        repository, "AutoModelForCausalLM", example, dict.fromkeys(example, axes), axes, use_cache=False
    )


def unet():
    """pixel_values [batch, 3, height, width] -> logits, with seeded random weights."""

    def build():
        import torch

        from tests.unet import UNet

        torch.manual_seed(0)
        return UNet()

    axes = {0: "batch", 2: "height", 3: "width"}
    return _exported("unet", build, image_feed(2, 32), {"pixel_values": axes}, axes)


def detr():
    """pixel_values [batch, 3, 224, 224] -> logits. Its backbone has random weights, as the real one needs timm."""

    def build():
        import torch
        import transformers

        class Logits(transformers.DetrForObjectDetection):
            def forward(self, pixel_values):
                return super().forward(pixel_values).logits

        torch.manual_seed(0)
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
        return Logits.from_pretrained("facebook/detr-resnet-50", config=config, attn_implementation="eager")

    axes = {0: "batch"}
    return _exported("facebook--detr-resnet-50", build, image_feed(2, 224), {"pixel_values": axes}, axes)


def mobilenet_v2():
    """pixel_values [batch, 3, height, width] -> logits, with seeded random weights and TensorFlow's padding."""

    def build():
        import torch
        import transformers

        class Logits(transformers.MobileNetV2ForImageClassification):
            def forward(self, pixel_values):
                return super().forward(pixel_values).logits

        torch.manual_seed(0)
        model = Logits(transformers.MobileNetV2Config(num_labels=1000)).train()
        for module in model.modules():  # so that each layer's results have a usual size
            module.momentum = 1.0
        with torch.no_grad():
            model(torch.randn(4, 3, 96, 96))
        return model

    axes = {0: "batch", 2: "height", 3: "width"}
    return _exported("mobilenet-v2", build, image_feed(2, 64), {"pixel_values": axes}, {0: "batch"})


def int8_resnet50():
    """ResNet-50 in QDQ form, with a scale for each filter."""
    return _in_qdq_form(resnet50(), "int8-resnet-50.onnx")


def int8_mobilenet_v2():
    return _in_qdq_form(mobilenet_v2(), "int8-mobilenet-v2.onnx")


def _in_qdq_form(source, name):
    path = source.with_name(name)
    if not path.exists():
        with replacing(path) as temporary:
            quantize_statically(source, temporary, [image_feed(2, 64, seed) for seed in range(4)], per_channel=True)
    return path


def smollm2(precision):
    """By onnxruntime-genai's builder, in "int4" or "fp32".

    input_ids, attention_mask, past_key_values.N.key and .value -> logits, present.N.key and .value.
    """
    folder = platformdirs.user_cache_path("pirkit-tests") / f"smollm2-135m-{precision}"
    if not (folder / "genai_config.json").exists():  # it is written after the model
        from huggingface_hub.constants import HF_HUB_CACHE

        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision, "-e", "cpu"]
        places = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", folder, "-c", HF_HUB_CACHE]
        subprocess.run([*command, *places, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    return folder / "model.onnx"


def smollm2_feed(past, new):
    """The tokens go round a sentence, so that the model is as sure of them as it is of a text."""
    sentence = np.array([504, 3575, 282, 4649, 314, 7042, 28, 284, 357, 314, 253, 1507, 2240, 30])
    cache = np.zeros((1, 3, past, 64), np.float32)
    return {
        "input_ids": sentence[np.arange(past, past + new)[None] % len(sentence)],
        "attention_mask": np.ones((1, past + new), np.int64),
        **{f"past_key_values.{layer}.{kind}": cache for kind in ("key", "value") for layer in range(30)},
    }


def quantize_statically(source, path, feeds, form="QDQ", **options):
    """By onnxruntime's quantiser."""
    from onnxruntime import quantization

    class Feeds(quantization.CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    quantization.quantize_static(source, path, Feeds(), quantization.QuantFormat[form], **options)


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


def speech_feed(batch, length, seed=0):
    features = np.random.default_rng(seed).uniform(-1, 1, (batch, 80, 3000)).astype(np.float32)
    ids, mask = token_feed(batch, length, GPT_INPUTS).values()
    return {"input_features": features, "decoder_input_ids": ids, "decoder_attention_mask": mask}


FEEDS = {
    "minilm": lambda: token_feed(2, 16),
    "int8_minilm": lambda: token_feed(2, 16),
    "distilgpt2": lambda: token_feed(2, 16, GPT_INPUTS),
    "t5": lambda: token_feed(2, 16, GPT_INPUTS) | {"decoder_input_ids": token_feed(2, 7)["input_ids"]},
    "vit": lambda: image_feed(1, 224),
    "smollm": lambda: token_feed(2, 16, GPT_INPUTS),
    "resnet50": lambda: image_feed(1, 224),
    "whisper": lambda: speech_feed(1, 8),
    "unet": lambda: image_feed(1, 64),
}


def _transformer(repository, loader, example, input_axes, output_axes, **options):
    def build():
        import torch
        import transformers

        class Logits(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = getattr(transformers, loader).from_pretrained(
                    repository, attn_implementation="eager", dtype=torch.float32
                )

            def forward(self, *inputs):
                return self.model(**dict(zip(example, inputs, strict=True)), **options).logits

        return Logits()

    return _exported(repository.replace("/", "--"), build, example, input_axes, output_axes)


def _exported(name, build, example, input_axes, output_axes, other_outputs=None):
    path = platformdirs.user_cache_path("pirkit-tests") / f"{name}-opset{OPSET}.onnx"
    if path.exists():
        return path
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            build().eval(),
            tuple(map(torch.from_numpy, example.values())),
            str(temporary),
            input_names=list(example),
            output_names=["logits", *(other_outputs or ())],
            dynamic_axes={**input_axes, "logits": output_axes, **(other_outputs or {})},
            opset_version=OPSET,
            dynamo=False,
        )
    return path
