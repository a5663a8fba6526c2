"""The gradients of cond, scan and while. Each runs its region again instead of saving the values inside it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from passes.autodiff.reads import RecordedBody, new_tag, remove_markers
from passes.autodiff.replay import replay
from passes.pruning import carried_count
from pir import Block, Operation, Tensor, Value
from pir.dims import Dim
from pir.errors import UnsupportedError
from pir.ops import cond, constant, read_dim, scan, while_loop, zeros, zeros_like

if TYPE_CHECKING:
    from passes.autodiff.sweep import Sweep

Cotangents: TypeAlias = Sequence[Tensor | None]
Contributions: TypeAlias = Iterable[tuple[Value, Tensor | None]]


class _UnboundedLoopError(UnsupportedError, ValueError):
    """A gradient was asked of a loop that may run for any number of iterations."""


def _reached(flows: Sequence[frozenset[Value]], cotangents: Cotangents) -> set[Value]:
    return {source for sources, g in zip(flows, cotangents, strict=True) if g is not None for source in sources}


def _cond_gradient(op: Operation, cotangents: Cotangents, sweep: Sweep) -> Contributions:
    reached = _reached(sweep.flow.of_op(op), cotangents) & sweep.active
    wanted = [value for value in op.captures() if value in reached]
    totals = sweep.take_totals(wanted)
    branches = [functools.partial(sweep.pull_back, region, (), cotangents, wanted, totals) for region in op.regions]
    return zip(wanted, cond(op.operands[0], *branches), strict=True)


class _BackwardLoop:
    """The cotangents that a loop's gradient carries: those of its variables, then sums for its outer values."""

    def __init__(self, op: Operation, cotangents: Cotangents, sweep: Sweep) -> None:
        self.op, self.body, self.carried = op, op.regions[-1], carried_count(op)
        self._sweep, self._cotangents = sweep, cotangents
        reached = _reached(sweep.flow.of_iterations(op), cotangents)
        positions = [i for i, argument in enumerate(self.body.arguments) if argument in reached]
        flows = sweep.flow.of_op(op)
        self.variables = [i for i in positions if i < self.carried and not sweep.active.isdisjoint(flows[i])]
        self.sequences = [i for i in positions if i >= self.carried and op.operands[i] in sweep.active]
        self.outer = [value for value in op.captures() if value in reached and value in sweep.active]

    def initial(self) -> list[Tensor]:
        given = [(self._cotangents[i], self.op.results[i]) for i in self.variables]
        totals = self._sweep.take_totals(self.outer)
        sums = [totals[value] if value in totals else zeros_like(value) for value in self.outer]
        return [*(zeros_like(result) if g is None else g for g, result in given), *sums]

    def step(
        self, body: Block, carry: list[Tensor], arguments: list[Tensor], of_ys: Cotangents
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Go back over the iteration that took `arguments`: the new carry, and the gradients of the xs."""
        count, of_variables = len(self.variables), dict(zip(self.variables, carry, strict=False))
        cotangents = [*map(of_variables.get, range(self.carried)), *of_ys]
        cotangents += [None] * (len(body.results) - len(cotangents))
        own = [body.arguments[i] for i in self.variables + self.sequences]
        totals = dict(zip(self.outer, carry[count:], strict=True))
        gradients = self._sweep.pull_back(body, arguments, cotangents, own + self.outer, totals, is_loop=True)
        return gradients[:count] + gradients[len(own) :], gradients[count : len(own)]

    def contributions(self, carry: list[Tensor], of_xs: Sequence[Tensor] = ()) -> Contributions:
        variables, sequences = ([self.op.operands[i] for i in each] for each in (self.variables, self.sequences))
        return zip([*variables, *self.outer, *sequences], [*carry, *of_xs], strict=True)

    def by_history(self, length: Dim, reverse: bool) -> Contributions:
        """Stack the variables of each iteration and what it reads from them, then scan those the other way."""
        operands = [Tensor(operand) for operand in self.op.operands]
        initial, xs, recorded = operands[: self.carried], operands[self.carried :], RecordedBody(self.op)
        body = recorded.block if recorded.reads else self.body
        tags = [new_tag(), new_tag()] if recorded.reads else []
        constant_places = {p for p in range(self.carried) if self.body.results[p] is self.body.arguments[p]}

        def record(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Any]:
            unknown = [zeros(read.shape, read.dtype) for read in recorded.reads]
            results = replay(body, [*carry, *x, *unknown, *tags[:1]]).tensors
            return results[: self.carried], (carry, results[len(self.body.results) :])

        def step_back(carry: list[Tensor], x: Any) -> tuple[list[Tensor], list[Tensor]]:
            arguments = [initial[place] if place in constant_places else each for place, each in enumerate(x[0])]
            return self.step(body, carry, [*arguments, *tags[1:]], x[1])

        try:
            _, (history, reads) = scan(record, initial, xs, length, reverse)
            sequences = history + xs + reads, list(self._cotangents[self.carried :])
            carry, of_xs = scan(step_back, self.initial(), sequences, length, not reverse)
        finally:
            recorded.block.discard()
        for tag, recall in zip(tags, (False, True), strict=False):
            remove_markers(tag, recall=recall)
        return self.contributions(carry, of_xs)

    def by_restarting(self, iterations: Tensor) -> Contributions:
        """Variables that change size cannot be stacked, so each iteration's are computed again from the start."""

        def step_back(remaining: Tensor, *carry: Tensor) -> list[Tensor]:
            _, *variables = _counted_loop(self.op, lambda count, _: count < remaining - 1)
            return [remaining - 1, *self.step(self.body, list(carry), variables, ())[0]]

        _, *carry = while_loop(
            lambda remaining, *_: remaining > 0,
            step_back,
            [iterations, *self.initial()],
            self.op.attributes["max_iterations"],
        )
        return self.contributions(carry)


def _counted_loop(op: Operation, goes_on: Callable[[Tensor, Sequence[Tensor]], Tensor]) -> list[Tensor]:
    """Run a while op's body again, as long as `goes_on(count, variables)`: the count, then the variables."""
    body: Block = op.regions[-1]
    results: list[Tensor] = while_loop(
        lambda count, *variables: goes_on(count, variables),
        lambda count, *variables: [count + 1, *replay(body, variables).tensors],
        [constant(0, "int64"), *map(Tensor, op.operands)],
        op.attributes["max_iterations"],
    )
    return results


def _scan_gradient(op: Operation, cotangents: Cotangents, sweep: Sweep) -> Contributions:
    return _BackwardLoop(op, cotangents, sweep).by_history(op.attributes["length"], op.attributes["reverse"])


def _while_gradient(op: Operation, cotangents: Cotangents, sweep: Sweep) -> Contributions:
    if op.attributes["max_iterations"] is None:
        raise _UnboundedLoopError(
            "grad: a while_loop is differentiable only when it is given max_iterations, which bounds what its "
            "gradient must store; pass that, use scan, or cut the path with stop_gradient. Under to_static, loop over "
            "a range of Python ints and leave it with break"
        )
    loop = _BackwardLoop(op, cotangents, sweep)
    iterations = _counted_loop(op, lambda _, variables: replay(op.regions[0], variables).tensors[0])[0]
    return loop.by_restarting(iterations) if op.defines else loop.by_history(read_dim(iterations), reverse=False)


CONTROL_GRADIENTS = {"cond": _cond_gradient, "scan": _scan_gradient, "while": _while_gradient}
