"""The .pir file: safetensors, with the program's text in the metadata. docs/file-format.md specifies it."""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from safetensors import SafetensorError, safe_open

from pir import Program, dtypes, verify
from pir.dtypes import Array, DType
from pir.errors import FormatError, PirError, UnsupportedError
from pir.state import State
from pir.text.parser import parse_with_constants
from pir.text.printer import program_text
from pir.types import TensorType
from pirkit.formats.atomic import replacing
from pirkit.formats.file_errors import accessing
from pirkit.launch import has_other_ranks

FORMAT_VERSION = 2
"""It added the narrow dtypes. A program without them is written as version 1, which older releases read."""

_BLOCK_BYTES = 1 << 20
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CONSTANT_PREFIX = "pir.constant."
_DTYPE_CODES = {dtype: f"{dtype.kind.upper()}{8 * dtype.itemsize}" for dtype in dtypes.NUMBERS}
_DTYPE_CODES |= {dtypes.BOOL: "BOOL", dtypes.BFLOAT16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}
_DTYPE_CODES |= dict.fromkeys(dtypes.NARROW, "U8")  # safetensors lacks most of them; the text has the true dtype
_NARROW_TYPE = re.compile(rf"\b({'|'.join(dtype.name for dtype in dtypes.NARROW)})\b")


class _OnOtherRanks(Protocol):
    """A Remainder that needs other ranks, which must all save together."""

    def saving(self, path: Path) -> AbstractContextManager[bool]: ...


def write_pir(prog: Program, path: Path) -> None:
    verify(prog)  # a file that will not open must not replace one that does
    state = prog.state.copy()
    random_step, declared = str(state.step), {**prog.parameters, **prog.buffers}
    names = {_state_key(name): name for name in declared}
    constant_keys: dict[int, str] = {}
    constants: dict[str, Array] = {}

    def store(array: Array) -> str:
        key = constant_keys.setdefault(id(array), f"{_CONSTANT_PREFIX}{len(constant_keys)}")
        constants[key] = array
        return key

    def tensor(key: str) -> Array:
        """Sharded state is put together anew each time, so that only one entry is ever whole."""
        return state[names[key]] if key in names else constants[key]

    text = program_text(prog, store)
    types = {key: declared[name].type for key, name in names.items()}
    types |= {key: TensorType(array.dtype, array.shape) for key, array in constants.items()}
    order = sorted(types, key=lambda key: -types[key].dtype.itemsize)  # which aligns every tensor
    with _saving(state, path) as is_writer:
        checksums = {
            "program": _program_checksum(text, random_step),
            "tensors": {key: block_checksums(tensor(key)) for key in types},
        }
        marks = {"initializers": json.dumps(sorted(prog.initializers))} if prog.initializers else {}
        checksums |= {key: zlib.crc32(listed.encode()) for key, listed in marks.items()}
        metadata = {
            "format": "pir",
            "format_version": str(FORMAT_VERSION if _NARROW_TYPE.search(text) else 1),
            "program": text,
            "random_step": random_step,
            "checksums": json.dumps(checksums, separators=(",", ":")),
            **marks,
        }
        if is_writer:
            _write_safetensors({key: types[key] for key in order}, map(tensor, order), metadata, path)
        else:
            for key in order:  # the writer needs this rank's part of each
                tensor(key)


def _saving(state: State, path: Path) -> AbstractContextManager[bool]:
    """Whether this process is to write `path`. If not, it must still read each entry whenever the writer does."""
    sharded = [rest for _, rest in map(state.held, state) if rest is not None and rest.needs_other_ranks]
    return cast(_OnOtherRanks, sharded[0]).saving(path) if sharded and has_other_ranks() else nullcontext(True)


