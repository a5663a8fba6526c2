"""Keeping ops whole that PyTorch would take apart before its autograd sees them.

While a graph is traced, each is replaced by an op of ours whose backward op is the gradient of the rule. That saves
only the operands, so attention keeps no scores. A seed among the operands makes both draw the same dropout mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey

import pirkit as pk
from pir import Tensor, dtypes
from pirkit.formats.torch_import.keys import KeyedRandom, drawing_from
from pirkit.formats.torch_import.stand_ins import standing_in
from pirkit.formats.torch_import.table import ROWS, Call, aten_op, pull_back, row
from pirkit.formats.torch_import.tensors import DTYPES

_NAMES = (
    "scaled_dot_product_attention", "rms_norm", "upsample_nearest1d.vec", "upsample_nearest2d.vec",
    "upsample_nearest3d.vec", "upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec",
    "upsample_bicubic2d.vec", "_upsample_bilinear2d_aa.vec", "_upsample_bicubic2d_aa.vec",
)  # fmt: skip


class _WholeOp:
    """`forward(seed, *arguments)` and `backward(cotangent, wanted, seed, *arguments)` for one ATen op."""

    def __init__(self, original: Any) -> None:
        self.original, self._parameters = original, original._schema.arguments
        listed = ", ".join(f"{_type_text(parameter)} {parameter.name}" for parameter in self._parameters)
        name = f"pirkit::{original._opname}"
        torch.library.define(name, f"(Tensor? seed, {listed}) -> Tensor")
        torch.library.define(
            f"{name}_backward", f"(Tensor cotangent, int[] wanted, Tensor? seed, {listed}) -> Tensor[]"
        )
        self.forward = getattr(torch.ops.pirkit, original._opname).default
        self.backward = getattr(torch.ops.pirkit, f"{original._opname}_backward").default
        torch.library.impl(name, "cpu", self._in_pytorch)
        torch.library.impl(f"{name}_backward", "cpu", self._gradients_in_pytorch)
        torch.library.register_fake(self.forward, self._example)
        torch.library.register_fake(self.backward, _gradient_examples)
        torch.library.register_autograd(self.forward, self._differentiate, setup_context=_save_arguments)
        row(self.forward)(self._forward_row)
        row(self.backward)(self._backward_row)

    def stand_in(self, composed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = {p.name: kwargs.get(p.name, p.default_value) for p in self._parameters}
        arguments |= {parameter.name: value for parameter, value in zip(self._parameters, args, strict=False)}
        tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        if not tensors[0].is_floating_point() or not all(map(_is_plain, tensors)) or _is_in_transform():
            return composed(*args, **kwargs)
        seed = torch.randint(2**53, ()) if arguments.get("dropout_p") else None
        return self.forward(seed, *arguments.values())

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        pairs = list(zip(self._parameters, arguments, strict=True))
        return [value for p, value in pairs if not p.kwarg_only], {p.name: value for p, value in pairs if p.kwarg_only}

    def _example(self, seed: Any, *arguments: Any) -> Any:
        """PyTorch's own composition checks the arguments, and gives the strides that eager mode does."""
        args, kwargs = self._split(arguments)
        return self.original._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _in_pytorch(self, seed: Any, *arguments: Any) -> Any:
        """For a call that the rule refuses."""
        args, kwargs = self._split(arguments)
        with torch.random.fork_rng(devices=[], enabled=seed is not None):
            if seed is not None:
                torch.default_generator.manual_seed(int(seed))
            return self.original(*args, **kwargs)

    def _gradients_in_pytorch(self, cotangent: Any, wanted: list[int], seed: Any, *arguments: Any) -> list[Any]:
        def forward(*primals: Any) -> Any:
            return self._in_pytorch(seed, *_replaced(arguments, wanted, primals))

        _, pull = torch.func.vjp(forward, *(arguments[place] for place in wanted))
        return list(pull(cotangent))

    def _differentiate(self, context: Any, cotangent: Any) -> tuple[Any, ...]:
        seed, *arguments = _replaced(context.arguments, context.places, context.saved_tensors)
        wanted = [place - 1 for place in context.places if context.needs_input_grad[place]]
        gradients = self.backward(cotangent, wanted, seed, *arguments)
        return None, *_replaced([None] * len(arguments), wanted, gradients)

    def _forward_row(self, call: Call, seed: Tensor | None, *arguments: Any) -> Any:
        return self._original_row(Call(call.importer, call.arguments[1:], call.example), seed, *arguments)

    def _original_row(self, call: Call, seed: Tensor | None, *arguments: Any) -> Any:
        args, kwargs = self._split(arguments)
        if seed is None:
            return ROWS[self.original](call, *args, **kwargs)
        with drawing_from(KeyedRandom(lambda: pk.cast(seed, dtypes.UINT64).value)):
            return ROWS[self.original](call, *args, **kwargs)

    def _backward_row(self, call: Call, cotangent: Tensor, wanted: list[int], seed: Any, *arguments: Any) -> Any:
        ahead = Call(call.importer, call.arguments[3:], call.argument_example(0))

        def forward(*primals: Tensor) -> Any:
            return self._original_row(ahead, seed, *_replaced(arguments, wanted, primals))

        return pull_back(forward, cotangent, *(arguments[place] for place in wanted))


def _type_text(parameter: Any) -> str:
    text = str(parameter.real_type).replace("Optional[", "").replace("List[", "").rstrip("]")
    return text + "[]" * ("List[" in str(parameter.real_type)) + "?" * ("Optional[" in str(parameter.real_type))


def _replaced(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    by_place = dict(zip(places, others, strict=True))
    return [by_place.get(place, item) for place, item in enumerate(items)]


def _save_arguments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.places = [place for place, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
    ctx.arguments = _replaced(inputs, ctx.places, [None] * len(ctx.places))
    ctx.save_for_backward(*(inputs[place] for place in ctx.places))


def _gradient_examples(cotangent: Any, wanted: list[int], seed: Any, *arguments: Any) -> list[Any]:
    return [torch.empty_like(arguments[place]) for place in wanted]


def _is_plain(tensor: Any) -> bool:
    is_wrapper = torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor)
    return tensor.device.type == "cpu" and tensor.dtype in DTYPES and not tensor.is_nested and not is_wrapper


def _is_in_transform() -> bool:
    """vmap, torch.func.grad and forward-mode gradients know nothing of our ops."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


@functools.cache
def _whole_ops() -> list[_WholeOp]:
    return [_WholeOp(aten_op(name)) for name in _NAMES]


def keeping_ops_whole() -> AbstractContextManager[None]:
    return standing_in({op.original: op.stand_in for op in _whole_ops()})
