"""The limits that a target puts on one op type."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
from onnx import helper

from pir import Operation
from pir.dtypes import DType
from pirkit.formats.onnx_schemas import ELEMENTWISE, Schema

_AXES = ("axis", "axes")
_FOR_EACH_SPATIAL_AXIS = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


@dataclass(frozen=True)
class Limits:
    ranks: frozenset[int] | None = None
    """Of the first input; for an elementwise op, of the result too."""
    dtypes: frozenset[DType] | None = None
    constant: frozenset[int] = frozenset()
    attributes: Mapping[str, list[Any]] = field(default_factory=dict)
    predicate: Callable[[Operation], object] | None = None

    def broken_by(
        self, op_type: str, op: Operation, schema: Schema | None, places: Sequence[int], dtypes: Sequence[DType]
    ) -> str:
        """Which of the limits on ranks, dtypes and attributes a node breaks, if any.

        Its operands are at `places` among its inputs, and they and then its results are written in `dtypes`.
        """
        for value in (*op.operands[:1], *(op.results if op_type in ELEMENTWISE or not op.operands else ())):
            if self.ranks is not None and value.ndim not in self.ranks:
                return f"limits.{op_type}.ranks is {sorted(self.ranks)}, but {value.type} has rank {value.ndim}"
        for dtype in dtypes[1:2] if op_type == "Where" else dtypes if op_type == "Cast" else dtypes[:1]:
            if self.dtypes is not None and dtype not in self.dtypes:
                return f"limits.{op_type}.dtypes is {sorted(map(str, self.dtypes))}, but the node has {dtype}"
        for name, allowed in self.attributes.items():
            given = _attribute(op, schema, places, name)
            rank = (op.results if op_type == "Unsqueeze" else (*op.operands, *op.results))[0].ndim or 1
            same = functools.partial(_from_front, rank) if name in _AXES else _plain
            if any(same(item) not in map(same, allowed) for item in given):
                shown = given[0] if len(given) == 1 else given
                return f"limits.{op_type}.attributes.{name} is {allowed}, but the node has {_plain(shown)}"
        return ""


@contextmanager
def default_attributes(op: Operation, schema: Schema | None) -> Iterator[None]:
    """Inside this context the op has the attributes that it leaves at their defaults, for a predicate to read."""
    own, op.attributes = op.attributes, MappingProxyType(_with_defaults(op, schema))
    try:
        yield
    finally:
        op.attributes = own


def _with_defaults(op: Operation, schema: Schema | None) -> dict[str, Any]:
    defaults = {
        name: _plain(helper.get_attribute_value(each)) for name, each in (schema.defaults if schema else {}).items()
    }
    return {**defaults, **op.attributes}


def _from_front(rank: int, axis: Any) -> Any:
    return axis + rank if isinstance(axis, int) and -rank <= axis < 0 else axis


def _plain(value: Any) -> Any:
    return (
        value.decode() if isinstance(value, bytes) else float(np.float32(value)) if isinstance(value, float) else value
    )


def _attribute(op: Operation, schema: Schema | None, places: Sequence[int], name: str) -> list[Any]:
    """Its elements, whether the node spells it out, leaves it at its default or has it as a constant input."""
    value = _with_defaults(op, schema).get(name)
    inputs = (
        {formal.name: x for formal, x in zip(schema.formals(places, ()), op.operands, strict=True)} if schema else {}
    )
    if name in inputs:
        maker = inputs[name].op
        value = maker.attributes["value"].ravel().tolist() if maker and maker.name == "constant" else float("nan")
    elif name == "pads" and op.attributes.get("auto_pad", "").startswith("SAME"):
        value = op.attributes["auto_pad"]
    elif value is None and name == "kernel_shape":
        value = op.operands[1].shape[2:]
    elif value is None:
        value = _FOR_EACH_SPATIAL_AXIS.get(name, ())
    return list(value) if isinstance(value, list | tuple) else [value]
