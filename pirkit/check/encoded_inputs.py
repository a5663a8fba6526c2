"""Inputs that are no tensors of numbers, as tensors that a check can generate and save.

A sequence is its tensors, stacked. An optional is its content. Strings are drawn from the models' own words;
their type says int64, since it serves only to choose their shape.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto

from pir import dtypes
from pir.dtypes import Array
from pir.types import TensorType
from pirkit.check.onnx_file import OnnxFile
from pirkit.formats.dynamic_dims import declared_dim
from pirkit.formats.onnx_import.inputs import declared_shape, input_dtype
from pirkit.formats.onnx_import.ranks import tensor_type_in

_OTHER_WORDS = ("1", "-25", "0.5", "word", "Two words", "", "été")
"""The first `feeds.NUMERALS` are numerals."""


def has_strings(value: ValueInfoProto) -> bool:
    return tensor_type_in(value.type).elem_type == TensorProto.STRING


def encoded_type(value: ValueInfoProto) -> TensorType:
    member = tensor_type_in(value.type)
    content = ValueInfoProto(name=value.name, type=TypeProto(tensor_type=member)) if member.elem_type else value
    shape = declared_shape(member, value.name)
    if "sequence_type" in (value.type.WhichOneof("value"), value.type.optional_type.elem_type.WhichOneof("value")):
        shape = (declared_dim(f"{value.name}_length", value.name, 0), *shape)
    return TensorType(dtypes.INT64 if has_strings(value) else input_dtype(content), shape)


def vocabulary(files: Iterable[OnnxFile]) -> Array:
    found = [word.encode() for word in _OTHER_WORDS]
    for file in files:
        attributes = [each for node in file.nodes() for each in node.attribute]
        tensors = [*file.model.graph.initializer, *(each.t for each in attributes)]
        found += [word for each in attributes for word in (each.s, *each.strings)]
        found += [word for tensor in tensors for word in tensor.string_data]
    return np.array([word.decode(errors="replace") for word in dict.fromkeys(found)], object)
