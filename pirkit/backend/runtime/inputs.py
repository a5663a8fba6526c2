"""From a call's feed to the arrays of the program's inputs and the sizes that they give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pir import Value
from pir.dims import Sizes
from pir.feed import bind_sizes, input_arrays
from pirkit.backend.runtime.runner import Values

_MOST_SIGNATURES = 1024


class Inputs:
    def __init__(self, declared: Mapping[str, Value]) -> None:
        self._types = {name: value.type for name, value in declared.items()}
        self._inputs = [(name, value, value.dtype) for name, value in declared.items()]
        self._sizes: dict[tuple[tuple[int, ...], ...], Sizes] = {}

    def bind(self, feed: Mapping[str, Any]) -> tuple[Values, Sizes]:
        """Arrays that need no conversion, in shapes that were seen before, take a fraction of a microsecond each."""
        values, shapes = {}, []
        if type(feed) is dict and len(feed) == len(self._inputs):
            for name, value, dtype in self._inputs:
                array = feed.get(name)
                if type(array) is not np.ndarray or array.dtype is not dtype or not array.flags.c_contiguous:
                    break
                values[value] = array
                shapes.append(array.shape)
        if len(shapes) != len(self._inputs) or not shapes:
            arrays = input_arrays(self._types, feed)
            values = {value: array for (_, value, _), array in zip(self._inputs, arrays, strict=True)}
            shapes = [array.shape for array in arrays]
        sizes = self._sizes.get(signature := tuple(shapes))
        if sizes is None:
            if len(self._sizes) >= _MOST_SIGNATURES:
                self._sizes.clear()
            sizes = self._sizes[signature] = bind_sizes(self._types, shapes)
        return values, sizes.copy()
