"""Telling whether a frozen weight may have changed, without reading it.

PyTorch's version counter misses writes through `.data`, fused optimisers and all inference tensors. But memory that is
marked copy-on-write loses the mark to whoever asks for a pointer to write through, and with no second owner nothing is
copied.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import torch

_numbers = itertools.count(1)


def _marking(weight: Any) -> int | None:
    """A number that is new each time that the memory is marked. The storage holds it, since it may serve many graphs.

    None for memory that PyTorch does not own, such as a mapped file's or an array's, which cannot be marked.
    """
    storage = weight.untyped_storage()
    marking: int | None = getattr(storage, "_pirkit_marking", 0)
    if marking == 0 or (marking is not None and not torch._C._is_cow_tensor(weight)):
        try:
            torch._lazy_clone(weight.detach())
            marking = next(_numbers)
        except RuntimeError:
            marking = None
        storage._pirkit_marking = marking
    return marking


def can_be_frozen(weight: Any) -> bool:
    return isinstance(weight, torch.nn.Parameter) and (not weight.is_inference() or _marking(weight) is not None)


def stamp(weight: Any) -> Hashable:
    """Equal to an earlier one only if the weight is as it was then."""
    marking = _marking(weight)
    if not weight.is_inference():
        return id(weight), weight.const_data_ptr(), marking, weight._version
    return id(weight), weight.const_data_ptr(), next(_numbers) if marking is None else marking
