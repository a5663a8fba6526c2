"""From a call's feed to the arrays of the program's inputs and the sizes that they give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pir import Value
from pir.dims import Sizes, SymDim
from pir.feed import bind_sizes, input_arrays
from pirkit.backend.runtime.formulas import formula, symbols_in
from pirkit.backend.runtime.runner import Values


class Inputs:
    def __init__(self, declared: Mapping[str, Value]) -> None:
        self._types = {name: value.type for name, value in declared.items()}
        self._inputs = [(name, value, value.dtype) for name, value in declared.items()]
        shapes = tuple(tuple(value.shape) for value in declared.values())
        origins = {
            dim: (place, axis)
            for place, shape in enumerate(shapes)
            for axis, dim in enumerate(shape)
            if isinstance(dim, SymDim) and dim.name is not None
        }
        self._symbols, self._origins = list(origins), list(origins.values())
        self._ranks = list(map(len, shapes))
        places = {symbol: place for place, symbol in enumerate(origins)}
        self._shapes_at = formula(shapes, places) if symbols_in(shapes) <= places.keys() else lambda sizes: None
        self._latest: tuple[list[tuple[int, ...]] | None, Sizes] = None, {}

    def bind(self, feed: Mapping[str, Any]) -> tuple[Values, Sizes]:
        """Arrays that need no conversion take a fraction of a microsecond each."""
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
        latest_shapes, sizes = self._latest
        if shapes != latest_shapes:
            sizes = self._sizes_of(shapes)
            self._latest = shapes, sizes
        return values, sizes.copy()

    def _sizes_of(self, shapes: list[tuple[int, ...]]) -> Sizes:
        if list(map(len, shapes)) == self._ranks:
            sizes = [shapes[place][axis] for place, axis in self._origins]
            if self._shapes_at(sizes) == tuple(shapes):
                return dict(zip(self._symbols, sizes, strict=True))
        return bind_sizes(self._types, shapes)  # it says what is wrong
