"""A pair of parts as two small models with the same inputs. Equal parts, as of a model's layers, share theirs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from pir import dtypes
from pir.attributes import attribute_key
from pir.dtypes import Array, DType
from pirkit.check.model import Model
from pirkit.check.noise import Arrays
from pirkit.check.parts.graph import Cut, Graph
from pirkit.check.parts.pairing import Pair, Pairing

_SMALL = 64
"""A tensor up to this size may be a shape or an axis, so it is a constant unless it varies."""
_HUGE = 1 << 22
"""A weight up to this size is fed. A larger one stays in its file, since it may have to be copied to be fed."""
_MOST_MODELS = 256


class Side(NamedTuple):
    model: Model
    kind: Hashable
    """Equal for parts that differ only in their sizes and their larger weights."""
    constants: Arrays


class PairModels(NamedTuple):
    source: Side
    other: Side
    feed: Arrays
    names: Mapping[str, str]
    """What the small models call the pair's inputs and outputs."""


class PairModelMaker:
    def __init__(self, pairing: Pairing, model_names: tuple[str, str]) -> None:
        self._pairing, self._model_names = pairing, model_names
        self._models: dict[Hashable, Model] = {}
        self.other_dtypes: dict[str, DType] = {}
        """In the other model, which may have been narrowed."""

    def make(self, pair: Pair, values: Mapping[str, Array]) -> PairModels:
        """`values` has the pair's inputs."""
        pairing = self._pairing
        names = {name: f"input {number}" for number, name in enumerate(pair.inputs)}
        fed = {names[x]: values[x] for x in pair.inputs if x in pairing.varying or values[x].size > _SMALL}
        names |= {name: f"output {number}" for number, name in enumerate(pair.source.outputs)}
        weights = _weights(pairing.source, pair.source), _weights(pairing.other, pair.other)
        own = {name: f"weight {number}" for number, name in enumerate(weights[0])}
        others = {
            name: own[name] if name in own and _are_equal(array, weights[0][name]) else f"other weight {number}"
            for number, (name, array) in enumerate(weights[1].items())
        }
        for renamed, arrays in zip((own, others), weights, strict=True):
            fed |= {renamed[name]: np.require(x, None, ["A", "C"]) for name, x in arrays.items() if x.size > _SMALL}
        narrowed = {x: self.as_in_other(x, values[x]) for x in pair.other.inputs}
        other_fed = fed | {names[x]: array for x, array in narrowed.items() if names[x] in fed}
        source = self._side(0, pairing.source, pair.source, names | own, fed, {**values, **weights[0]})
        other = self._side(1, pairing.other, pair.other, names | others, other_fed, narrowed | weights[1])
        return PairModels(source, other, fed, names)

    def as_in_other(self, name: str, array: Array) -> Array:
        dtype = np.dtype(self.other_dtypes.get(name, array.dtype))
        return array if dtype == array.dtype else dtypes.convert(array, dtype)

    def _side(
        self, side: int, graph: Graph, cut: Cut, names: Mapping[str, str], fed: Arrays, arrays: Mapping[str, Array]
    ) -> Side:
        edge = [name for name in (*cut.inputs, *cut.weights) if name in arrays and name in names]
        own = {name: names[name] for name in (*edge, *cut.outputs)}
        constants = {own[name]: arrays[name] for name in edge if own[name] not in fed}
        structure = graph.structure(cut, own)
        types = tuple((name, array.dtype, array.shape) for name, array in fed.items())
        key = side, structure, types, attribute_key(constants)
        model = self._models.pop(key, None) or graph.model(cut, own, fed, constants, self._model_names[side])
        if all(name in own for name in cut.weights):  # else its session would keep a huge weight in memory
            self._models[key] = model
        if len(self._models) > _MOST_MODELS:
            del self._models[next(iter(self._models))]
        ranks = tuple((array.dtype, array.ndim) for array in fed.values())
        numbers = attribute_key([x for x in constants.values() if x.dtype in dtypes.FLOATS or x.size == 1])
        return Side(model, (structure, ranks, numbers), constants)


def _weights(graph: Graph, cut: Cut) -> Arrays:
    arrays = {name: graph.weight(name) for name in cut.weights}
    return {name: array for name, array in arrays.items() if array is not None and array.size <= _HUGE}


def _are_equal(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)
