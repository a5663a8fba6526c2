"""Conv nets, speech, a detector, a recurrent tagger, vision transformers and an encoder-decoder."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.case import Case
from bench.harness.libraries import CACHE
from bench.models.inference import Forward, Inference, export
from tests import pretrained

_LIBRARIES = ("pirkit", "onnxruntime", "openvino", "eager", "inductor")
_DETECTIONS, _CLASSES = 100, 20


def _transformer(loader: str, repository: str, feed: dict[str, Any], **options: Any) -> Forward:
    import transformers

    model = getattr(transformers, loader).from_pretrained(repository)
    return lambda *inputs: [model(**dict(zip(feed, inputs, strict=True)), **options).logits]


def _published(name: str, file: Callable[[], Path], feed: Callable[[], Any], *source: str, **options: Any) -> Case:
    return Inference(file, lambda: _transformer(*source, feed(), **options), feed).case(name, 1.0, _LIBRARIES)


def _seeded(name: str, build: Callable[[], Any], feed: Callable[[], Any], libraries: Any = _LIBRARIES) -> Case:
    """Random weights take the same time as trained ones."""

    def model() -> Any:
        import torch

        torch.manual_seed(0)
        return build().eval()

    def forward() -> Forward:
        import torch

        module = model().to(memory_format=torch.channels_last)
        return lambda x: [module(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x)]

    def file() -> Path:
        if not (path := CACHE / f"{build.__name__.strip('_')}.onnx").exists():
            module = model()
            export(lambda x: [module(x)], module, feed(), path)
        return path

    return Inference(file, forward, feed).case(name, 1.0, libraries)


def _unet() -> Any:
    from tests.unet import UNet

    return UNet()


def _logits_of(architecture: str, task: str, **settings: Any) -> Any:
    import transformers

    model = getattr(transformers, architecture + task)(getattr(transformers, architecture + "Config")(**settings))
    model.register_forward_hook(lambda module, inputs, outputs: outputs.logits)
    return model


def _resnet18() -> Any:
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return _logits_of("ResNet", "ForImageClassification", layer_type="basic", num_labels=1000, **sizes)


def _convnext() -> Any:
    return _logits_of("ConvNext", "ForImageClassification", num_labels=1000, layer_scale_init_value=1.0)


def _segformer() -> Any:
    return _logits_of("Segformer", "ForSemanticSegmentation", num_labels=150)


def _tagger() -> Any:
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.tags = nn.Embedding(20000, 128), nn.Linear(512, 17)
            self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

        def forward(self, tokens: Any) -> Any:
            return self.tags(self.lstm(self.words(tokens))[0]).log_softmax(-1)

    return Tagger()


def _detector() -> Any:
    """One stage without anchors, on three scales. It gives the scores that survive non-maximum suppression."""
    import torch
    from torch import nn

    class Suppress(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, boxes: Any, scores: Any) -> Any:
            return torch.zeros((_DETECTIONS, 3), dtype=torch.int64)  # only the export needs it

        @staticmethod
        def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
            limits = (graph.op("Constant", value_t=torch.tensor([each])) for each in (_DETECTIONS, 0.45))
            return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)

    def layer(inputs: int, outputs: int, window: int, stride: int = 1) -> Any:
        conv = nn.Conv2d(inputs, outputs, window, stride, window // 2)
        nn.init.kaiming_normal_(conv.weight)
        return nn.Sequential(conv, nn.SiLU())

    class Detector(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(layer(3, 16, 3, 2), layer(16, 32, 3, 2), layer(32, 32, 3))
            self.stages = nn.ModuleList(
                nn.Sequential(layer(n // 2, n, 3, 2), layer(n, n // 2, 1), layer(n // 2, n, 3)) for n in (64, 128, 256)
            )
            self.pool, self.top = nn.MaxPool2d(5, 1, 2), layer(512, 64, 1)
            self.necks = nn.ModuleList(layer(64 + n, 64, 1) for n in (128, 64))
            self.head = nn.Sequential(layer(64, 64, 3), nn.Conv2d(64, 4 + _CLASSES, 1))

        def forward(self, image: Any) -> Any:
            features = [self.stem(image)]
            for stage in self.stages:
                features.append(stage(features[-1]))
            levels = [self.top(torch.cat([features[-1], self.pool(features[-1])], 1))]
            for neck, feature in zip(self.necks, features[-2:0:-1], strict=True):
                levels.append(neck(torch.cat([nn.functional.interpolate(levels[-1], scale_factor=2), feature], 1)))
            boxes, scores = map(functools.partial(torch.cat, dim=1), zip(*map(self._decoded, levels), strict=True))
            return scores[0, Suppress.apply(boxes, scores[:, None])[:, 2]]

        def _decoded(self, level: Any) -> Any:
            side = level.shape[-1]
            cells = torch.stack(torch.meshgrid(*[torch.arange(side).float()] * 2, indexing="xy"), -1).reshape(1, -1, 2)
            centre, size, classes = self.head(level).flatten(2).transpose(1, 2).split([2, 2, _CLASSES], -1)
            return torch.cat([centre.sigmoid() + cells, 4 * size.exp()], -1) / side, classes.amax(-1).sigmoid()

    return Detector()


def _image(size: int) -> Callable[[], Any]:
    return functools.partial(pretrained.image_feed, 1, size)


def _texts() -> dict[str, np.ndarray]:
    decoded = pretrained.token_feed(1, 32)["input_ids"]
    return pretrained.token_feed(1, 128, pretrained.GPT_INPUTS) | {"decoder_input_ids": decoded}


_VIT = "AutoModelForImageClassification", "google/vit-base-patch16-224"
_WHISPER = "AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"
_T5 = "AutoModelForSeq2SeqLM", "google-t5/t5-small"
_WITHOUT_NMS = _LIBRARIES[:3]  # PyTorch has none of its own

CASES = [
    _seeded("ResNet-18 (random weights), batch 1", _resnet18, _image(224)),
    _seeded("ConvNeXt-tiny (random weights), batch 1", _convnext, _image(224)),
    _seeded("SegFormer-B0 (random weights), 256×256", _segformer, _image(256)),
    _seeded("a U-Net (random weights), 128×128", _unet, _image(128)),
    _seeded("a detector with its suppression (random weights), 640×640", _detector, _image(640), _WITHOUT_NMS),
    _seeded(
        "a two-layer BiLSTM tagger (random weights), 1×100",
        _tagger,
        lambda: pretrained.token_feed(1, 100, ["input_ids"]),
        _LIBRARIES[:4],
    ),
    _published("ViT-base, batch 1", pretrained.vit, _image(224), *_VIT),
    _published(
        "Whisper-tiny, 30 s and 32 tokens",
        pretrained.whisper,
        lambda: pretrained.speech_feed(1, 32),
        *_WHISPER,
        use_cache=False,
    ),
    _published("T5-small, 128 and 32 tokens", pretrained.t5, _texts, *_T5, use_cache=False),
]
