"""What the samples of the layer rules share: random arrays, and PyTorch as their reference."""

import functools
import importlib

import numpy as np

from pir import trees


class _Lazy:
    """PyTorch is slow to import, so that waits until a reference runs."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return getattr(importlib.import_module(self._module), name)


torch, F = _Lazy("torch"), _Lazy("torch.nn.functional")


def in_torch(function):
    """`function` of tensors as one of arrays. It computes in float64, and rounds to the first array's dtype."""

    def widened(item):
        if not isinstance(item, np.ndarray):
            return item
        return torch.from_numpy(item.astype("float64") if item.dtype.kind in "fV" else item)

    @functools.wraps(function)
    def reference(*arguments, **attributes):
        dtype = next(item.dtype for item in arguments if isinstance(item, np.ndarray))
        arguments, attributes = trees.map_leaves(widened, (arguments, attributes))
        results = [result.detach().numpy() for result in trees.leaves(function(*arguments, **attributes))]
        return [result.astype(dtype) if result.dtype.kind == "f" else result for result in results]

    return reference


def like(name, *extra, **options):
    """torch.nn.functional's `name` on a sample's arrays. Its other arguments are given here, in PyTorch's terms."""

    def call(*arguments, **_):
        return getattr(F, name)(*(item for item in arguments if torch.is_tensor(item)), *extra, **options)

    return in_torch(call)


def channels_last(reference):
    def turned(x, *arguments, **attributes):
        return [np.moveaxis(y, 1, -1) for y in reference(np.moveaxis(x, -1, 1).copy(), *arguments, **attributes)]

    return turned
