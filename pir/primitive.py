"""What defines a primitive, and the registry of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pir import dims
from pir.dtypes import Array
from pir.errors import ShapeError
from pir.ir import Block, Operation
from pir.requirement import Requirement
from pir.types import TensorType


class AxisMap(NamedTuple):
    """How a result's axes relate to the operands', as einsum's subscripts do.

    Axes with one label run together, position by position. A label that the result lacks is reduced with
    `combine`, the name of a binary primitive. None marks an axis that the op rearranges, creates or needs whole.
    """

    operands: tuple[tuple[Hashable | None, ...], ...]
    result: tuple[Hashable | None, ...]
    combine: str | None = None


def same_axes(*operands: TensorType, **_: Any) -> AxisMap:
    """The axis map of an op that works element by element."""
    labels = tuple(range(operands[0].ndim))
    return AxisMap((labels,) * len(operands), labels)


class Sample(NamedTuple):
    """Operands and attributes on which tests run a primitive."""

    operands: Sequence[Array]
    attributes: Mapping[str, Any] = {}


def normal_samples(*cases: tuple[list[tuple[int, ...]], dict[str, Any]]) -> Callable[..., list[Sample]]:
    """Samples of normal float64 operands, from pairs of their shapes and the attributes."""
    return lambda rng: [Sample([rng.standard_normal(s) for s in shapes], attributes) for shapes, attributes in cases]


@dataclass(frozen=True)
class Primitive:
    """Everything about one primitive. Each function takes the operands in its own form, then the attributes."""

    name: str
    infer: Callable[..., Any]
    """Types to the result's type, or a list of them. An op with regions is also given `regions`."""
    evaluate: Callable[..., Any] | None
    """Arrays to the result, with every dim a number. None for control flow, which has `execute`."""
    vjp: Callable[..., Any] | None = None
    """(cotangent, result, *operands) as Tensors to a gradient or None for each operand. None: no gradient flows."""
    axes: Callable[..., AxisMap] | None = None
    """Types to the axis map."""
    scalar: str | None = None
    """For an elementwise primitive: one element, in the kernel language; {0} is an operand, {dtype} the result's."""
    cost: int = 1
    """Roughly the instructions that one element takes."""
    requires: Callable[..., Iterable[Requirement]] | None = None
    """Types to the conditions on sizes without which the op would read or write out of bounds."""
    execute: Callable[..., Sequence[Array]] | None = None
    """For control flow: (op, arrays, regions as functions, sizes) to the results."""
    samples: Callable[..., Iterable[Sample]] | None = None
    """A NumPy random generator to test cases."""
    structural: bool = False
    """It steers or annotates, and computes nothing."""

    def result_types(
        self, types: Sequence[TensorType], attributes: Mapping[str, Any], regions: Sequence[Block] = ()
    ) -> list[TensorType]:
        """The results' types. Raises if the op is ill-typed or its requirements can never hold."""
        inferred = self.infer(*types, regions=regions, **attributes) if regions else self.infer(*types, **attributes)
        results = inferred if isinstance(inferred, list) else [inferred]
        for requirement in self.requires(*types, **attributes) if self.requires else ():
            requirement.is_open()
        for result in results:
            if any(isinstance(dim, int) and dim < 0 for dim in result.shape):
                raise ShapeError(f"{self.name}: the result {result} would have a negative size")
        return results


PRIMITIVE_TABLE: dict[str, Primitive] = {}


def define(name: str, infer: Callable[..., Any], evaluate: Callable[..., Any] | None, **facets: Any) -> None:
    assert name not in PRIMITIVE_TABLE, name
    PRIMITIVE_TABLE[name] = Primitive(name, infer, evaluate, **facets)


def requirements(op: Operation) -> list[Requirement]:
    """What must be checked of the sizes before the primitive `op` runs."""
    requires = PRIMITIVE_TABLE[op.name].requires
    found = list(requires(*(value.type for value in op.operands), **op.attributes)) if requires else []
    for result in op.results:
        for dim in result.shape:
            if not dims.is_nonnegative(dim):
                found.append(Requirement(dim, ">=", 0, f"{op.name}: the sizes of {result.type} must not be negative"))
    return [requirement for requirement in found if requirement.is_open()]


def axis_map(op: Operation) -> AxisMap | None:
    axes = PRIMITIVE_TABLE[op.name].axes
    return axes(*(value.type for value in op.operands), **op.attributes) if axes else None
