"""Guards for a rule that has no source, as at Python's prompt, from the names in its bytecode."""

from __future__ import annotations

import builtins
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pir.attributes import is_plain, nested_items
from pir.composite import COMPOSITE_TABLE, RuleCall
from pirkit.capture.breaks import OWN_PACKAGES
from pirkit.capture.guards import Guards

_PURE_MODULES = OWN_PACKAGES | {"math"}
_PURE_BUILT_INS = frozenset(
    "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round slice "  # noqa: SIM905
    "sorted str sum tuple zip AssertionError TypeError ValueError".split()
)
_EFFECTS = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"})


def guard_named_reads(guards: Guards, call: RuleCall) -> bool:
    """Whether the guards now cover the rule: it names only constants, pirkit, `math`, and functions of that kind."""
    pending = [call.composite.rule, call.composite.vjp, *nested_items(call.arguments)]
    seen: set[int] = set()
    while pending:
        item = pending.pop()
        if type(item) is tuple:
            pending += item
        elif isinstance(item, FunctionType) and id(item) not in seen:
            seen.add(id(item))
            if (named := _named_by(item, guards)) is None:
                return False
            pending += named
        elif not isinstance(item, FunctionType) and not _is_constant(item):
            return False
    return True


def _is_constant(item: Any) -> bool:
    if isinstance(item, type):
        return item.__module__ == "builtins" or issubclass(item, np.generic)
    return item.__name__.partition(".")[0] in _PURE_MODULES if isinstance(item, ModuleType) else is_plain(item)


def _named_by(function: FunctionType, guards: Guards) -> list[Any] | None:
    """What a function can reach, each behind a guard. None if it may do more than compute."""
    if composite := COMPOSITE_TABLE.get(getattr(function, "op_name", "")):
        return [] if composite.is_built_in else [composite.rule, composite.vjp]
    if function.__globals__.get("__name__", "").partition(".")[0] in OWN_PACKAGES:
        return [getattr(function, "__wrapped__", None)]
    instructions = list(_instructions(function.__code__))
    if any(each.opname in _EFFECTS for each in instructions):
        return None
    named = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        guards.add((id(function), name), functools.partial(getattr, function, name))
    for name in {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}:
        guards.add_entry(function.__globals__, name)
        if name in function.__globals__:
            named.append(function.__globals__[name])
        elif name not in _PURE_BUILT_INS and hasattr(builtins, name):
            return None
    for cell in function.__closure__ or ():
        guards.add(id(cell), functools.partial(getattr, cell, "cell_contents"))
        named.append(cell.cell_contents)
    return named


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
