"""Carrying the `backward` of each `autograd.Function` through torch.export, which keeps only its `forward`.

While the module is traced, each call leaves a mark and keeps its context. The mark's converter traces `backward`.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import detect_fake_mode
from torch.autograd.function import FunctionCtx, _is_setup_context_defined, _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from pir import Tensor
from pir.errors import UnsupportedError
from pirkit import ops as pk
from pirkit.formats.torch_import import decompositions
from pirkit.formats.torch_import.gradient_marks import define_mark, with_gradient, without_gradient
from pirkit.formats.torch_import.table import Call, converts
from pirkit.formats.torch_import.untracked import tracking

_MARK = define_mark(
    "autograd_function",
    "(Tensor[] outputs, Tensor[] inputs, Tensor[] saved, int number) -> Tensor[]",
    lambda outputs, *_: [torch.empty_like(y) for y in outputs],
)
_calls: ContextVar[list[_FunctionCall] | None] = ContextVar("pirkit_function_calls", default=None)


class _Context(FunctionCtx):
    """The `ctx` that the user's code sees. Unlike PyTorch's, it saves even where nothing requires a gradient."""

    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


class _UnrecordedGradMode(TorchFunctionMode):
    """Export does not see that `forward` starts without gradients, so to it a `no_grad` inside would never end."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction() if function is torch._C._set_grad_enabled else ExitStack():
            return function(*args, **(kwargs or {}))


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _place(tensor: Any, among: Sequence[Any]) -> int | None:
    return next((place for place, each in enumerate(among) if each is tensor), None)


class _FunctionCall:
    """One call of a Function, while it is traced and afterwards."""

    def __init__(self, function: Any, args: Sequence[Any], number: int) -> None:
        self.function, self.args, self._number = function, args, number
        self.context = _Context()
        self.context.needs_input_grad = tuple(map(_is_real, args))
        self.results: list[Any] = []
        self.outputs: list[Any] = []
        """The results that have a gradient."""
        self.saved: list[Any] = []
        """The other tensors that the context holds."""

    def forward(self, own_context: Any) -> Any:
        context, inputs = self.context, list(filter(_is_real, self.args))
        before = [x.clone() for x in inputs]
        with _UnrecordedGradMode(), tracking(False):
            if _is_setup_context_defined(self.function.setup_context):
                returned = self.function.forward(*self.args)
                self.function.setup_context(context, self.args, returned)
            else:
                returned = self.function.forward(context, *self.args)
        self.results = list(returned) if isinstance(returned, tuple) else [returned]
        constant = [y for y in self.results if _place(y, context.non_differentiable) is not None]
        self.outputs = [y for y in self.results if _is_real(y) and _place(y, constant) is None]
        held = [x for x in pytree.tree_leaves(vars(context)) if isinstance(x, torch.Tensor)]
        self.saved = [x for x in held if _place(x, self.outputs) is None]
        saved = [x if _place(x, inputs) is not None else x.detach() for x in self.saved]
        marked = iter(_MARK(self.outputs, before, saved, self._number) if self.outputs else ())
        given = [y if not _is_real(y) else y.detach() if _place(y, constant) is not None else next(marked)
                 for y in self.results]  # fmt: skip
        for x in context.dirty_tensors:
            if (place := _place(x, self.results)) is not None:
                given[place] = x.copy_(given[place])
        own_context.mark_dirty(*context.dirty_tensors)
        return tuple(given) if isinstance(returned, tuple) else given[0]

    def sizes(self) -> list[Any]:
        leaves = pytree.tree_leaves(vars(self.context))
        items = (item for leaf in leaves for item in (leaf if isinstance(leaf, torch.Size) else [leaf]))
        return [item for item in items if isinstance(item, torch.SymInt)]

    def backward(self, cotangents: list[Any], outputs: list[Any], saved: list[Any], sizes: list[Any]) -> list[Any]:
        """The gradient of each floating-point argument, were the context to hold these tensors."""
        replacements = {id(old): new for old, new in zip([*self.outputs, *self.saved], [*outputs, *saved], strict=True)}
        context: Any = copy.copy(self.context)
        context.__dict__.update(pytree.tree_map_only(torch.Tensor, lambda x: replacements[id(x)], vars(context)))
        arriving = iter(cotangents)

        def cotangent(y: Any) -> Any:
            if _place(y, self.outputs) is not None:
                return next(arriving).clone()  # `backward` may write to it
            return torch.zeros(y.shape, dtype=y.dtype) if isinstance(y, torch.Tensor) else None

        rule = self.function.backward if self.function.vjp is _SingleLevelFunction.vjp else self.function.vjp
        given = rule(context, *map(cotangent, self.results))
        pairs = zip(self.args, given[: len(self.args)] if isinstance(given, tuple) else [given], strict=False)
        return [None if gradient is None else gradient.sum_to_size(x.shape) for x, gradient in pairs if _is_real(x)]


