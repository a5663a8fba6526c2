"""ONNX's element types and tensors as NumPy's."""

from __future__ import annotations

import math
import os

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from pir import dtypes
from pir.dtypes import Array, DType
from pir.errors import FormatError
from pirkit.formats.file_errors import UnknownTypeError
from pirkit.formats.limits import check_shape
from pirkit.formats.onnx_import.weight_files import WeightFiles
from pirkit.formats.onnx_packing import packed_size, unpacked

ELEMENT_TYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in dtypes.STORABLE}

_MAX_SPARSE_ELEMENTS = 2**28  # a sparse tensor is made dense, and its file's size says nothing about that


def element_type(code: int, what: str) -> DType:
    if code in ELEMENT_TYPES:
        return ELEMENT_TYPES[code]
    if code and code in TensorProto.DataType.values():
        raise UnknownTypeError(f"{what} has the element type {TensorProto.DataType.Name(code)}, which pirkit lacks")
    raise FormatError(f"{what} has no valid element type (its code is {code})")


def read_tensor(tensor: TensorProto, files: WeightFiles | None) -> Array:
    """The tensor's data, read-only, and copied no more than protobuf demands."""
    what = f"the tensor {tensor.name!r}" if tensor.name else "a tensor"
    dtype, shape = element_type(tensor.data_type, what), _checked_shape(tuple(tensor.dims), what)
    size = packed_size(math.prod(shape), dtype)
    data: bytes | memoryview
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_bytes(tensor, size, files, what)
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        try:
            array = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"{what} does not hold the data of {dtype}{list(shape)}: {error}") from None
        array.flags.writeable = False
        return array
    if len(data) != size:
        raise FormatError(f"{what} is {dtype}{list(shape)}, which takes {size} bytes, but holds {len(data)}")
    if dtypes.bits(dtype) < 8:
        return unpacked(np.frombuffer(data, np.uint8), math.prod(shape), dtype).reshape(shape)
    array = np.frombuffer(data, dtype) if np.little_endian else np.frombuffer(data, dtype).byteswap()
    return (array.view(np.uint8) != 0 if dtype == dtypes.BOOL else array).reshape(shape)


def read_in(tensor: TensorProto, files: WeightFiles | None) -> None:
    """Make a tensor of any element type hold the data that it has in a file."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    what, count = f"the tensor {tensor.name!r}", math.prod(tensor.dims)
    length = next((entry.value for entry in tensor.external_data if entry.key == "length"), "")
    size = int(length) if length.isdecimal() else packed_size(count, element_type(tensor.data_type, what))
    tensor.raw_data = bytes(_external_bytes(tensor, size, files, what))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def read_sparse_tensor(tensor: SparseTensorProto, files: WeightFiles | None) -> Array:
    what = f"the sparse tensor {tensor.values.name!r}"
    shape = _checked_shape(tuple(tensor.dims), what)
    if math.prod(shape) > _MAX_SPARSE_ELEMENTS:
        raise FormatError(f"{what} has the shape {list(shape)}, and the limit is {_MAX_SPARSE_ELEMENTS:,} elements")
    values, indices = read_tensor(tensor.values, files), read_tensor(tensor.indices, files)
    dense = np.zeros(shape, values.dtype)
    try:
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        dense[np.unravel_index(flat, shape)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise FormatError(f"{what} has indices that do not fit it: {error}") from None
    return dense


def _checked_shape(shape: tuple[int, ...], what: str) -> tuple[int, ...]:
    if any(size < 0 for size in shape):
        raise FormatError(f"{what} has a negative size: {list(shape)}")
    check_shape(shape, what)
    return shape


def _external_bytes(tensor: TensorProto, size: int, files: WeightFiles | None, what: str) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if files is None:
        raise FormatError(f"{what} is stored in the file {location!r}; load the model by its path, or with its data")
    try:
        file = files.opened(location, what)
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        available = os.fstat(file.fileno()).st_size
        if length != size or not 0 <= offset <= available - size:
            raise FormatError(
                f"{what} takes {size} bytes, but is stored as {length} from offset {offset} "
                f"of {location!r}, which has {available}"
            )
        file.seek(offset)
        data = np.empty(size, np.uint8).data  # NumPy asks for huge pages, which are quicker to fill
        return data[: file.readinto(data)].toreadonly()
    except FormatError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"{what} cannot be read from {location!r}: {error}") from None
