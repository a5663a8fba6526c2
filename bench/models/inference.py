"""A model's forward pass in every library."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import inductor, jax_call, onnxruntime_call, openvino_call, pirkit_call, torch_call
from pirkit.formats.atomic import replacing
from tests.pretrained import OPSET

LIBRARIES = ("pirkit", "onnxruntime", "openvino", "eager", "inductor", "jax")

Forward = Callable[..., Sequence[Any]]
"""From PyTorch tensors, in the feed's order, to PyTorch tensors."""


@dataclass(frozen=True)
class Inference:
    onnx_file: Callable[[], Path]
    torch_forward: Callable[[], Forward]
    feed: Callable[[], Mapping[str, np.ndarray]]

    def pirkit(self) -> Call:
        import pirkit as pk

        return pirkit_call(pk.load(self.onnx_file()), self.feed())

    def onnxruntime(self) -> Call:
        return onnxruntime_call(self.onnx_file(), self.feed())

    def openvino(self) -> Call:
        return openvino_call(self.onnx_file(), self.feed())

    def eager(self) -> Call:
        return torch_call(self.torch_forward(), list(self.feed().values()))

    def inductor(self) -> Call:
        # Freezing lets Inductor fold and pack the weights, as onnxruntime and pirkit do.
        return torch_call(inductor(self.torch_forward(), freezing=True), list(self.feed().values()))

    def autotuned(self) -> Call:
        """Inductor's max-autotune, which on a CPU tries its own templates for products by frozen weights."""
        return torch_call(inductor(self.torch_forward(), freezing=True, max_autotune=True), list(self.feed().values()))

    def jax(self) -> Call:
        from bench.models.onnx_in_jax import as_jax_function

        function, weights = as_jax_function(self.onnx_file())
        return jax_call(function, [self.feed()], weights)

    def case(self, name: str, must_reach: float, libraries: Sequence[str] = LIBRARIES, **details: Any) -> Case:
        setups = {library: getattr(self, library) for library in libraries}
        return Case(name, "Models", setups, must_reach, fetch=self.onnx_file, **details)


def export(forward: Forward, model: Any, feed: Mapping[str, np.ndarray], path: Path, **options: Any) -> None:
    """Write `forward`, which uses the weights of `model`, as ONNX."""
    import torch

    module = torch.nn.Module()
    module.model, module.forward = model, forward
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(
            module.eval(), example, str(draft), input_names=list(feed), opset_version=OPSET, dynamo=False, **options
        )
