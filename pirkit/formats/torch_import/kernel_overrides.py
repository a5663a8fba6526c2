"""Replacing, while PyTorch traces, the kernels with which it composes an op of others or differentiates it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake

from pirkit.formats.torch_import.table import aten_op

_COMPOSING_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
_RECURRENT_OPS = ("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")


@contextmanager
def overriding_kernels(overrides: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """An override takes the kernel that it replaces, then the op's arguments. Eager code never consults these."""
    with ExitStack() as undo:
        for op, override in overrides.items():
            kernels = dict(op.py_kernels)
            undo.callback(_set_kernels, op, kernels)
            own_key = DispatchKey.CompositeImplicitAutograd if is_composed(op) else DispatchKey.Autograd
            native = functools.partial(op._op_dk, own_key)
            keys = {own_key, *(key for key in _COMPOSING_KEYS if key in kernels)}
            _set_kernels(op, kernels | {key: functools.partial(override, kernels.get(key, native)) for key in keys})
        yield


def is_composed(op: Any) -> bool:
    """Whether PyTorch defines an op by others. Any other op has a gradient formula of its own."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd))


def _set_kernels(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


@contextmanager
def keeping_lengths_dynamic() -> Iterator[None]:
    """Export leaves a recurrent layer whole, but finds its shapes by unrolling it, which would fix the length."""
    unrolling = {op: decomposition_table[op] for op in map(aten_op, _RECURRENT_OPS)}  # fake tensors look here first
    try:
        decomposition_table.update({op: functools.partial(_recurrent_examples, each) for op, each in unrolling.items()})
        with overriding_kernels(dict.fromkeys(unrolling, _recurrent_examples)):
            yield
    finally:
        decomposition_table.update(unrolling)


def _recurrent_examples(composed: Callable[..., Any], x: Any, states: Any, *rest: Any) -> Any:
    time_axis = int(rest[-1])
    if not is_fake(x):
        return composed(x, states, *rest)
    step, *last = composed(x.narrow(time_axis, 0, 1), states, *rest)
    y = step.new_empty([x.shape[time_axis], x.shape[1 - time_axis], step.shape[2]])
    return y.transpose(0, 1) if time_axis else y, *last


def broadcasting_before_selecting() -> AbstractContextManager[None]:
    """Export asserts that `masked_select` gives no more elements than its input has, even under a larger mask."""
    return overriding_kernels(
        {aten_op("masked_select"): lambda select, x, mask: select(*torch.broadcast_tensors(x, mask))}
    )
