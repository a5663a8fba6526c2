"""Turning some of a program's inputs into constants."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pir import Program, insert_before
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import ArgumentError, did_you_mean
from pir.feed import bind_sizes, input_arrays
from pir.ops.operands import as_tensor
from pir.program import copy_program
from pir.types import TensorType


def check_are_inputs(constants: Iterable[str], inputs: Collection[str]) -> None:
    for name in constants:
        if name not in inputs:
            raise ArgumentError(f"constants: the model has no input {name!r}{did_you_mean(name, map(str, inputs))}")


def constant_arrays(constants: Mapping[str, Any], inputs: Mapping[str, TensorType]) -> tuple[dict[str, Array], Sizes]:
    """The constants as arrays of their inputs' types, and the sizes that they give to the symbols in those."""
    check_are_inputs(constants, inputs)
    types = {name: inputs[name] for name in constants}
    arrays = input_arrays(types, constants)
    return dict(zip(types, arrays, strict=True)), bind_sizes(types, [array.shape for array in arrays])


def with_constant_inputs(prog: Program, constants: Mapping[str, Any]) -> Program:
    """A copy without those inputs. The symbols in their shapes become fixed sizes everywhere."""
    arrays, sizes = constant_arrays(constants, {name: x.type for name, x in prog.inputs.items()})
    bound = copy_program(prog, prog.state, sizes)
    with insert_before(next(iter(bound.entry), bound.entry.terminator)):
        for name, array in arrays.items():
            bound.inputs[name].replace_uses(as_tensor(array).value)
    bound.remove_arguments(arrays)
    return bound
