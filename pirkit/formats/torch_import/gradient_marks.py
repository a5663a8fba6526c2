"""Ops of ours that say, inside a PyTorch graph, that a gradient is not that of the forward computation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pir import Block, Tensor, dtypes, scope
from pir.ops import with_shape
from pirkit import ops as pk


def define_mark(name: str, schema: str, example: Callable[..., Any]) -> Any:
    """An op that is only ever traced."""
    torch.library.define(f"pirkit::{name}", schema)
    torch.library.register_fake(f"pirkit::{name}", example)
    return getattr(torch.ops.pirkit, name).default


STRAIGHT_THROUGH = define_mark("straight_through", "(Tensor y, Tensor x) -> Tensor", lambda y, x: torch.empty_like(y))
"""The elements of y, whose gradient goes to x."""
UNKNOWN_GRADIENT = define_mark("unknown_gradient", "(Tensor y, Tensor[] inputs, str reason) -> ()", lambda *_: None)
"""All that reads y, before the mark or after it, has a gradient for y and the inputs that pirkit cannot know."""
torch.fx.node.has_side_effect(UNKNOWN_GRADIENT)

Backward = Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor | None]]
"""From cotangents, outputs and inputs to a gradient for each input."""


def with_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], backward: Backward, **marks: str) -> Any:
    """`outputs`, whose gradient reaches `inputs` by way of `backward` alone."""
    count = len(outputs)
    block = Block([x.type for x in (*outputs, *outputs, *inputs)])
    handles = [Tensor(argument) for argument in block.arguments]
    with scope.entered(scope.Scope(block, frozenset({block}), location=scope.current_location())):
        gradients = backward(handles[:count], handles[count : 2 * count], handles[2 * count :])
        block.results = [_as_gradient_of(x, gradient).value for x, gradient in zip(inputs, gradients, strict=True)]
    op = scope.append_primitive("custom_vjp", [x.value for x in (*outputs, *inputs)], marks, [block])
    return [Tensor(result) for result in op.results]


def _as_gradient_of(x: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return pk.zeros(x.shape, x.dtype)
    return with_shape(pk.cast(gradient, x.dtype), x.shape, "a gradient")


def without_gradient(y: Tensor, inputs: Sequence[Tensor], reason: str) -> Tensor:
    """`y`, through which `pk.grad` refuses to go."""
    if y.dtype not in dtypes.FLOATS:
        return y
    sources = [x for x in (y, *inputs) if x.dtype in dtypes.FLOATS]
    marked: Tensor = with_gradient([y], sources, lambda cotangents, outputs, given: given, refusal=reason)[0]
    return marked
