"""Computing at export what depends on constants alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pir import dtypes
from pir.attributes import map_dims
from pir.dims import Shape, SymDim
from pir.dtypes import Array
from pir.errors import PirError
from pir.primitive import PRIMITIVE_TABLE
from pir.types import TensorType
from pirkit.formats.onnx_export.builder import Builder, joint_shape
from pirkit.formats.onnx_export.forms import is_static
from pirkit.formats.onnx_export.graph import Term

_MOST_NEW_ELEMENTS = 1 << 16
_MOST_WHEN_FORCED = 1 << 27
_REARRANGING = frozenset({"reshape", "transpose", "slice", "unfold"})


def constant_data(term: Term, weights: bool = False) -> Array | None:
    """The stored array of a constant; with `weights`, that of a parameter or buffer too."""
    wire = term.wire
    return None if wire.is_fed or (wire.name is not None and not weights) else wire.data


def uniform_data(term: Term) -> Array | None:
    data = constant_data(term)
    return data.reshape(()) if data is not None and data.size == 1 else None


def folded(
    builder: Builder,
    name: str,
    attributes: Mapping[str, Any],
    terms: Sequence[Term],
    result: TensorType,
    forced: bool = False,
) -> Term | None:
    """A primitive's result as a constant. Unless `forced`, weights stay as they are and the file grows little."""
    if 0 in result.shape and "defines" not in attributes:
        shape = tuple(size if isinstance(size, int) else 1 for size in result.shape)
        return builder.constant(np.zeros(shape, result.dtype))._replace(type=result)
    if name in _REARRANGING and (scalar := uniform_data(terms[0])) is not None:
        return builder.constant(scalar)._replace(type=result)
    primitive = PRIMITIVE_TABLE.get(name)
    stored = [data for term in terms if (data := constant_data(term, forced)) is not None]
    if primitive is None or primitive.evaluate is None or len(stored) < len(terms):
        return None
    shapes: list[Shape] = [term.type.shape for term in terms]
    if primitive.scalar:
        shapes = [joint_shape([term.stored for term in terms])] * len(terms)
    symbols: list[SymDim] = []
    map_dims(symbols.append, {key: value for key, value in attributes.items() if key != "defines"})
    if symbols or not all(map(is_static, shapes)):
        return None
    largest = [*shapes, *([result.shape] if not primitive.scalar and is_static(result.shape) else [])]
    allowed = max(sum(data.size for data in stored), _MOST_WHEN_FORCED if forced else _MOST_NEW_ELEMENTS)
    if any(math.prod(shape) > allowed for shape in largest):
        return None
    arrays = [np.broadcast_to(data, shape) for data, shape in zip(stored, shapes, strict=True)]  # type: ignore[arg-type]
    try:
        with np.errstate(all="ignore"):
            value = np.array(primitive.evaluate(*arrays, **attributes), dtypes.as_dtype(result.dtype), order="C")
    except PirError:
        return None  # it fails if and when the op runs
    constant = builder.constant(value)
    return constant._replace(type=result) if primitive.scalar else constant
