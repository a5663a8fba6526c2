"""Turning some of a program's inputs into constants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pir import Program, insert_before
from pir.errors import ArgumentError, did_you_mean
from pir.feed import bind_sizes, input_arrays
from pir.ops.operands import as_tensor
from pir.program import copy_program


def with_constant_inputs(prog: Program, constants: Mapping[str, Any]) -> Program:
    """A copy without those inputs. The symbols in their shapes become fixed sizes everywhere."""
    for name in constants:
        if name not in prog.inputs:
            raise ArgumentError(f"constants: the model has no input {name!r}{did_you_mean(name, prog.inputs)}")
    types = {name: prog.inputs[name].type for name in constants}
    arrays = input_arrays(types, constants)
    bound = copy_program(prog, prog.state, bind_sizes(types, [array.shape for array in arrays]))
    with insert_before(next(iter(bound.entry), bound.entry.terminator)):
        for name, array in zip(types, arrays, strict=True):
            bound.inputs[name].replace_uses(as_tensor(array).value)
    bound.remove_arguments(types)
    return bound
