"""What an exported model may use: op types, an opset, and perhaps only 32-bit types."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from onnx import defs

from pir import dtypes
from pir.dtypes import DType
from pir.errors import ArgumentError, FormatError, did_you_mean
from pirkit.formats.detection import text_encoding

OpList: TypeAlias = "Iterable[str] | str | os.PathLike[str]"

OLDEST_OPSET = 7
DEFAULT_OPSET = 18

DTYPES_BY_SPELLING = {f"tensor({name})": dtype for name, dtype in dtypes.BY_NAME.items()}
DTYPES_BY_SPELLING |= {"tensor(float)": dtypes.FLOAT32, "tensor(double)": dtypes.FLOAT64}

_NARROWED: dict[DType, DType] = {dtypes.INT64: np.dtype("int32"), dtypes.FLOAT64: dtypes.FLOAT32}
_SEPARATORS = re.compile(r"""[\s,;"'\[\]\ufeff\u200b]+""")
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Target:
    ops: frozenset[str] | None = None
    """None allows every op of the opset."""
    opset: int = DEFAULT_OPSET
    narrow: bool = False
    kept: frozenset[str] | None = None
    """The op types that composites may stay whole as. None allows all that the target has."""

    def has(self, op_type: str) -> bool:
        return self.ops is None or op_type in self.ops

    def names(self, op_type: str) -> bool:
        """Whether the user asked for this op by name."""
        return op_type in (self.ops or ()) or op_type in (self.kept or ())

    def stored(self, dtype: DType) -> DType:
        """The dtype in which the model holds a value of `dtype`."""
        return _NARROWED.get(dtype, dtype) if self.narrow else dtype


class Lacking(Exception):
    """A form needs an ONNX op that cannot be used. The search catches it, and tries the next form."""

    def __init__(self, op_type: str, reason: str = "", *, about_dtype: bool = False, opset: int | None = None) -> None:
        self.op_type, self.about_dtype = op_type, about_dtype
        self.opset = opset
        """A later opset that has the op."""
        self.reason = reason
        """Empty if the op only has to be added to the target."""

    @property
    def is_addable(self) -> bool:
        return not self.reason


@functools.cache
def schema_of(op_type: str, opset: int) -> defs.OpSchema | None:
    schema = defs.get_schema(op_type, opset) if defs.has(op_type, opset) else None
    return None if schema is None or schema.deprecated else schema


def first_opset(op_type: str, oldest: int = OLDEST_OPSET) -> int | None:
    """The first opset from `oldest` on that has the op."""
    return next((opset for opset in range(oldest, defs.onnx_opset_version() + 1) if schema_of(op_type, opset)), None)


def checked_opset(opset: object) -> int:
    newest = defs.onnx_opset_version()
    if isinstance(opset, bool) or not isinstance(opset, int | np.integer) or not OLDEST_OPSET <= opset <= newest:
        raise ArgumentError(f"the opset must be from {OLDEST_OPSET} to {newest}, but is {opset!r}")
    return int(opset)


@functools.cache
def _standard_ops() -> dict[str, str]:
    return {schema.name.lower(): schema.name for schema in defs.get_all_schemas() if not schema.domain}


def standard_op(name: str) -> str | None:
    """ONNX's own spelling of an op type that is given in any letter case."""
    return name if name.isascii() and defs.has(name) else _standard_ops().get(name.lower())


def op_types(listed: OpList, also: Iterable[str] = ()) -> frozenset[str]:
    """The op types in a list, in a file, or in a text such as "Add, Mul". `also` holds the model's own op types."""
    lines, described = _lines_of(listed)
    custom = {name.lower(): name for name in also}
    found, unknown = set(), []
    for place, line in lines:
        for word in filter(None, _SEPARATORS.split(line.partition("#")[0])):
            name = re.sub(r"^(ai\.onnx(\.|::)|onnx::)", "", word)
            if op_type := standard_op(name) or custom.get(re.split(r"\.|::", name.lower())[-1]):
                found.add(op_type)
            elif not re.fullmatch(r"\w+(\.\w+)*(\.|::)[A-Za-z]\w*", name):  # an op of a domain that the model lacks
                unknown.append(f"{place}{word[:60]!r} is no ONNX op{did_you_mean(name, _standard_ops().values())}")
    if unknown:
        raise ArgumentError("\n".join(unknown[:10]))
    if not found:
        raise ArgumentError(f"{described} names no op")
    return frozenset(found)


def _lines_of(listed: OpList) -> tuple[list[tuple[str, str]], str]:
    """Each line with its place, for an error to begin with, and what to call the whole."""
    if isinstance(listed, os.PathLike) or (isinstance(listed, str) and _names_a_file(listed)):
        numbered = enumerate(_file_lines(Path(listed)), 1)
        return [(f"{listed}, line {number}: ", line) for number, line in numbered], f"the target {listed}"
    if isinstance(listed, str):
        listed = listed.splitlines()
    items = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"a target must be a list of ONNX op types or a file of them, but is {listed!r}")
    return [("", item) for item in items], "the target"


def _names_a_file(text: str) -> bool:
    return os.path.isfile(text) or bool(re.fullmatch(r"[^\n#]*([/\\][^\n#]*|\.[a-z]{1,5})", text))


def _file_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise FormatError(f"cannot read the target {path}: {error.strerror}") from None
    text = data.decode(text_encoding(data), errors="replace")  # a comment may be in any encoding
    if len(data) > _LARGEST_FILE or "\0" in text:
        raise FormatError(f"the target {path} must be a short text that lists ONNX op types")
    return text.replace("\x1a", "").splitlines()
