"""ResNet-50 and MobileNetV2 on one 224×224 image."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from bench.harness.libraries import CACHE
from bench.models.inference import Forward, Inference, export
from tests import pretrained

_image = functools.partial(pretrained.image_feed, 1, 224)
_MOBILENET = CACHE / "mobilenet-v2"


def _forward(source: str | Path) -> Forward:
    """Channels last is the layout in which PyTorch's convolutions are fastest."""
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(source).to(memory_format=torch.channels_last)
    return lambda image: [model(image.contiguous(memory_format=torch.channels_last)).logits]


def _seeded_mobilenet() -> Any:
    """Random weights take the same time, once batch_norm's statistics keep the activations clear of subnormals."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval()


def _mobilenet_file() -> Path:
    path = _MOBILENET / "model.onnx"
    if not path.exists():
        model = _seeded_mobilenet()
        model.save_pretrained(_MOBILENET)
        export(lambda image: [model(image).logits], model, _image(), path)
    return path


CASES = [
    Inference(pretrained.resnet50, lambda: _forward("microsoft/resnet-50"), _image).case(
        "ResNet-50, batch 1", 1.0, flops=8_180_000_000
    ),
    Inference(_mobilenet_file, lambda: _forward(_MOBILENET), _image).case(
        "MobileNetV2 (random weights), batch 1", 1.0, flops=600_000_000
    ),
]
