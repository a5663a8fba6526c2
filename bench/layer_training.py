"""Forward and backward passes of PyTorch modules through torch.compile. Every gradient is compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bench.harness.case import Call, Case
from bench.harness.libraries import inductor, normal, torch_call

Build = Callable[[Any], Any]
"""Makes a module from `torch.nn`. Activations are smooth: at a kink, a rounding error would switch a gradient."""


def _dense(nn: Any) -> Any:
    sizes = [(64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)]
    return nn.Sequential(*(each for a, b, stride in sizes for each in (nn.Conv2d(a, b, 3, stride, 1), nn.SiLU())))


def _depthwise(nn: Any) -> Any:
    def inverted_residual(inputs: int, outputs: int, stride: int) -> list[Any]:
        wide = 6 * inputs
        spatial = nn.Conv2d(wide, wide, 3, stride, 1, groups=wide)
        return [nn.Conv2d(inputs, wide, 1), nn.SiLU(), spatial, nn.SiLU(), nn.Conv2d(wide, outputs, 1)]

    return nn.Sequential(*inverted_residual(24, 32, 2), *inverted_residual(32, 32, 1))


def _transposed(nn: Any) -> Any:
    sizes = [(256, 128), (128, 64), (64, 32)]
    return nn.Sequential(*(each for a, b in sizes for each in (nn.ConvTranspose2d(a, b, 4, 2, 1), nn.SiLU())))


def _causal_attention(nn: Any) -> Any:
    class Attention(nn.Module):
        def forward(self, q: Any, k: Any, v: Any) -> Any:
            return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Attention()


def _step(build: Build, shapes: Sequence[Sequence[int]], library: str) -> Call:
    import torch

    torch.manual_seed(0)
    module = forward = build(torch.nn)
    if library == "inductor":
        forward = inductor(module)
    elif library == "pirkit":
        torch.compiler.reset()
        forward = torch.compile(module, backend="pirkit", dynamic=False)
    arrays = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    cotangent = torch.from_numpy(normal(module(*map(torch.from_numpy, arrays)).shape, len(shapes)))

    def step(*inputs: Any) -> list[Any]:
        y = forward(*(each.requires_grad_() for each in inputs))
        return [y, *torch.autograd.grad(y, [*inputs, *module.parameters()], cotangent)]

    return torch_call(step, arrays, gradients=True)


def _case(name: str, build: Build, *shapes: Sequence[int]) -> Case:
    libraries = ("pirkit", "eager", "inductor")
    setups = {library: lambda library=library: _step(build, shapes, library) for library in libraries}
    return Case(f"{name}, {'×'.join(map(str, shapes[0]))}", "Layers in training", setups, must_reach=1.0)


CASES = [
    _case("4 dense convs", _dense, (8, 64, 56, 56)),
    _case("2 depthwise blocks", _depthwise, (8, 24, 56, 56)),
    _case("3 transposed convs", _transposed, (8, 256, 8, 8)),
    _case("causal attention", _causal_attention, *[(1, 8, 2048, 64)] * 3),
]