class _Recorded(torch.autograd.Function):
    """Stands for the user's Function, so that a module which differentiates inside `forward` still can."""

    @staticmethod
    def forward(context: Any, call: _FunctionCall, *args: Any) -> Any:
        context.call = call
        return call.forward(context)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        given = context.call.function.backward(context.call.context, *cotangents)
        pairs = zip(context.needs_input_grad[1:], given if isinstance(given, tuple) else [given], strict=False)
        return None, *(gradient if is_needed else None for is_needed, gradient in pairs)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    calls = _calls.get()
    is_ours = torch.compiler.is_exporting() and not torch._C._are_functorch_transforms_active() and not kwargs
    if calls is not None and is_ours and function is not BackwardHookFunction:
        if function is CheckpointFunction:  # its `backward` only runs the function again
            return args[0](*args[2:])
        calls.append(_FunctionCall(function, args, len(calls)))
        function, args = _Recorded, (calls[-1], *args)
    with tracking(torch.is_grad_enabled()):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)


@contextmanager
def keeping_function_calls() -> Iterator[None]:
    """Around an export and the import of its graph."""
    token = _calls.set([])
    try:
        yield
    finally:
        _calls.reset(token)


def marking_function_calls() -> Any:
    """Around the export alone. `Function.apply` ends here, even under a name that was bound to it long ago."""
    return patch.object(_SingleLevelFunction, "apply", classmethod(_apply), create=True)


def _backward_graph(recorded: _FunctionCall, outputs: list[Any], saved: list[Any]) -> Any:
    mode = detect_fake_mode(outputs)
    # A condition on sizes that only `backward` has would go unchecked.
    with mode, mode.shape_env.error_on_new_guards(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        tensors = [[torch.empty(x.shape, dtype=x.dtype) for x in group] for group in (outputs, outputs, saved)]
        operands = [*tensors, recorded.sizes()]
        traced = make_fx(lambda operands: recorded.backward(*operands))(operands)
        for node in traced.graph.find_nodes(op="get_attr"):
            if any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
                raise UnsupportedError("it reads a tensor that `forward` did not put in `ctx`")
        return make_fx(torch.func.functionalize(lambda each: traced(each)), decompositions.for_compile())(operands)


@converts(_MARK)
def function_call(call: Call, outputs: list[Tensor], inputs: list[Tensor], saved: list[Tensor], number: int) -> Any:
    recorded = (_calls.get() or [])[number]

    def backward(cotangents: list[Tensor], ys: list[Tensor], operands: list[Tensor]) -> list[Tensor | None]:
        graph = _backward_graph(recorded, call.argument_example(0), call.argument_example(2))
        found = call.importer.inline(graph, [*cotangents, *ys, *operands[len(inputs) :], *call.dims(recorded.sizes())])
        return [*found, *[None] * len(saved)]

    try:
        return with_gradient(outputs, [*inputs, *saved], backward)
    except Exception as error:  # the user's code may raise anything, and the forward pass is still good
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        reason = f"the backward of the autograd.Function {recorded.function.__name__} cannot be traced ({cause})"
        return [without_gradient(pk.stop_gradient(y), inputs, reason) for y in outputs]
