"""A Program pickles as what a .pir file holds: its text, its constants and its state.

The state is an object of its own in the pickle, so what shared it before shares it afterwards.
"""

from __future__ import annotations

import copyreg
from typing import Any

from pir.dtypes import Array
from pir.program import Program
from pir.state import State
from pir.text.parser import parse_with_constants
from pir.text.printer import program_text


def _reduce(prog: Program) -> tuple[Any, ...]:
    keys: dict[int, str] = {}
    constants: dict[str, Array] = {}

    def store(array: Array) -> str:
        key = keys.setdefault(id(array), str(len(keys)))
        constants[key] = array
        return key

    return restored_program, (program_text(prog, store), constants, prog.state, sorted(prog.initializers))


def restored_program(text: str, constants: dict[str, Array], state: State, initializers: list[str]) -> Program:
    prog = parse_with_constants(text, constants)
    prog._state, prog.initializers = state, set(initializers)
    return prog


copyreg.pickle(Program, _reduce)
