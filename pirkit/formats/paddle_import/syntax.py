"""model.json as plain records, checked for all that can be checked without knowing what the ops mean.

An in-place op writes to its operand, and later ops may read either id. So such a result takes its operand's id
here, and an id names a variable.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pir import dtypes
from pir.dtypes import DType
from pir.errors import FormatError, UnsupportedError
from pirkit.formats.file_errors import accessing
from pirkit.formats.limits import MAX_NESTING, MAX_NODES, check_shape

ABSENT = 0
NEWEST_VERSION = 4
MAX_FILE_BYTES = 2**30

_ELEMENTS = {
    "0.t_bool": "bool", "0.t_i8": "int8", "0.t_ui8": "uint8", "0.t_i16": "int16", "0.t_i32": "int32",
    "0.t_i64": "int64", "0.t_f16": "float16", "0.t_bf16": "bfloat16", "0.t_f32": "float32", "0.t_f64": "float64",
}  # fmt: skip
_ATTRIBUTE_TYPES: dict[str, tuple[type, ...]] = {
    "0.a_bool": (bool,), "0.a_i32": (int,), "0.a_i64": (int,), "0.a_f32": (float, int), "0.a_f64": (float, int),
    "0.a_str": (str,),
}  # fmt: skip
_DIALECTS = {"0": "builtin.", "1": "", "2": "cf."}
# For each result that is written in place, the operand that it overwrites. By default the first overwrites the first.
_OVERWRITTEN: dict[str, dict[int, int]] = {
    "assign_out_": {0: 1},
    "batch_norm_": {1: 1, 2: 2},
    "sync_batch_norm_": {1: 1, 2: 2},
    "rnn_": {},
    "share_data_": {},
}


class Declared(NamedTuple):
    """What the file says of a value. Paddle's inference is not always right, so few ops rely on it."""

    element: str = ""
    shape: tuple[int, ...] = ()
    """Negative where dynamic. For a tensor array, the shape of one element."""
    length: int = 0
    """Of a list of tensors."""

    def dtype(self, what: str) -> DType:
        if self.element not in _ELEMENTS:
            raise UnsupportedError(f"{what} has the element type {self.element!r}, which is not supported")
        return dtypes.BY_NAME[_ELEMENTS[self.element]]


class Parameter(NamedTuple):
    name: str
    variable: int
    declared: Declared
    is_stored: bool
    trainable: bool


@dataclass
class Op:
    name: str
    """Without the underscore of an in-place op."""
    label: str
    operands: list[int]
    results: list[int]
    declared: list[Declared]
    attributes: dict[str, Any]
    regions: list[Region]


@dataclass
class Region:
    arguments: list[int] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    """The outer variables that it writes in place."""

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


