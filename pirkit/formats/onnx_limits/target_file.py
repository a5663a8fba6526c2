"""A target as users write it: a list of op types, or a TOML file that adds limits."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from onnx import defs

from passes import Target
from pir import dtypes
from pir.errors import ArgumentError, FormatError, PirError, did_you_mean
from pirkit.formats.detection import text_encoding
from pirkit.formats.onnx_limits.op_limits import Limits
from pirkit.formats.onnx_schemas import DTYPES_BY_NAME, standard_op, standard_ops
from pirkit.formats.onnxruntime_ops import MS, SIGNATURES, definition_of, onnxruntime_op

OpList: TypeAlias = "Iterable[str] | str | os.PathLike[str]"

_SEPARATORS = re.compile(r"""[\s,;"'\[\]\ufeff\u200b]+""")
_STANDARD_DOMAIN = r"^(ai\.onnx(\.|::)|onnx::)"
_OF_A_DOMAIN = r"\w+(\.\w+)*(\.|::)[A-Za-z]\w*"
_KINDS: dict[str, type] = {"STRING": str, "INT": int}
_LARGEST_FILE = 1 << 20


class Description(NamedTuple):
    ops: frozenset[str] | None
    limits: dict[str, Limits]
    on_every_tensor: dict[str, Any]
    """`Target`'s dtypes, max_rank and static_shapes."""


def described(target: OpList, also: Collection[str] = ()) -> Description:
    """`also` holds the op types of the model's that the standard lacks."""
    if not isinstance(target, str | os.PathLike) or not os.fspath(target).lower().endswith(".toml"):
        return Description(op_types(target, also), {}, {})
    text = "".join(f"{line}\n" for line in _file_lines(Path(target)))
    try:
        return _from_table(tomllib.loads(text), also)
    except (tomllib.TOMLDecodeError, PirError) as error:
        raise FormatError(f"{os.fspath(target)}: {error}") from None


def _from_table(table: dict[str, Any], also: Collection[str]) -> Description:
    _check_keys(table, ("ops", "dtypes", "max_rank", "static_shapes", "limits"), "")
    if "ops" not in table:
        raise ArgumentError("ops must be a list of names, but is missing; it must stand above the first table")
    ops = op_types(_listed(table["ops"], str, "ops"), also, "ops: ")
    limits = {}
    for name, given in _table(table.get("limits", {}), "limits").items():
        op_type = op_type_of(name, also, "limits: ")
        if op_type not in ops:
            raise ArgumentError(f"limits.{name}: {op_type} is not among the ops")
        if op_type in limits:
            raise ArgumentError(f"limits.{name}: {op_type} has limits already")
        limits[op_type] = _limits(_table(given, f"limits.{name}"), op_type, f"limits.{name}.")
    on_every_tensor: dict[str, Any] = {key: table[key] for key in ("max_rank", "static_shapes") if key in table}
    on_every_tensor |= {"dtypes": _dtypes(table["dtypes"], "dtypes")} if "dtypes" in table else {}
    Target(None, **on_every_tensor)  # it checks them
    return Description(ops, limits, on_every_tensor)


def _limits(table: dict[str, Any], op_type: str, prefix: str) -> Limits:
    for key in table.keys() & {"ops", "max_rank", "static_shapes"}:
        raise ArgumentError(f"there is no key {prefix}{key}; the target's own {key} must stand above the first table")
    _check_keys(table, ("ranks", "dtypes", "constant", "attributes"), prefix)
    schemas: list[Any] = [schema for schema in defs.get_all_schemas_with_history() if schema.name == op_type]
    schemas += [definition_of(op_type)] if op_type in SIGNATURES else []
    attributes = _table(table.get("attributes", {}), f"{prefix}attributes")
    known = {name for schema in schemas for name in (*schema.attributes, *(x.name for x in schema.inputs))}
    _check_keys(attributes, known if schemas else attributes, f"{prefix}attributes.")
    constant = _listed(table.get("constant", []), int, f"{prefix}constant")
    if any(not 0 <= position < max((schema.max_input for schema in schemas), default=2**31) for position in constant):
        raise ArgumentError(
            f"{prefix}constant must hold positions, from 0, of inputs that {op_type} has, but is {constant}"
        )
    ranks = _listed(table["ranks"], int, f"{prefix}ranks") if "ranks" in table else None
    if ranks is not None and min(ranks, default=-1) < 0:
        raise ArgumentError(f"{prefix}ranks must hold numbers from 0 up, but is {ranks}")
    types = {name: each.type.name for schema in schemas for name, each in schema.attributes.items()}
    for name, allowed in attributes.items():
        kinds = _KINDS.get(types.get(name, "").removesuffix("S"), (int, float)) if schemas else (int, float, str)
        if not _listed(allowed, kinds, f"{prefix}attributes.{name}"):
            raise ArgumentError(f"{prefix}attributes.{name} must allow a value; leave it out to allow all")
    return Limits(
        None if ranks is None else frozenset(ranks),
        frozenset(_dtypes(table["dtypes"], f"{prefix}dtypes")) if "dtypes" in table else None,
        frozenset(constant),
        attributes,
    )


