"""Branches and loops without control flow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pir import Block, Operation, Tensor, dims, scope
from pir.copying import Copier
from pir.dims import Dim, SymDim
from pir.ops import concatenate, expand_dims, full, where, zeros
from pir.ops.movement import reshaped
from prim_rules.rewrites.axes import sliced
from prim_rules.rewrites.registry import fixed_numbers, replaced_op, rewrite

_LONGEST_UNROLLED = 1024
_MAY_FAIL = frozenset({"while", "require", "read_dim", "foreign"})


def called(block: Block, arguments: Sequence[Tensor] = (), sizes: Mapping[SymDim, Dim] | None = None) -> list[Tensor]:
    """The results of a copy of the block's ops, made where new ops go."""
    here = scope.current_scope()
    renamed = {symbol: dims.fresh_symbol() for op in block.walk() for symbol in op.defines}  # each copy finds its own
    copier = Copier(
        {own: x.value for own, x in zip(block.arguments, arguments, strict=True)}, {**renamed, **(sizes or {})}
    )
    for op in block.ops:
        copier.op(op, here.block, here.before)
    return [Tensor(copier.values.get(result, result)) for result in block.results]


def _is_harmless(block: Block) -> bool:
    """Whether the block may run though it is not taken: it ends, and cannot fail."""

    def cannot_fail(op: Operation) -> bool:
        if op.name in ("gather", "scatter"):
            return _has_indices_in_range(op)
        return _is_harmless(op.body.block) if op.body else op.name not in _MAY_FAIL

    return all(map(cannot_fail, block.walk()))


def _has_indices_in_range(op: Operation) -> bool:
    axes = op.attributes["axes"]
    for index, axis in zip(op.operands[-len(axes) :], axes, strict=True):
        numbers, size = fixed_numbers(Tensor(index)), op.operands[0].shape[axis]
        if numbers is None or not isinstance(size, int):
            return False
        if ((numbers >= size) | (numbers < -size * op.attributes["wrap"])).any():
            return False
    return True


@rewrite("cond", label="select, if neither branch can fail")
def _select_between_branches(predicate: Tensor, *, defines: tuple[SymDim, ...]) -> list[Tensor] | None:
    branches = replaced_op().regions
    if defines or not all(map(_is_harmless, branches)):
        return None
    return [where(predicate, x, y) for x, y in zip(*map(called, branches), strict=True)]


@rewrite("scan", label="unrolling, up to 1,024 steps")
def _unrolled(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Any] | None:
    op = replaced_op()
    if not isinstance(length, int) or length > _LONGEST_UNROLLED:
        return None
    carry, rows = list(operands[:carried]), {}
    for step in reversed(range(length)) if reverse else range(length):
        items = [reshaped(sliced(x, 0, step, 1), x.shape[1:]) for x in operands[carried:]]
        results = called(op.regions[0], [*carry, *items])
        carry, rows[step] = results[:carried], [expand_dims(y, 0) for y in results[carried:]]
    return carry + [
        concatenate([rows[step][place] for step in range(length)]) if length else zeros(y.shape, y.dtype)
        for place, y in enumerate(op.results[carried:])
    ]


@rewrite("while", label="unrolling, if a counter ends it within 1,024 steps")
def _unrolled_while(*initial: Tensor, defines: tuple[SymDim, ...], max_iterations: int | None) -> list[Tensor] | None:
    """If its data may end it sooner, every step runs, and the results are selected."""
    (test, body), carried, results = replaced_op().regions, list(initial), list(initial)
    has_counter = max_iterations is not None or bool((last := test.results[0].op) and last.name == "and")
    may_overrun = has_counter and _is_harmless(test) and _is_harmless(body)
    is_running: Tensor | None = None  # while that is certain
    for step in range(0 if defines else _LONGEST_UNROLLED + 1):
        (goes_on,) = called(test, carried)
        if step == max_iterations or _is_false(goes_on):
            return results
        if fixed_numbers(goes_on) is None:
            if not may_overrun:
                return None
            is_running = goes_on if is_running is None else is_running & goes_on
        carried = [_folded(x) for x in called(body, carried)]
        results = (
            carried if is_running is None else [where(is_running, *pair) for pair in zip(carried, results, strict=True)]
        )
    return None


def _is_false(flag: Tensor) -> bool:
    op = flag.value.op
    if (truth := fixed_numbers(flag)) is not None:
        return not truth
    return op is not None and op.name == "and" and any(_is_false(Tensor(x)) for x in op.operands)


def _folded(x: Tensor) -> Tensor:
    """A counter as a constant, or each test would compute it from the start."""
    number = fixed_numbers(x) if x.size == 1 else None
    return x if number is None else full(x.shape, number.reshape(()))
