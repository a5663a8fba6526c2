"""The call of an op that is being checked, and the programs that hold it."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pir import PirError, Program, Tensor, dtypes, trees
from pir.attributes import Slot, map_nested
from pir.composite import composite_of
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.feed import as_array
from pir.rule_arguments import fill_slots
from pir.types import TensorType

Shapes = list[list[int | str]]
_Places = dict[str, list[tuple[int, int]]]
"""For each symbol, the (array, axis) pairs whose size it is."""


class Mismatch(PirError, AssertionError):
    """The op is not what its reference says."""


class Call:
    """An op and its arguments, with a `Slot` in place of each array."""

    def __init__(self, op: Callable[..., Any], arguments: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        self.op = op
        self.name: str = composite.name if (composite := composite_of(op)) else getattr(op, "__name__", repr(op))
        self.arrays: list[Array] = []
        arguments = [np.asarray(item) if isinstance(item, np.generic) else item for item in arguments]
        self._arguments, self._attributes = map_nested(self._slot, (arguments, attributes))

    def _slot(self, item: Any) -> Any:
        if not isinstance(item, np.ndarray) and not hasattr(item, "grad_fn"):
            return item
        self.arrays.append(as_array(item, None, f"op_check: array {len(self.arrays)}"))
        return Slot(len(self.arrays) - 1)

    def __str__(self) -> str:
        arguments, attributes = self._filled([TensorType(array.dtype, array.shape) for array in self.arrays])
        listed = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in attributes.items())]
        return f"{self.name}({', '.join(listed)})"

    def _filled(self, operands: Sequence[Any]) -> Any:
        return fill_slots((self._arguments, self._attributes), operands)

    def with_arrays(self, arrays: Sequence[Array]) -> Call:
        other = copy.copy(self)
        other.arrays = [np.asarray(array) for array in arrays]
        return other

    def in_float64(self) -> Call:
        return self.with_arrays([x.astype(np.float64) if x.dtype in dtypes.FLOATS else x for x in self.arrays])

    @property
    def feed(self) -> dict[str, Array]:
        return {f"x{position}": array for position, array in enumerate(self.arrays)}

    def expected(self, reference: Callable[..., Any], role: str = "reference") -> list[Array]:
        try:
            return self.evaluate(reference)
        except Exception as error:
            if any(array.dtype in dtypes.HALVES for array in self.arrays):  # which many NumPy and SciPy functions lack
                return self.in_float64().expected(reference, role)
            lines = [f"the {role} raised {type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
            raise ArgumentError("\n  ".join(lines)) from error

    def evaluate(self, reference: Callable[..., Any]) -> list[Array]:
        """What `reference` gives for copies of the arrays, or for PyTorch tensors if it needs those."""
        if _is_annotated_for_torch(reference):
            return self._evaluate(reference, _torch_tensor)
        try:
            return self._evaluate(reference, np.ndarray.copy)
        except Exception as on_arrays:
            if "torch" not in sys.modules:
                raise
            try:
                return self._evaluate(reference, _torch_tensor)
            except Exception as on_tensors:
                if str(on_tensors) != str(on_arrays):
                    on_arrays.add_note(f"on PyTorch tensors it raised {type(on_tensors).__name__}: {on_tensors}")
                raise on_arrays from None

    def _evaluate(self, reference: Callable[..., Any], convert: Callable[[Array], Any]) -> list[Array]:
        arguments, attributes = self._filled(list(map(convert, self.arrays)))
        with np.errstate(all="ignore"):
            returned = reference(*arguments, **attributes)
        results = trees.leaves(tuple(returned) if hasattr(returned, "n_fields") else returned)
        return [as_array(x, None, "its result") if hasattr(x, "grad_fn") else np.asarray(x) for x in results]

    def program(self, shapes: Shapes | None = None) -> Program:
        """A program that calls the op on its inputs, which have the arrays' shapes unless others are given."""
        with Program() as prog:
            declared = zip(self.feed.items(), shapes or [array.shape for array in self.arrays], strict=True)
            arguments, attributes = self._filled([prog.input(name, shape, x.dtype) for (name, x), shape in declared])
            results: list[Tensor] = trees.leaves(self.op(*arguments, **attributes))
            for position, result in enumerate(results):
                prog.output(f"y{position}", result)
        return prog

    def symbolic_shapes(self) -> Shapes | None:
        """Shapes with a symbol wherever the rule takes one, if anywhere. Size 1 stays, since it broadcasts."""
        places = [(i, axis) for i, x in enumerate(self.arrays) for axis, size in enumerate(x.shape) if size != 1]
        by_size: _Places = {}
        for i, axis in places:
            by_size.setdefault(f"n{self.arrays[i].shape[axis]}", []).append((i, axis))
        if places and self._traces(by_size):
            return self._shapes(by_size)
        for candidates in (by_size, {f"n{i}_{axis}": [(i, axis)] for i, axis in places}):
            taken: _Places = {}
            for symbol, group in candidates.items():
                if self._traces({**taken, symbol: group}):
                    taken[symbol] = group
            if taken:
                return self._shapes(taken)
        return None

    def separate_shapes(self, shapes: Shapes) -> Shapes | None:
        """`shapes`, with no symbol twice in one array; None if that changes nothing, or the op refuses it."""
        groups: _Places = {}
        for i, shape in enumerate(shapes):
            for axis, dim in enumerate(shape):
                if isinstance(dim, str):
                    groups.setdefault(dim + "_" * shape[:axis].count(dim), []).append((i, axis))
        separate = self._shapes(groups)
        return separate if separate != shapes and self._traces(groups) else None

    def _shapes(self, symbols: _Places) -> Shapes:
        shapes: Shapes = [list(array.shape) for array in self.arrays]
        for symbol, group in symbols.items():
            for i, axis in group:
                shapes[i][axis] = symbol
        return shapes

    def _traces(self, symbols: _Places) -> bool:
        try:
            self.program(self._shapes(symbols))
        except PirError:
            return False
        return True

    def grown(self, shapes: Shapes) -> list[Call]:
        """For each symbol, the call with that size larger by one. New elements lie between old ones."""
        symbols = dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str))
        calls = []
        for symbol in symbols:
            if all(shape.count(symbol) < 2 for shape in shapes):  # a square matrix would turn singular
                axes = [shape.index(symbol) if symbol in shape else None for shape in shapes]
                calls.append(self.with_arrays(list(map(_grown, self.arrays, axes))))
        return calls


def _is_annotated_for_torch(function: Callable[..., Any]) -> bool:
    """A function that calls only methods, such as `x.var()`, would run on arrays too, and mean something else."""
    annotations = getattr(function, "__annotations__", {})
    return any("torch.Tensor" in str(kind) for name, kind in annotations.items() if name != "return")


def _torch_tensor(array: Array) -> Any:
    import torch

    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def _grown(array: Array, axis: int | None) -> Array:
    if axis is None or not array.size:
        return array
    first, last = array.take([0], axis), array.take([-1], axis)
    with np.errstate(all="ignore"):
        extra = (first * 0.375 + last * 0.625).astype(array.dtype) if array.dtype in dtypes.FLOATS else last
    return np.concatenate([array, extra], axis)