def _check_keys(table: Iterable[str], known: Collection[str], prefix: str) -> None:
    for key in table:
        if key not in known:
            hint = did_you_mean(key, known) or f"; the keys are {', '.join(sorted(known))}"
            raise ArgumentError(f"there is no key {prefix}{key}{hint}")


def _table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ArgumentError(f"{key} must be a table, but is {value!r}")
    return value


def _listed(value: Any, kinds: type | tuple[type, ...], key: str) -> list[Any]:
    if not isinstance(value, list) or any(isinstance(item, bool) or not isinstance(item, kinds) for item in value):
        what = {int: "whole numbers", str: "names", (int, float): "numbers"}.get(kinds, "allowed values")
        raise ArgumentError(f"{key} must be a list of {what}, but is {value!r}")
    return value


def _dtypes(names: Any, key: str) -> list[dtypes.DType]:
    if not _listed(names, str, key):
        raise ArgumentError(f"{key} must name a dtype; leave it out to allow all")
    for name in names:
        if name.lower() not in DTYPES_BY_NAME:
            raise ArgumentError(f"{key}: {name!r} is no dtype that pirkit has; those are {', '.join(dtypes.BY_NAME)}")
    return [DTYPES_BY_NAME[name.lower()] for name in names]


def op_types(listed: OpList, also: Collection[str] = (), prefix: str = "") -> frozenset[str]:
    """The op types in a list, in a file, or in a text such as "Add, Mul". `also` holds the model's own op types."""
    lines, title = _lines_of(listed)
    found, unknown = set(), []
    for place, line in lines:
        for word in filter(None, _SEPARATORS.split(line.partition("#")[0])):
            name = re.sub(_STANDARD_DOMAIN, "", word)
            if op_type := _op_type(word, also):
                found.add(op_type)
                # A node of onnxruntime's that has parts which pirkit does not read is an unknown op.
                found.update({op_type.removeprefix(MS)}.intersection(also))
            else:
                unknown.append(
                    f"{prefix}{place}{word[:60]!r} is no ONNX op{did_you_mean(name, standard_ops().values())}"
                )
    if any(re.match(r"\s*(ops|max_rank|dtypes)\s*=", line) for _, line in lines):
        raise ArgumentError(f"{title} looks like TOML, which is read only from a file whose name ends in .toml")
    if unknown:
        raise ArgumentError("\n".join(unknown[:10]))
    if not found:
        raise ArgumentError(f"{prefix}{title} names no op")
    return frozenset(found)


def op_type_of(name: object, also: Collection[str], prefix: str) -> str:
    """The op type that limits are given for."""
    if not isinstance(name, str) or not name or _SEPARATORS.search(name):
        raise ArgumentError(f"{prefix}each key must be one op type, but one is {name!r}")
    return min(op_types([name], also, prefix))


def _op_type(word: str, also: Iterable[str]) -> str | None:
    """An op of another domain that the model lacks keeps its domain: a user's composite may stand for it."""
    name, custom = re.sub(_STANDARD_DOMAIN, "", word), re.split(r"\.|::", word.lower())[-1]
    qualified = name.replace("::", ".") if re.fullmatch(_OF_A_DOMAIN, name) else None
    return standard_op(name) or onnxruntime_op(name) or next((x for x in also if x.lower() == custom), qualified)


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
