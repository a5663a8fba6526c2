"""A model's dynamic dims, and the sizes that a user gives them by name."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from passes.legalize.built_in import retrace
from passes.rewrites import REWRITES
from pir import Block, Program, dims
from pir.dims import Dim, Sizes, SymDim
from pir.errors import ArgumentError, PirError, did_you_mean
from pir.primitive import PRIMITIVE_TABLE, requirements
from pir.program import copy_program
from pir.rewrite import FOLD_CONSTANTS, Driver, uniform_value
from pir.state import State
from pir.types import TensorType

_ANONYMOUS = ("", "?", "*", "-1", "None", "unk")
_ARITHMETIC: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg,
    "floor": math.floor, "ceiling": math.ceil, "ceil": math.ceil, "max": max, "min": min,
}  # fmt: skip


def declared_dim(size: int | str | None, input_name: str, axis: int) -> Dim:
    """A size as an ONNX input declares it: a number, a name or neither. One without a real name is unlike any other."""
    if isinstance(size, int) and size >= 0:
        return size
    name = size if isinstance(size, str) and size not in _ANONYMOUS else f"{input_name}_{axis}"
    return dims.symbol(f"_{name}" if name.startswith("$") else name)


def dynamic_dims(inputs: Iterable[TensorType]) -> dict[str, SymDim]:
    """The symbols in these inputs' shapes, by name, in the order in which they first occur."""
    symbols = (symbol for each in inputs for dim in each.shape for symbol in sorted(dims.symbols(dim), key=str))
    return {str(symbol.name): symbol for symbol in symbols}


def sizes_by_symbol(sizes: Mapping[str, int], inputs: Iterable[TensorType]) -> Sizes:
    """`sizes` with each name replaced by the dynamic dim of these inputs that has it.

    A dim whose name is a formula of those, as exporters write `past + 1`, gets its size too.
    """
    symbols = dynamic_dims(inputs)
    for name, size in sizes.items():
        if name not in symbols:
            hint = did_you_mean(name, symbols) or f"; it has {', '.join(map(repr, symbols)) or 'none'}"
            raise ArgumentError(f"the model has no dynamic size {name!r}{hint}")
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
            raise ArgumentError(f"the size of {name} must be a whole number from 0 up, but is {size!r}")
    given = {name: int(size) for name, size in sizes.items()}
    found = {name: _size_by_formula(name, given) for name in symbols if given} | given
    return {symbols[name]: size for name, size in found.items() if size is not None}


def _size_by_formula(name: str, sizes: Mapping[str, int]) -> int | None:
    def value(term: ast.expr) -> Fraction:
        match term:
            case ast.Name(id=symbol):
                return Fraction(sizes[symbol])
            case ast.Constant(value=int(number)):
                return Fraction(number)
            case ast.BinOp(left, op, right):
                return Fraction(_ARITHMETIC[type(op)](value(left), value(right)))
            case ast.UnaryOp(op, operand):
                return Fraction(_ARITHMETIC[type(op)](value(operand)))
            case ast.Call(ast.Name(id=function), arguments):
                return Fraction(_ARITHMETIC[function.lower()](*map(value, arguments)))
        raise ValueError

    try:
        formula = ast.parse(name.strip(), mode="eval").body
        size = value(formula)
    except (SyntaxError, ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError):
        return None  # an ordinary name, or a formula of sizes that are not all given
    return int(size) if size >= 0 and size.denominator == 1 and not isinstance(formula, ast.Constant) else None


def with_fixed_sizes(prog: Program, given: Mapping[str, int]) -> Program:
    """A copy with these dynamic dims fixed, and the sizes that it read from them. Raises if they do not fit it."""
    sizes: dict[SymDim, Dim] = dict(sizes_by_symbol(given, (value.type for value in prog.inputs.values())))
    prog = _with_sizes(prog, prog.state.copy(), sizes)
    while sizes:
        Driver([REWRITES["dim_value"], FOLD_CONSTANTS]).run(prog.entry.ops)
        _check_sizes(prog.entry)
        readers = [(op, uniform_value(op.operands[0])) for op in prog.entry if op.name == "read_dim"]
        sizes = {op.defines[0]: int(size) for op, size in readers if size is not None and size >= 0}
        for op, _ in readers:
            if op.defines[0] in sizes:
                op.erase()
        prog = _with_sizes(prog, prog.state, sizes) if sizes else prog
    return prog


def _with_sizes(prog: Program, state: State, sizes: Mapping[SymDim, Dim]) -> Program:
    copy = copy_program(prog, state, sizes)
    if sizes:
        retrace(prog.entry, copy.entry)
    return copy


def _check_sizes(block: Block) -> None:
    """Not in regions, which may never run."""
    for op in block:
        try:
            if op.body:
                _check_sizes(op.body.block)
            elif op.name in PRIMITIVE_TABLE:
                requirements(op)
        except PirError as error:
            raise error.at(op.location) from None
