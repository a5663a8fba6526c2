"""Sequences and optionals among a model's inputs and outputs. A program has only tensors there, so each is several."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from pir import Tensor, trees
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.feed import sequence_names
from pirkit.formats.onnx_import.ragged import Ragged
from pirkit.formats.onnx_import.ranks import no_rank_error
from pirkit.formats.source_node import Item

Lengths = Mapping[str, int | None]
"""Of each sequence that is fed, and None for each optional that is empty. A sequence that has none is ragged."""


def _content(declared: TypeProto) -> TypeProto:
    return declared.optional_type.elem_type if declared.HasField("optional_type") else declared


def tensor_inputs(value: ValueInfoProto, lengths: Lengths) -> list[ValueInfoProto]:
    """Those that stand for one input. Runtimes do not hold a sequence's tensors to a shape, so they have none."""
    content, length = _content(value.type), lengths.get(value.name, 1)
    if not content.HasField("sequence_type"):
        return [ValueInfoProto(name=value.name, type=content)] if length else []
    member = content.sequence_type.elem_type
    if member.HasField("tensor_type") and value.name not in lengths:
        return _ragged_inputs(value.name, member.tensor_type)
    if member.HasField("tensor_type"):
        member = helper.make_tensor_type_proto(member.tensor_type.elem_type, None)
    return [ValueInfoProto(name=f"{value.name}[{place}]", type=member) for place in range(length or 0)]


def _ragged_inputs(name: str, member: TypeProto.Tensor) -> list[ValueInfoProto]:
    if not member.HasField("shape"):
        raise no_rank_error(name)
    elements, shapes = sequence_names(name)
    return [
        helper.make_tensor_value_info(elements, member.elem_type, [None]),
        helper.make_tensor_value_info(shapes, TensorProto.INT64, [None, len(member.shape.dim)]),
    ]


def input_item(value: ValueInfoProto, lengths: Lengths, tensors: list[Tensor]) -> Item:
    """One input, from the tensors of its `tensor_inputs`."""
    if lengths.get(value.name, 1) is None:
        return None
    if not _content(value.type).HasField("sequence_type"):
        return tensors[0]
    return tensors if value.name in lengths else Ragged(*tensors)


def members_of(value: ValueInfoProto, data: Any) -> tuple[list[Any], Lengths]:
    """The data for each of an input's `tensor_inputs`."""
    if data is None and value.type.HasField("optional_type"):
        return [], {value.name: None}
    if not _content(value.type).HasField("sequence_type"):
        return [data], {}
    if not isinstance(data, list | tuple):
        raise ArgumentError(f"the input {value.name!r} is a sequence and takes a list, not a {type(data).__name__}")
    return list(data), {value.name: len(data)}


def output_names(name: str, item: Item) -> Any:
    """`item`, with the name of a program's output in place of each tensor."""
    if item is None or isinstance(item, Tensor):
        return None if item is None else name
    places = [f"{name}[{place}]" for place in range(len(item))]
    return trees.rebuild(item, sequence_names(name) if isinstance(item, Ragged) else places)


def assembled(names: Any, results: Mapping[str, Array]) -> Array | list[Array] | None:
    """One of the model's outputs, from its `output_names`."""
    if isinstance(names, Ragged):
        elements, shapes = (results[str(name)] for name in names)
        parts = np.split(elements, shapes.prod(1).cumsum())
        return [part.reshape(shape) for part, shape in zip(parts[:-1], shapes, strict=True)]
    if isinstance(names, list):
        return [results[name] for name in names]
    return None if names is None else results[names]
