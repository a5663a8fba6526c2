"""Checking the options of an export against the program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from pir.composite import COMPOSITE_TABLE
from pir.errors import ArgumentError, did_you_mean
from pirkit.formats.onnx_export.forms import FORMS
from pirkit.formats.onnx_export.target import standard_op

_OPTIONS = ("target", "opset", "keep", "shape", "narrow", "allow_approximate", "metadata", "external_data")


def check_options(unknown: Iterable[str], shape: object, metadata: object, **switches: object) -> None:
    for name in unknown:
        hint = did_you_mean(name, _OPTIONS) or f"; it has {', '.join(_OPTIONS)}"
        raise ArgumentError(f"saving as ONNX has no option {name!r}{hint}")
    for name, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise ArgumentError(f"{name} must be True or False, but is {value!r}")
    if shape is not None and not isinstance(shape, Mapping):
        raise ArgumentError(f"shape must map the names of dims to sizes, but is {shape!r}")
    is_text = isinstance(metadata, Mapping) and all(isinstance(x, str) for pair in metadata.items() for x in pair)
    if metadata is not None and not is_text:
        raise ArgumentError(f"metadata must map strings to strings, but is {metadata!r}")


def whole_forms() -> dict[str, list[str]]:
    """For each composite that has any, the ONNX op types that it can stay whole as."""
    table = {name: [form.whole_as for form in forms if form.whole_as] for name, forms in FORMS.items()}
    return {name: list(dict.fromkeys(op_types)) for name, op_types in table.items() if op_types}


def kept_op_types(keep: Iterable[str]) -> dict[str, list[str]]:
    """For each name in `keep`, which is ONNX's or a composite's, the ONNX op types that it stands for."""
    table, found = whole_forms(), {}
    keep = keep.replace(",", " ").split() if isinstance(keep, str) else keep
    for name in keep if isinstance(keep, Iterable) else [keep]:
        if not isinstance(name, str):
            raise ArgumentError(f"keep must hold the names of ops, but holds {name!r}")
        if name in table or (not standard_op(name) and name.lower() in table):
            found[name] = table[name.lower()]
        elif op_type := standard_op(name):
            found[name] = [op_type]
        elif name in COMPOSITE_TABLE:
            raise ArgumentError(f"cannot keep {name}: ONNX has no op for it")
        else:
            known = [*table, *(op_type for op_types in table.values() for op_type in op_types)]
            raise ArgumentError(f"cannot keep {name!r}: no op has that name{did_you_mean(name, known)}")
    return found