class Model:
    def __init__(self, program: Mapping[str, Any]) -> None:
        self.parameters: list[Parameter] = []
        self.read: set[int] = set()
        """The variables that something reads."""
        self.op_count = 0
        self._variables: dict[int, int] = {}
        self._depths: dict[int, int] = {}
        """For each variable in scope, how deep the region that defines it is."""
        (region,) = program["regions"]
        self.main = self._region(region, 0)

    def _region(self, source: Mapping[str, Any], depth: int) -> Region:
        if depth > MAX_NESTING:
            raise FormatError(f"ifs and whiles are nested more than {MAX_NESTING} deep")
        (block,) = source["blocks"]
        self.op_count += len(block["ops"])
        if self.op_count > MAX_NODES:
            raise FormatError(f"the model has more than {MAX_NODES:,} ops")
        outer_count = len(self._depths)
        region = Region([self._define(argument["#"], depth) for argument in block["args"]])
        for entry in block["ops"]:
            if entry["#"] == "p":
                self._parameter(entry, depth)
            elif entry["#"] == "2.yield":
                region.results = self._operands(entry)
            else:
                op = self._op(entry, depth)
                region.ops.append(op)
                written = set(op.results).union(*(inner.written for inner in op.regions))
                region.written |= {variable for variable in written if self._depths[variable] < depth}
        while len(self._depths) > outer_count:
            self._depths.popitem()
        return region

    def _parameter(self, entry: Mapping[str, Any], depth: int) -> None:
        name, (persistable, _, trainable) = _checked(entry["A"][3], str), entry["OA"]
        if depth:
            raise FormatError(f"the parameter {name!r} is declared inside an if or a while")
        declared = _declared(entry["O"]["TT"], f"the parameter {name!r}")
        variable = self._define(entry["O"]["%"], depth)
        self.parameters.append(Parameter(name, variable, declared, bool(persistable), bool(trainable)))

    def _op(self, entry: Mapping[str, Any], depth: int) -> Op:
        dialect, _, name = entry["#"].partition(".")
        name = _DIALECTS.get(dialect, f"{dialect}.") + name
        attributes = {each["N"]: _attribute(each["AT"]) for each in entry["A"]}
        operands = self._operands(entry)
        regions = [self._region(region, depth + 1) for region in entry.get("regions", ())]
        overwritten = _OVERWRITTEN.get(name, {0: 0}) if name.endswith("_") else {}
        results = [
            self._define(result["%"], depth, operands[overwritten[place]] if place in overwritten else ABSENT)
            for place, result in enumerate(entry["O"])
        ]
        label = f"{attributes.get('struct_name', '')}{name}" + (f" %{entry['O'][0]['%']}" if results else "")
        declared = [_declared(result.get("TT"), f"a result of {label}") for result in entry["O"]]
        return Op(name.removesuffix("_"), label, operands, results, declared, attributes, regions)

    def _operands(self, entry: Mapping[str, Any]) -> list[int]:
        variables = []
        for number in (operand["%"] for operand in entry["I"]):
            if number != ABSENT and self._variables.get(number) not in self._depths:
                raise FormatError(f"{entry['#']} reads %{number}, which nothing before it defines")
            variables.append(self._variables.get(number, ABSENT))
        self.read.update(variables)
        return variables

    def _define(self, number: int, depth: int, overwrites: int = ABSENT) -> int:
        if _checked(number, int) in self._variables:
            raise FormatError(f"%{number} is defined twice")
        variable = overwrites or number
        if number != ABSENT:
            self._variables[number] = variable
        self._depths.setdefault(variable, depth)
        return variable


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
    return value


def _declared(source: Mapping[str, Any] | None, what: str) -> Declared:
    if source and source["#"] == "0.t_vec":
        return Declared(length=len(source["D"]))
    if not source or source["#"] not in ("0.t_dtensor", "1.t_dense_tensor_array"):
        return Declared()
    shape = tuple(_checked(size, int) for size in source["D"][1])
    check_shape(tuple(max(size, 0) for size in shape), what)
    return Declared(_checked(source["D"][0]["#"], str), shape)


def _attribute(source: Mapping[str, Any]) -> Any:
    if "VD" in source:
        return float(source["VD"])
    if source["#"] == "0.a_array":
        return [_attribute(item) for item in source["D"]]
    if source["#"] == "1.a_intarray":
        return [_checked(item, int) for item in source["D"]]
    if source["#"] in _ATTRIBUTE_TYPES:
        return _checked(source["D"], *_ATTRIBUTE_TYPES[source["#"]])
    if source["#"] == "1.a_scalar":  # its dtype, then its value
        return source["D"][1]
    return source.get("D")


def parse_model(path: Path) -> Model:
    with accessing(path, "read"):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"the file is larger than {MAX_FILE_BYTES:,} bytes, the limit for a model's ops")
        content = path.read_bytes()
    try:
        document = json.loads(content)
    except RecursionError:
        raise FormatError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"it is truncated, or not valid JSON: {error}") from None
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise FormatError("it is JSON, but not a model that paddle.jit.save wrote")
    try:
        if _checked(header["version"], int) > NEWEST_VERSION:
            raise UnsupportedError(f"it has format version {header['version']}; the newest known is {NEWEST_VERSION}")
        return Model(document["program"])
    except FormatError:
        raise
    except KeyError as error:
        raise FormatError(f"it is corrupt: an entry lacks the field {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(f"it is corrupt: an entry has the wrong form ({error})") from None
