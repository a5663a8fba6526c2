"""How a traced call of a rule meets PyTorch's dispatcher and its autograd.

Where nothing watches the dispatcher, a call goes straight to its kernels, and the forward pass saves activations.
The registered op, which is what graphs hold, saves only its operands.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch.autograd import forward_ad

from pir.errors import DTypeError
from pirkit.formats.torch_import.rule_calls import TracedCall, rule_op, traced_call
from pirkit.formats.torch_import.tensors import dtype_of, torch_dtype
from pirkit.torch_backend.rule_kernels import CompiledCall, Passes, compiled_call

_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_AUTOCAST = torch._C.DispatchKeySet(DispatchKey.AutocastCPU)
_LIBRARY = torch.library.Library("pirkit", "FRAGMENT")


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and no tracer, mode or transform has to see the call."""
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or not x.is_cpu or x.layout is not torch.strided or x.is_neg():
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._get_tracing_state()
        or _is_in_transform()
    )


def _is_in_transform() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def run_directly(compiled: CompiledCall, tensors: Sequence[Any]) -> Sequence[Any]:
    if torch.is_grad_enabled() and (wanted := tuple([place for place, x in enumerate(tensors) if x.requires_grad])):
        results: Sequence[Any] = _apply_rule((compiled, compiled.passes(wanted), wanted), *tensors)
        return results
    return compiled.run(tensors)


def dispatch(call: TracedCall, tensors: Sequence[Any]) -> Sequence[Any]:
    results: Sequence[Any] = (
        _Transformed.apply(call.text, *tensors) if _is_in_transform() else call.op(list(tensors), call.text)
    )
    return results


def _reached(cotangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple([place for place, cotangent in enumerate(cotangents) if cotangent is not None])


def _placed(items: Sequence[Any], places: Sequence[int], count: int) -> list[Any]:
    placed = [None] * count
    for place, item in zip(places, items, strict=True):
        placed[place] = item
    return placed


def _gradients(call: TracedCall, operands: Sequence[Any], needed: Sequence[bool], cotangents: Any) -> list[Any]:
    """By another call, which can be differentiated in turn."""
    wanted, reached = [place for place, is_needed in enumerate(needed) if is_needed], _reached(cotangents)
    if not reached or not wanted:
        return [None] * len(operands)
    vjp, tensors = call.vjp(wanted, reached), [*operands, *(cotangents[place] for place in reached)]
    found = run_directly(compiled_call(vjp.text), tensors) if is_unwatched(tensors) else dispatch(vjp, tensors)
    return _placed(found, wanted, len(operands))


class PirkitRule(torch.autograd.Function):
    """Its name is what profiles and `grad_fn` show."""

    @staticmethod
    def forward(context: Any, plan: tuple[CompiledCall, Passes, tuple[int, ...]], *operands: Any) -> tuple[Any, ...]:
        values, count = plan[1].forward(operands), len(plan[0].call.result_types)
        context.plan = plan
        context.set_materialize_grads(False)
        context.save_for_backward(*operands, *values[count:])
        return tuple(values[:count])

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        compiled, passes, wanted = context.plan
        saved, count, reached = context.saved_tensors, len(compiled.call.operand_types), _reached(cotangents)
        tensors = [*saved[:count], *[cotangents[place] for place in reached], *saved[count:]]
        if reached == passes.reached and not torch.is_grad_enabled() and is_unwatched(tensors):
            return None, *_placed(passes.backward(tensors), wanted, count)
        compiled.reached = reached or compiled.reached
        return None, *_gradients(compiled.call, saved[:count], context.needs_input_grad[1:], cotangents)


_apply_rule = super(torch.autograd.Function, PirkitRule).apply  # without the Python that only transforms need


class _Transformed(torch.autograd.Function):
    """For torch.func and forward-mode gradients, which cannot use the formula that an op has registered."""

    generate_vmap_rule = True

    @staticmethod
    def forward(text: str, *operands: Any) -> tuple[Any, ...]:
        return tuple(traced_call(text).op(list(operands), text))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        _save_operands(context, (inputs[1:], inputs[0]), output)
        context.save_for_forward(*inputs[1:])
        context.likes = [(y.shape, y.dtype) for y in output]

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_gradients(context.call, context.saved_tensors, context.needs_input_grad[1:], cotangents)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        """The gradient is linear in the cotangents, so its own gradient with respect to them is the derivative."""
        operands, moved = context.saved_tensors, _reached(tangents)
        reals = [place for place, (_, dtype) in enumerate(context.likes) if dtype.is_floating_point]
        zeros = [torch.zeros(context.likes[place][0], dtype=context.likes[place][1]) for place in reals]
        call = context.call.vjp(moved, reals).vjp(range(len(operands), len(operands) + len(reals)), range(len(moved)))
        found = dispatch(call, [*operands, *zeros, *(tangents[place] for place in moved)]) if reals else []
        return tuple(_placed(found, reals, len(context.likes)))


def _save_operands(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.call = traced_call(inputs[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[0])


def _backward(context: Any, cotangents: Sequence[Any]) -> tuple[Any, None]:
    return _gradients(context.call, context.saved_tensors, context.needs_input_grad[0], cotangents), None


@torch.compiler.disable
def _kernel(operands: Sequence[Any], text: str) -> list[Any]:
    compiled = compiled_call(text)
    traced, given = [each.dtype for each in compiled.call.operand_types], list(map(dtype_of, operands))
    if given != traced:
        listed = (", ".join(map(str, each)) for each in (traced, given))
        raise DTypeError("rule {!r} was traced for {}, but is given {}".format(compiled.call.name, *listed))
    return compiled.run(operands)


def _under_autocast(operands: Sequence[Any], text: str) -> Any:
    """An exported graph may run under autocast, though its rules were traced without."""
    call = traced_call(text)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return call.op(
            [x.to(torch_dtype(own.dtype)) for x, own in zip(operands, call.operand_types, strict=True)], text
        )


def _one_by_one(info: Any, axes: Sequence[Any], operands: Sequence[Any], text: str) -> tuple[list[Any], list[int]]:
    """vmap's rule."""
    call = traced_call(text)
    pairs = list(zip(operands, axes[0], strict=True))
    rows = [
        call.op([x if axis is None else x.select(axis, number) for x, axis in pairs], text)
        for number in range(info.batch_size)
    ]
    return [torch.stack(each) for each in zip(*rows, strict=True)], [0] * len(call.result_types)


@functools.cache
def register_kernels(name: str) -> Any:
    """Make the ops of a rule run, and give the first."""
    ops = [rule_op(f"{kind}_{name}") for kind in ("rule", "vjp")]
    for op in ops:
        _LIBRARY.impl(op, _kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(op, _under_autocast, "AutocastCPU")
        torch.library.register_autograd(op, _backward, setup_context=_save_operands)
        torch.library.register_vmap(op, _one_by_one)
    return ops[0]
