"""The table of ops, and what a converter is told about the call that it imports.

A converter takes a `Call` and then the op's arguments, in the order of its schema and with the defaults filled in.
Tensors come as Tensors, sizes as dims, and any other number that is not known yet as a 0-d Tensor. The importer casts
what it returns to the dtypes that PyTorch gives, so no converter repeats PyTorch's rules of promotion.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from passes import grad
from pir import Tensor, dims, dtypes
from pir.dims import Dim, Shape, SymDim
from pir.dtypes import DType
from pir.errors import ArgumentError, UnsupportedError
from pir.ops import read_dim
from pir.ops.movement import reshaped
from pirkit import ops as pk
from pirkit.formats.torch_import.tensors import part_dtype_of
from prim_rules.precision import computed_in

if TYPE_CHECKING:
    from pirkit.formats.torch_import.graph import GraphImporter

Conversion = Callable[..., Any]
_Conversion = TypeVar("_Conversion", bound=Conversion)

CONVERTERS: dict[Any, Conversion] = {}
COMPLEX_CONVERTERS: dict[Any, Conversion] = {}
"""For the calls that take or give a complex number."""
FASTER_IN_PYTORCH: set[Any] = set()
"""The ops that `torch.compile` leaves to LAPACK, although they have a converter."""


def aten_op(name: str) -> Any:
    """The overload called "add.Tensor", or "relu" for a default one."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def converts(*targets: Any, table: dict[Any, Conversion] = CONVERTERS) -> Callable[[_Conversion], _Conversion]:
    """Register the meaning of some ATen ops, given by name, or of other functions that a graph calls."""

    def register(function: _Conversion) -> _Conversion:
        for target in targets:
            target = aten_op(target) if isinstance(target, str) else target
            assert target not in table, f"{target} has two converters"
            table[target] = function
        return function

    return register


converts_complex = functools.partial(converts, table=COMPLEX_CONVERTERS)


def plain(rule: Callable[..., Any]) -> Conversion:
    """The converter of an op whose arguments are the rule's."""
    return lambda call, *arguments: rule(*arguments)


@dataclass
class Call:
    importer: GraphImporter
    arguments: Sequence[Any]
    """As the graph has them: nodes in place of tensors and symbolic numbers."""
    example: Any
    """What PyTorch traced as the result: tensors without data, or a symbolic number."""

    def argument_example(self, position: int) -> Any:
        return torch.fx.node.map_arg(self.arguments[position], lambda node: node.meta["val"])

    @property
    def first_example(self) -> Any:
        return self.example[0] if isinstance(self.example, tuple | list) else self.example

    @property
    def dtype(self) -> DType:
        """Of the first result, or of its parts."""
        return part_dtype_of(self.first_example)

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.shape_of(self.first_example)

    def shape_of(self, example: Any) -> Shape:
        return self.dims(example.shape)

    def dims(self, sizes: Sequence[Any]) -> Shape:
        found = [dim for size in sizes if (dim := self.importer.sizes.measure(size)) is not None]
        if len(found) != len(sizes):
            raise UnsupportedError(f"the sizes {list(sizes)} do not follow from those of the inputs")
        return tuple(found)

    def operands(self, *operands: Any) -> list[Tensor]:
        """Tensors and numbers in the dtype in which PyTorch computes the result: float32 for half precision."""
        return [converted(operand, computed_in(self.dtype)) for operand in operands]

    def shaped(self, y: Tensor) -> Tensor:
        """`y` with the axes of size 1 that the first result has."""
        return reshaped(y, self.shape)


def converted(operand: Any, dtype: DType) -> Tensor:
    """A tensor or a number in `dtype`. An int that does not fit wraps around, as in PyTorch."""
    if type(operand) is int and dtype in dtypes.INTEGERS and dtype != dtypes.UINT64:
        span = 1 << 8 * dtype.itemsize
        operand = (operand - dtypes.lowest(dtype)) % span + dtypes.lowest(dtype)
    return pk.constant(operand, dtype)


def fitting(number: Any, dtype: DType, shape: Shape = (2,)) -> Any:
    """A number that PyTorch refuses where it overflows `dtype`. Its check depends on `shape`, so it is asked."""
    if type(number) in (int, float) and not 0 <= number <= 1:
        try:
            torch.full([1 if dims.product(shape) == 1 else 2], number, dtype=getattr(torch, dtype.name), device="cpu")
        except RuntimeError:
            raise ArgumentError(f"{number} cannot be converted to {dtype} without overflow") from None
    elif isinstance(number, SymDim) and dtype in dtypes.INTEGERS and dtype.itemsize < 8:
        pk.require(dtypes.highest(dtype), ">=", number, f"a number must fit in {dtype}")
    return number


def signed_dim(number: Dim | Tensor) -> Dim:
    """An int that may be negative, for a rule that needs a dim. A symbol is never negative, so it takes two."""
    if not isinstance(number, Tensor):
        return number
    return read_dim(pk.maximum(number, 0)) - read_dim(pk.maximum(-number, 0))


def demand(condition: Tensor, message: str) -> None:
    """Fail the run unless a tensor of one element is true."""
    pk.require(read_dim(pk.cast(condition.reshape([]) != 0, dtypes.INT64)), "==", 1, message)


def is_one(factor: Any) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a 0-d tensor stand for a vector of one element wherever an axis is named."""
    return x if x.ndim else reshaped(x, [1])


def pull_back(
    function: Callable[..., Tensor], cotangent: Tensor, *primals: Tensor | None, wanted: Sequence[bool] | None = None
) -> list[Tensor | None]:
    """For a backward op: the gradient that follows from the forward op's rule, for each primal that is wanted."""
    # Values of their own, or the gradient of one primal would include what reaches it through another.
    own = [None if primal is None else pk.stop_gradient(primal) for primal in primals]
    chosen = [i for i, primal in enumerate(own) if primal is not None and (wanted is None or wanted[i])]
    y = function(*own)
    found = dict(zip(chosen, grad(y, [own[i] for i in chosen], cotangent), strict=True))  # type: ignore[misc]
    return [found.get(position) for position in range(len(primals))]


def backward_of(forward: Conversion) -> Conversion:
    """For an op that takes a cotangent and then the arguments of `forward`, and gives the first's gradient."""

    @functools.wraps(forward)
    def backward(call: Call, cotangent: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        ahead = Call(call.importer, call.arguments[1:], call.argument_example(0))
        return pull_back(lambda x: forward(ahead, x, *args, **kwargs), cotangent, x)[0]

    return backward
