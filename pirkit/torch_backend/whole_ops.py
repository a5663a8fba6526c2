"""Keeping ops whole that PyTorch would take apart before its autograd sees them, or whose rule is overridden.

While a graph is traced, each is replaced by an op of ours whose backward op is the gradient of the rule. That saves
only the operands, so attention keeps no scores. A seed among the operands makes both draw the same dropout mask.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from passes import grad
from pir import Tensor, dtypes
from pirkit import ops as pk
from pirkit.formats.torch_import.kernel_overrides import is_composed, overriding_kernels
from pirkit.formats.torch_import.keys import KeyedRandom, drawing_from
from pirkit.formats.torch_import.table import CONVERTERS, Call, aten_op, converts
from pirkit.formats.torch_import.tensors import DTYPES
from pirkit.formats.torch_import.value_checks import VALUE_CHECKS, checking_first
from pirkit.torch_backend.overrides import lone_node, rule_used

_NAMES = (
    "scaled_dot_product_attention", "rms_norm", "upsample_nearest1d.vec", "upsample_nearest2d.vec",
    "upsample_nearest3d.vec", "upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec",
    "upsample_bicubic2d.vec", "_upsample_bilinear2d_aa.vec", "_upsample_bicubic2d_aa.vec",
)  # fmt: skip
_FUNCTIONALIZE = torch._C.DispatchKeySet(DispatchKey.Functionalize)


class _WholeOp:
    """`forward(seed, *arguments)` and `backward(cotangents, wanted, seed, *arguments)` for one ATen op."""

    def __init__(self, original: Any) -> None:
        self.original, self._parameters = original, original._schema.arguments
        listed = ", ".join(f"{_type_text(original, parameter)} {parameter.name}" for parameter in self._parameters)
        own_name = original.__name__.removesuffix(".default").removesuffix(".vec").replace(".", "_")
        name, results = f"pirkit::{own_name}", ", ".join(["Tensor"] * len(original._schema.returns))
        torch.library.define(name, f"(Tensor? seed, {listed}) -> ({results})")
        torch.library.define(f"{name}_vjp", f"(Tensor?[] cotangents, int[] wanted, Tensor? seed, {listed}) -> Tensor[]")
        self.forward = getattr(torch.ops.pirkit, own_name).default
        self.backward = getattr(torch.ops.pirkit, f"{own_name}_vjp").default
        torch.library.impl(name, "cpu", self._in_pytorch)
        torch.library.impl(f"{name}_vjp", "cpu", self._gradients_in_pytorch)
        torch.library.register_fake(self.forward, self._example)
        torch.library.register_fake(self.backward, _gradient_examples)
        torch.library.register_autograd(self.forward, self._differentiate, setup_context=_save_arguments)
        converts(self.forward)(self._convert_forward)
        converts(self.backward)(self._convert_backward)

    def override(self, composed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = {p.name: kwargs.get(p.name, p.default_value) for p in self._parameters}
        arguments |= {parameter.name: value for parameter, value in zip(self._parameters, args, strict=False)}
        tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        if not any(x.is_floating_point() for x in tensors) or not all(map(_is_plain, tensors)) or _is_in_transform():
            return composed(*args, **kwargs)
        draws = arguments.get("dropout_p", torch.Tag.nondeterministic_seeded in self.original.tags)
        seed = torch.randint(2**53, ()) if draws else None
        return self.forward(seed, *arguments.values())

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        pairs = list(zip(self._parameters, arguments, strict=True))
        return [value for p, value in pairs if not p.kwarg_only], {p.name: value for p, value in pairs if p.kwarg_only}

    def _example(self, seed: Any, *arguments: Any) -> Any:
        """PyTorch's own composition checks the arguments, and gives the strides that eager mode does."""
        args, kwargs = self._split(arguments)
        if not is_composed(self.original):
            with torch._C._AutoDispatchBelowAutograd():
                return self.original(*args, **kwargs)
        return self.original._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _in_pytorch(self, seed: Any, *arguments: Any) -> Any:
        """For a call that the rule refuses."""
        args, kwargs = self._split(arguments)
        with torch.random.fork_rng(devices=[], enabled=seed is not None):
            if seed is not None:
                torch.default_generator.manual_seed(int(seed))
            return self.original(*args, **kwargs)

    def _gradients_in_pytorch(self, cotangents: list[Any], wanted: list[int], seed: Any, *arguments: Any) -> list[Any]:
        def forward(*primals: Any) -> Any:
            return _reached(self._in_pytorch(seed, *_replaced(arguments, wanted, primals)), cotangents)

        _, pull = torch.func.vjp(forward, *(arguments[place] for place in wanted))
        return list(pull(_reached(cotangents, cotangents)))

    def _differentiate(self, context: Any, *cotangents: Any) -> tuple[Any, ...]:
        seed, *arguments = _replaced(context.arguments, context.places, context.saved_tensors)
        wanted = [place - 1 for place in context.places if context.needs_input_grad[place]]
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(context.arguments)
        gradients = self.backward(cotangents, wanted, seed, *arguments)
        return None, *_replaced([None] * len(arguments), wanted, gradients)

    def _convert_forward(self, call: Call, seed: Tensor | None, *arguments: Any) -> Any:
        return self._convert_original(Call(call.importer, call.arguments[1:], call.example), seed, *arguments)

    def _convert_original(self, call: Call, seed: Tensor | None, *arguments: Any) -> Any:
        args, kwargs = self._split(arguments)
        if seed is None:
            return CONVERTERS[self.original](call, *args, **kwargs)
        with drawing_from(KeyedRandom(lambda: pk.cast(seed, dtypes.UINT64).value)):
            return CONVERTERS[self.original](call, *args, **kwargs)

    def _convert_backward(
        self, call: Call, cotangents: list[Any], wanted: list[int], seed: Any, *arguments: Any
    ) -> Any:
        examples = call.argument_example(0)
        if len(examples) > 1:  # some results have no cotangent to show what they are like
            given = [call.argument_example(place) for place in range(2, len(call.arguments))]
            with next(x for x in examples if x is not None).fake_mode:
                examples = [self._example(*given)]
        # Values of their own, or the gradient of one primal would include what reaches it through another.
        primals = [pk.stop_gradient(arguments[place]) for place in wanted]
        ahead = Call(call.importer, call.arguments[3:], examples[0])
        with call.importer.replacing_rules():
            results = self._convert_original(ahead, seed, *_replaced(arguments, wanted, primals))
        return grad(_reached(results, cotangents), primals, _reached(cotangents, cotangents))