def _write_safetensors(
    types: Mapping[str, TensorType], arrays: Iterable[Array], metadata: Mapping[str, str], path: Path
) -> None:
    """The library's writer would order the metadata at random, and ignore the umask and the old file's mode."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, tensor in types.items():
        start, end = end, end + int(tensor.size) * tensor.dtype.itemsize
        entries[key] = {"dtype": _DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise UnsupportedError(f"cannot write {path}: the program's text is over the format's limit of 100 MB")
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for array in arrays:
            file.write(_bytes_of(array))


def read_pir(path: Path) -> Program:
    """One rank of several leaves the state in the file, until it knows which part of it is its own."""
    if has_other_ranks():
        source = InFile(path)
        prog = source.program()
        prog.state.hold(dict.fromkeys(prog.state, (None, source)))
        return prog
    # Mapping the file would hold all of it in memory beside its copy.
    with _reading(path), safe_open(path, "numpy", backend="pread") as file:
        reader = _Reader(file)
        prog = reader.program()
        for name, value in {**prog.parameters, **prog.buffers}.items():
            prog.state.declare(name, value.type, reader.state(name))
        return prog


class InFile:
    """The Remainder of state that is not read yet. It keeps the file open, so a later save does not change it."""

    needs_other_ranks = False

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path):
            self._reader = _Reader(safe_open(path, "numpy", backend="mmap"))  # reads only the pages of a slice

    def program(self) -> Program:
        with _reading(self._path):
            return self._reader.program()

    def checksums(self, name: str) -> list[int]:
        return self._reader.state_checksums(name)

    def whole(self, name: str, held: Array | None) -> Array:
        with _reading(self._path):
            return self._reader.state(name)

    def part(self, name: str, index: Sequence[slice]) -> Array:
        cut = [axis for axis, span in enumerate(index) if span != slice(None)]
        if not cut:
            return self.whole(name, None)
        axis = cut[0]
        with _reading(self._path):
            band = self._reader.state_slice(name, axis, index[axis].start, index[axis].stop)
        return band[(*index[:axis], slice(None), *index[axis + 1 :])].copy() if len(cut) > 1 else band


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes a FormatError that names it."""
    try:
        with accessing(path, "read"):
            yield
    except SafetensorError as error:
        raise FormatError(f"{path}: the file is truncated or corrupt ({error})") from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


