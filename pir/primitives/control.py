"""cond, while and scan. Their regions may use outer values. Every runtime steers them with `execute`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pir import dims, dtypes
from pir.dims import Dim, Sizes, SymDim
from pir.dtypes import Array
from pir.errors import DTypeError
from pir.ir import Block, Operation, Value
from pir.primitive import define
from pir.primitives.checks import expect, expect_dims, expect_flags, expect_fresh
from pir.types import TensorType

RegionFunction = Callable[[Sequence[Array]], Sequence[Array]]

_PREDICATE = TensorType(dtypes.BOOL, ())


def bind_defined(op: Operation, arrays: Sequence[Array], sizes: Sizes) -> None:
    """Read the symbols that `op` defines off arrays of its results' types."""
    if defines := op.defines:
        for result, array in zip(op.results, arrays, strict=True):
            for dim, size in zip(result.shape, array.shape, strict=True):
                if isinstance(dim, SymDim) and dim in defines:
                    sizes[dim] = size


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _cond_type(predicate: TensorType, *, regions: Sequence[Block], defines: tuple[SymDim, ...]) -> list[TensorType]:
    """Each size on which the branches differ takes the next of `defines`."""
    expect(predicate == _PREDICATE, "cond", "the predicate must be bool[]", predicate)
    expect(len(regions) == 2 and not any(r.arguments for r in regions), "cond", "it has two plain regions", regions)
    expect_fresh("cond", defines)
    first, second = (_types(region.results) for region in regions)
    expect(len(first) == len(second), "cond", "the branches must give as many results", first, second)
    unused, results = list(defines), []
    for position, (a, b) in enumerate(zip(first, second, strict=True)):
        if a.dtype != b.dtype:
            raise DTypeError(f"cond: the branches must give one dtype for result {position}, but give {a} and {b}")
        differing = sum(x != y for x, y in zip(a.shape, b.shape, strict=False))
        expect(a.ndim == b.ndim and differing <= len(unused), "cond", f"result {position} must have one rank", a, b)
        results.append(a.with_shape(x if x == y else unused.pop(0) for x, y in zip(a.shape, b.shape, strict=True)))
    expect(not unused, "cond", "each symbol that it defines must stand for a size", unused)
    return results


def _cond(op: Operation, arrays: Sequence[Array], regions: Sequence[RegionFunction], sizes: Sizes) -> Sequence[Array]:
    return regions[0 if arrays[0] else 1](())


def _while_type(
    *initial: TensorType, regions: Sequence[Block], defines: tuple[SymDim, ...], max_iterations: int | None
) -> list[TensorType]:
    """A size that changes between iterations is one of `defines`, both in the regions and after the loop."""
    test, body = regions
    carried = _types(body.arguments)
    expect_fresh("while", defines)
    places = [dim for carried_type in carried for dim in carried_type.shape if dim in defines]
    expect(len(places) == len(set(places)) == len(defines), "while", "each of its symbols stands for one size", defines)
    limited = max_iterations is None or (type(max_iterations) is int and max_iterations >= 0)
    expect(limited, "while", "max_iterations must be None or a count", max_iterations)

    def fits(given: TensorType, wanted: TensorType) -> bool:
        sizes_fit = all(a == b or b in defines for a, b in zip(given.shape, wanted.shape, strict=False))
        return given.dtype == wanted.dtype and given.ndim == wanted.ndim and sizes_fit

    for types in (list(initial), _types(body.results)):
        expect(len(types) == len(carried) and all(map(fits, types, carried)), "while", f"it carries {carried}", types)
    decides = _types(test.arguments) == carried and _types(test.results) == [_PREDICATE]
    expect(decides, "while", f"the condition must map {carried} to bool[]", _types(test.results))
    return carried


def _while(op: Operation, arrays: Sequence[Array], regions: Sequence[RegionFunction], sizes: Sizes) -> Sequence[Array]:
    test, body = regions
    limit = op.attributes["max_iterations"]
    for _ in itertools.count() if limit is None else range(limit):
        bind_defined(op, arrays, sizes)
        if not test(arrays)[0]:
            break
        arrays = body(arrays)
    return arrays


def _scan_type(
    *operands: TensorType, regions: Sequence[Block], carried: int, length: Dim, reverse: bool
) -> list[TensorType]:
    """scan(*carry, *xs) gives (*carry, *ys); its body maps (*carry, *one of each xs) to (*carry, *one of each ys)."""
    (body,) = regions
    expect_dims("scan", 1, length=(length,))
    expect_flags("scan", reverse=reverse)
    expect(type(carried) is int and 0 <= carried <= len(operands), "scan", "carried must count operands", carried)
    carry, xs, results = list(operands[:carried]), operands[carried:], _types(body.results)
    expect(all(x.shape[:1] == (length,) for x in xs), "scan", f"each of xs must have length {length}", *xs)
    arguments = carry + [x.with_shape(x.shape[1:]) for x in xs]
    expect(_types(body.arguments) == arguments, "scan", f"the body must take {arguments}", _types(body.arguments))
    expect(results[:carried] == carry, "scan", f"the carry must stay {carry}", results[:carried])
    varying = {symbol for op in body for symbol in op.defines}
    expect(all(y.symbols.isdisjoint(varying) for y in results), "scan", "a y's shape cannot depend on data", *results)
    return carry + [y.with_shape((length, *y.shape)) for y in results[carried:]]


def _scan(op: Operation, arrays: Sequence[Array], regions: Sequence[RegionFunction], sizes: Sizes) -> Sequence[Array]:
    carried, steps = op.attributes["carried"], range(dims.evaluate(op.attributes["length"], sizes))
    carry, xs = arrays[:carried], arrays[carried:]
    ys = [np.empty([dims.evaluate(dim, sizes) for dim in y.shape], y.dtype) for y in op.results[carried:]]
    for step in reversed(steps) if op.attributes["reverse"] else steps:
        results = regions[0]([*carry, *(x[step, ...] for x in xs)])
        carry = results[:carried]
        for stack, y in zip(ys, results[carried:], strict=True):
            stack[step] = y
    return [*carry, *ys]


define("cond", _cond_type, None, execute=_cond, structural=True)
define("while", _while_type, None, execute=_while, structural=True)
define("scan", _scan_type, None, execute=_scan, structural=True)