def _reached(results: Any, cotangents: Sequence[Any]) -> list[Any]:
    """The results that have a cotangent."""
    several = results if isinstance(results, tuple | list) else [results]
    return [y for y, cotangent in zip(several, cotangents, strict=True) if cotangent is not None]


def _type_text(op: Any, parameter: Any) -> str:
    found = re.search(rf"([^ (]+) {parameter.name}[=,)]", str(op._schema))
    assert found is not None
    return found[1]


def _replaced(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    by_place = dict(zip(places, others, strict=True))
    return [by_place.get(place, item) for place, item in enumerate(items)]


def _save_arguments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.places = [place for place, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
    ctx.arguments = _replaced(inputs, ctx.places, [None] * len(ctx.places))
    ctx.save_for_backward(*(inputs[place] for place in ctx.places))


def _gradient_examples(cotangents: Any, wanted: list[int], seed: Any, *arguments: Any) -> list[Any]:
    return [torch.empty_like(arguments[place]) for place in wanted]


def _is_plain(tensor: Any) -> bool:
    is_wrapper = torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor)
    return tensor.device.type == "cpu" and tensor.dtype in DTYPES and not tensor.is_nested and not is_wrapper


def _is_in_transform() -> bool:
    """vmap, torch.func.grad and forward-mode gradients know nothing of our ops."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


_whole = functools.cache(_WholeOp)


def is_whole(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "pirkit"


@functools.cache
def _differentiated_ops() -> dict[Any, Any]:
    """For each op that has a gradient formula and could be kept whole instead, the op without writes that it means."""
    found = {}
    for op in [op for op in CONVERTERS if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"]:
        schema = op._schema
        takes_tensors = any(str(parameter.type) == "Tensor" for parameter in schema.arguments)
        is_plain = all(str(result.type) == "Tensor" and not result.alias_info for result in schema.returns)
        has_list = any("List" in str(each.type) and "Tensor" in str(each.type) for each in schema.arguments)
        if takes_tensors and schema.returns and is_plain and not (has_list or is_composed(op) or "backward" in str(op)):
            found[op] = op
            in_place = getattr(getattr(torch.ops.aten, f"{op._opname}_", None), op._overloadname, None)
            if in_place and not is_composed(in_place) and len(in_place._schema.arguments) == len(schema.arguments):
                found |= {} if torch.Tag.inplace_view in in_place.tags else {in_place: op}
    return found


def _uses_rule(op: Any, names: Collection[str], args: Any, kwargs: Any) -> bool:
    """A trial that the graph being traced does not see."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not tensors or not all(is_fake(x) and _is_plain(x) for x in tensors) or _is_in_transform():
        return False
    args, kwargs = tree_map_only(torch.Tensor, from_fun, (args, kwargs))
    mode = from_fun(tensors[0]).fake_mode
    with _disable_current_modes(), torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE), mode:
        return rule_used(lone_node(op, args, kwargs), names) is not None


def _whole_if_overridden(op: Any, names: Collection[str], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    meant = _differentiated_ops()[op]
    if not _uses_rule(meant, names, args, kwargs):
        return own(*args, **kwargs)
    if op is meant:
        return _whole(op).override(own, *args, **kwargs)
    return args[0].copy_(meant(args[0].clone(), *args[1:], **kwargs))


def keeping_ops_whole(overridden: Collection[str]) -> AbstractContextManager[None]:
    overrides: dict[Any, Callable[..., Any]] = {op: _whole(op).override for op in map(aten_op, _NAMES)}
    overrides |= {op: functools.partial(checking_first, op) for op in VALUE_CHECKS if is_composed(op)}
    if overridden:
        overrides |= {op: functools.partial(_whole_if_overridden, op, overridden) for op in _differentiated_ops()}
    return overriding_kernels(overrides)