class _Reader:
    """Reads a .pir file piece by piece, checking each piece against its checksum."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._narrow: dict[str, DType] = {}
        """The dtype of each piece of state that the file holds as bytes."""
        metadata = file.metadata() or {}
        _check_version(metadata)
        try:
            self._text, self._random_step = metadata["program"], int(metadata["random_step"])
            checksums = json.loads(metadata["checksums"])
            self._checksums = {key: list(blocks) for key, blocks in checksums["tensors"].items()}
            intact = checksums["program"] == _program_checksum(self._text, metadata["random_step"])
            listed = metadata.get("initializers", "")
            intact &= checksums.get("initializers", 0) == zlib.crc32(listed.encode())
            self._initializers = set(json.loads(listed or "[]"))
        except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
            raise FormatError("the file is corrupt: its metadata is incomplete or malformed") from None
        if not intact:
            raise FormatError("the file is corrupt: the program's text does not match its checksum")
        if odd := self._checksums.keys() ^ set(file.keys()):
            raise FormatError(f"the file is corrupt: tensor {min(odd)!r} or its checksum is missing")

    def program(self) -> Program:
        """The program, with its constants and random stream, but no data for parameters and buffers."""
        constants = {key: self._tensor(key) for key in self._checksums if key.startswith(_CONSTANT_PREFIX)}
        try:
            prog = parse_with_constants(self._text, constants)
        except PirError as error:
            raise FormatError(f"in the program's text, {error}") from None
        prog.state.restart_random(prog.seed, self._random_step)
        prog.initializers = self._initializers & {*prog.parameters, *prog.buffers}
        for name, value in {**prog.parameters, **prog.buffers}.items():
            key = _state_key(name)
            if value.dtype in dtypes.NARROW and key in self._checksums and self._type(key).dtype == np.uint8:
                self._narrow[key] = value.dtype
            if (found := self._type(key) if key in self._checksums else "no data") != value.type:
                raise FormatError(f"the program declares {name!r} as {value.type}, but the file holds {found} for it")
        return prog

    def state(self, name: str) -> Array:
        """The data of a parameter or buffer."""
        return self._tensor(_state_key(name))

    def state_checksums(self, name: str) -> list[int]:
        return self._checksums[_state_key(name)]

    def state_slice(self, name: str, axis: int, start: int, stop: int) -> Array:
        """Positions `start` to `stop` along `axis` of a parameter or buffer, holding one block of the rest at most."""
        key = _state_key(name)
        whole = self._type(key)
        wanted = [slice(0, size) for size in whole.shape]
        wanted[axis] = slice(*slice(start, stop).indices(whole.shape[axis]))
        part = np.empty([max(span.stop - span.start, 0) for span in wanted], whole.dtype)
        if part.size == 0:
            return part
        rows, count = wanted[0], _rows_per_block(whole)
        for first in range(rows.start // count * count, rows.stop, count):
            block = self._file.get_slice(key)[first : min(first + count, whole.shape[0])].view(whole.dtype)
            self._check(key, block, self._checksums[key][first // count :][:1])
            low, high = max(first, rows.start), min(first + count, rows.stop)
            part[low - rows.start : high - rows.start] = block[(slice(low - first, high - first), *wanted[1:])]
        return part

    def _type(self, key: str) -> TensorType:
        entry = self._file.get_slice(key)
        if entry.get_dtype() not in _DTYPES:
            raise FormatError(f"tensor {key!r} has the dtype {entry.get_dtype()}, which pirkit lacks")
        return TensorType(self._narrow.get(key, _DTYPES[entry.get_dtype()]), tuple(entry.get_shape()))

    def _tensor(self, key: str) -> Array:
        tensor_type = self._type(key)
        try:
            array = self._file.get_tensor(key).view(tensor_type.dtype)
        except (ValueError, OverflowError):
            raise FormatError(f"tensor {key!r} is {tensor_type}, which no array can be") from None
        self._check(key, array, self._checksums[key])
        return array

    def _check(self, key: str, array: Array, checksums: list[int]) -> None:
        if block_checksums(array) != checksums:
            raise FormatError(f"the file is corrupt: tensor {key!r} does not match its checksum")
        if array.dtype == dtypes.BOOL and array.view(np.uint8).max(initial=0) > 1:
            raise FormatError(f"tensor {key!r} is bool, but holds bytes other than 0 and 1")


def _check_version(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "pir":
        raise FormatError("not a .pir file: it is a safetensors file with no program in it")
    version = metadata.get("format_version", "")
    if version.isascii() and version.isdigit() and int(version[:9]) > FORMAT_VERSION:
        raise FormatError(
            f"the file has format version {version[:20]}, newer than the {FORMAT_VERSION} that this pirkit reads; "
            "upgrade pirkit"
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise FormatError(f"the file is corrupt: its format version is {version[:20]!r}")


def _state_key(name: str) -> str:
    """State keeps its own name, for other safetensors tools, unless that is reserved or cannot be stored."""
    plain = name.isprintable() and name != "__metadata__" and not name.startswith("pir.")
    return name if plain else f"pir.state.{json.dumps(name)}"


def _program_checksum(text: str, random_step: str) -> int:
    return zlib.crc32(f"{random_step}\n{text}".encode())


def _rows_per_block(tensor: TensorType) -> int:
    return max(1, _BLOCK_BYTES // (math.prod(tensor.shape[1:]) * tensor.dtype.itemsize))


def block_checksums(array: Array) -> list[int]:
    """One for each block of whole rows, so that a slice can be checked without reading the rest."""
    if array.size == 0:
        return []
    rows = np.atleast_1d(array)
    count = _rows_per_block(TensorType(rows.dtype, rows.shape))
    return [zlib.crc32(_bytes_of(rows[first : first + count])) for first in range(0, len(rows), count)]


def _bytes_of(array: Array) -> memoryview:
    return np.ravel(array).view(np.uint8).data
