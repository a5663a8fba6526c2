"""The ATen calls that eager PyTorch makes on its own OpInfo samples, and the same calls through the table."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import pirkit as pk
from pirkit.formats.torch_import.graph import GraphImporter
from pirkit.formats.torch_import.sizes import SizeTable
from pirkit.formats.torch_import.table import CONVERTERS
from pirkit.formats.torch_import.tensors import adopted, copied, dtype_of


class Recorded(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict
    result: Any

    def __str__(self):
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], (self.args, self.kwargs))
        return f"{self.op}{shown}"


class Recorder(TorchDispatchMode):
    """Notes each call of an op that has a converter, also inside the ops that PyTorch composes of others."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in CONVERTERS:
            before = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            self.calls.append(Recorded(op, *before, tree_map_only(torch.Tensor, torch.clone, op(*args, **kwargs))))
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            with self:
                return op._op_dk(key, *args, **kwargs)
        return op(*args, **kwargs)


def calls_of(function, *args, backward=False, **kwargs):
    """Without `backward` the calls are seen before autograd takes any apart."""
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(not backward), Recorder() as recorder:
        results = function(*args, **kwargs)
        first = len(recorder.calls) if backward else 0
        if backward and (ys := [y for y in tree_leaves(results) if getattr(y, "grad_fn", None)]):
            torch.autograd.backward(ys[0], torch.randn_like(ys[0]))
    return recorder.calls[first:]


def through_table(call, run=pk.interpret):
    """The tensors and numbers that pirkit gives for a recorded call, beside eager's."""
    graph, importer, feed = torch.fx.Graph(), GraphImporter(SizeTable()), {}

    def declare(tensor):
        node = graph.placeholder(f"x{len(feed)}")
        node.meta["val"], feed[node.name] = tensor, copied(tensor)
        importer.values[node] = prog.input(node.name, tensor.shape, dtype_of(tensor))
        return node

    with pk.Program() as prog:
        node = graph.call_function(call.op, *tree_map_only(torch.Tensor, declare, (call.args, call.kwargs)))
        node.meta["val"] = call.result
        importer.add(node)
        ours, theirs = importer.values[node], call.result
        pairs = zip(ours, theirs, strict=True) if isinstance(theirs, tuple | list) else [(ours, theirs)]
        pairs = [(value, expected) for value, expected in pairs if expected is not None]
        for place, (value, _) in enumerate(pairs):
            prog.output(f"y{place}", value)
    found = [adopted(np.array(array)) for array in run(prog, feed).values()]
    return [(y if torch.is_tensor(e) else y.item(), e) for y, (_, e) in zip(found, pairs, strict=True)]
