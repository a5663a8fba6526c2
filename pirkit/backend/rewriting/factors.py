"""Products by small matrices with only movement between them, as in a fast transform, are one product by factors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Tensor, Value, dims, dtypes
from pir.dims import Dim
from pir.ops.movement import reshaped, swapaxes
from pir.ops.operands import constant
from pir.rewrite import Driver, keep_requirements, peephole
from pirkit.backend.loops.forms import Factor, Factored
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.packing import Right, panel_product

_LINEAR = ("matmul", "reshape", "transpose", "slice", "gather")
_MOST_WORK = 1 << 20  # multiplications for a row: larger products are fast apart, and waste no lanes on few rows
_LONGEST_ROW = 1 << 14  # a vector of each element is to stay in the cache
_FEWEST_ROWS = 4


class _Chain(NamedTuple):
    """Ops, each on the last one's result, that treat each of `rows` alike. A value is seen as [before, rows, after]."""

    rows: Dim
    start: tuple[int, int]
    """The first operand's before and after."""
    places: Any
    """[before, after]: where each element of the last result lies in a row of the last product."""
    ops: tuple[Operation, ...] = ()
    reads: tuple[Any, ...] = ()
    """For each product: the places of its left operand, as [matrices, repeats, depth]."""

    @property
    def products(self) -> list[Operation]:
        return [op for op in self.ops if op.name == "matmul"]


def in_factors(entry: Block, by_weights: Container[Operation], cpu: Cpu) -> None:
    """`by_weights` are the products whose right operand is the same at every run.

    A chain has two of those or more. Only its first product may be another, as when a window scales the matrices.
    """
    chains: dict[Operation, _Chain] = {}
    for path in _paths(entry):
        while sum(op in by_weights for op in path) > 1:
            first = next(place for place, op in enumerate(path) if op.name == "matmul")
            found = (chain for start in range(first + 1) for chain in _chains(path[start:]))
            best = max(found, key=lambda c: (len(c.reads), -math.prod(c.start), len(c.ops)), default=None)
            if best and _gains(best, by_weights, cpu):
                chains[best.ops[-1]], first = best, path.index(best.ops[-1])
            path = path[first + 1 :]

    @peephole(*_LINEAR)
    def factored(op: Operation, *operands: Tensor, **attributes: object) -> Tensor | None:
        return _product(chains[op], cpu) if op in chains else None

    if chains:
        Driver([factored], once=True).run(entry.ops)
        remove_dead_ops(entry)


def _paths(entry: Block) -> list[list[Operation]]:
    """Runs of linear ops, in which a result serves only as the next one's first operand."""
    paths: dict[Value, list[Operation]] = {}
    for op in entry.walk():
        if op.name in _LINEAR and op.result.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            x, *others = op.operands
            follows = x.user_count == 1 and x.block is op.block and x not in others
            paths[op.result] = paths.pop(x, []) if follows else []
            paths[op.result].append(op)
    return list(paths.values())


def _chains(path: list[Operation]) -> Iterator[_Chain]:
    """For each run of the first operand's axes as the rows: as much of the path as keeps them apart."""
    shape = path[0].operands[0].shape
    for low, high in itertools.combinations(range(len(shape) + 1), 2):
        before, rows, after = map(dims.product, (shape[:low], shape[low:high], shape[high:]))
        if isinstance(before, int) and isinstance(after, int) and 0 < before * after <= _LONGEST_ROW:
            chain = _Chain(rows, (before, after), np.arange(before * after).reshape(before, after))
            for op in path if not isinstance(rows, int) or rows >= _FEWEST_ROWS else ():
                if 0 in op.result.shape or (longer := _followed_by(chain, op)) is None:
                    break
                chain = longer._replace(ops=(*chain.ops, op))
            yield chain


def _followed_by(chain: _Chain, op: Operation) -> _Chain | None:
    if op.name == "reshape":
        return chain
    if op.name != "matmul":
        places = _moved(chain.places, op)
        return None if places is None else chain._replace(places=places)
    (*batch, depth, columns), (before, after) = op.operands[1].shape, chain.places.shape
    count = dims.product(batch)
    if not (isinstance(count, int) and isinstance(depth, int) and isinstance(columns, int)):
        return None
    size = chain.places.size // depth * columns
    if before % count or after % depth or size > _LONGEST_ROW:
        return None
    reads = (*chain.reads, chain.places.reshape(count, -1, depth))
    return chain._replace(places=np.arange(size).reshape(before, -1), reads=reads)


def _moved(places: Any, op: Operation) -> Any:
    """The places after a movement op, if the rows lie within one axis that it leaves whole."""
    (x, *indices), (before, after), attributes = op.operands, places.shape, op.attributes
    for axis in range(x.ndim):
        leading, trailing = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
        if isinstance(leading, int) and isinstance(trailing, int) and before % leading == after % trailing == 0:
            break
    else:
        return None
    places = places.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    if op.name == "transpose":
        places, axis = places.transpose(attributes["axes"]), attributes["axes"].index(axis)
    elif op.name == "slice":
        for other, window in enumerate(
            zip(attributes["starts"], attributes["sizes"], attributes["steps"], strict=True)
        ):
            start, size, step = window
            if window != (0, x.shape[other], 1):
                if other == axis or not all(isinstance(number, int) for number in window):
                    return None
                places = places.take(start + step * np.arange(size), other)
    else:
        (other, *more), table = attributes["axes"], indices[0].op
        if more or other == axis or attributes["batch"] or table is None or table.name != "constant":
            return None
        index = table.attributes["value"]
        if (
            index.min() < 0
            or index.max() >= x.shape[other]
            or places.size // x.shape[other] * index.size > _LONGEST_ROW
        ):
            return None
        places, axis = places.take(index, other), axis + (index.ndim - 1) * (other < axis)
    return places.reshape(-1, after // trailing * math.prod(places.shape[axis + 1 :]))


def _gains(chain: _Chain, by_weights: Container[Operation], cpu: Cpu) -> bool:
    """Products that each take a whole row at once need no movement, and are as fast apart."""
    are_fixed = [op in by_weights for op in chain.products]
    if sum(are_fixed) < 2 or not all(are_fixed[1:]) or all(read.size == read.shape[-1] for read in chain.reads):
        return False
    work = sum(read.size * int(op.result.shape[-1]) for read, op in zip(chain.reads, chain.products, strict=True))
    return work <= _MOST_WORK and math.prod(chain.start) * chain.ops[0].result.dtype.itemsize >= cpu.vector_bytes


def _product(chain: _Chain, cpu: Cpu) -> Tensor:
    keep_requirements(chain.ops)
    x, rows, (before, after) = Tensor(chain.ops[0].operands[0]), chain.rows, chain.start
    matrices, lanes = [Tensor(op.operands[1]) for op in chain.products], cpu.vector_bytes // x.dtype.itemsize
    factors = tuple(
        Factor._make([*read.shape, int(y.shape[-1])]) for read, y in zip(chain.reads, matrices, strict=True)
    )
    results = np.pad(chain.places.ravel(), (0, -chain.places.size % lanes))
    places = lanes * np.concatenate([*(read.ravel() for read in chain.reads), results]).astype(np.int32)
    right = Right(Factored(lanes, before * after, factors), [constant(places), *matrices], chain.places.size)
    x = reshaped(x if before == 1 else swapaxes(reshaped(x, [before, rows, after]), 0, 1), [rows, before * after])
    y = panel_product(x, right, [rows])
    if len(chain.places) > 1:
        y = swapaxes(reshaped(y, [rows, *chain.places.shape]), 0, 1)
    return reshaped(y, chain.ops[-1].result.shape)
