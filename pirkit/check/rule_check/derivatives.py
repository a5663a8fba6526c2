"""Checking an op's first and second derivatives against finite differences, in float64.

Order 0 is a weighted total of the op's results, and order k + 1 a weighted total of order k's gradients.
Along a random direction, each total must change at the rate that its gradient gives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import passes
from pir import Program, Tensor, dtypes, interpret, ops
from pir.dtypes import Array
from pir.errors import ArgumentError, UnsupportedError
from pirkit.check.rule_check.call import Call, Mismatch, Shapes

_Arrays = dict[str, Array]
_Run = Callable[[_Arrays], _Arrays | None]

_ORDINALS = ("first", "second")
# The step and the tolerance, by the narrowest dtype to which the op itself rounds.
_STEPS = {8: (1e-5, 1e-5), 4: (4e-3, 1e-2)}
_NUDGES = (0, 1e-3, 3e-2)


def check_derivatives(
    call: Call, shapes: Shapes | None, orders: int, surrogate: Callable[..., Any] | None = None
) -> list[str]:
    """Return the inputs for which finite differences could not tell. With a `surrogate`, only order 1 counts."""
    call = call.in_float64()
    varied = [name for name, array in call.feed.items() if array.dtype == dtypes.FLOAT64 and array.size]
    if not varied or not orders:
        return []
    prog = call.program(shapes)
    if not any(value.dtype in dtypes.FLOATS for value in prog.outputs.values()):
        return []
    width = narrowest_rounding(prog)
    if surrogate:
        orders, width = 1, max(width, 4)
    if width not in _STEPS:
        return varied
    try:
        totals: _Run = partial(_run, _add_derivatives(prog, varied, orders))
    except UnsupportedError:
        if surrogate:
            raise
        return []  # the op has no gradient, and `grad` says so
    at: _Run = partial(_run, prog)
    if surrogate:
        sample = call.expected(surrogate, "surrogate")
        _check_shapes(sample, list(interpret(call.program(), call.feed).values()))
        width = min(width, 4) if any(x.dtype == dtypes.FLOAT32 for x in sample) else width
        totals = partial(_surrogate_totals, call, surrogate, prog)
        at = partial(_merged, at, totals)
    probe = _Probe(totals, orders, *_STEPS[width], np.random.default_rng(0), bool(surrogate))
    pending = varied
    for nudge in _NUDGES:  # a sample may sit on a kink, where finite differences say nothing
        point = {name: probe.nudged(x, nudge) if name in varied else x for name, x in call.feed.items()}
        if (at_point := at(point)) is None:
            point = {name: probe.drawn_in(x, nudge) if name in varied else x for name, x in call.feed.items()}
            if (at_point := at(point)) is None:
                continue
        if not (pending := [name for name in pending if not probe.check(point, at_point, name)]):
            break
    return pending


def narrowest_rounding(prog: Program) -> int:
    """The width in bytes of the narrowest float to which the program casts another."""
    lowered = prog.clone()
    passes.to_prim(lowered)
    casts = [op for op in lowered.walk() if op.name == "cast" and op.operands[0].dtype in dtypes.FLOATS]
    return min((op.result.dtype.itemsize for op in casts if op.result.dtype in dtypes.FLOATS), default=8)


def _add_derivatives(prog: Program, varied: Sequence[str], orders: int) -> Program:
    """Add each order's total and its gradients as outputs. Return a copy without the last gradients."""
    tensors = [Tensor(value) for value in prog.outputs.values()]
    for order in range(orders):
        with prog:
            total = _add_total(prog, tensors, order)
            totals = prog.clone()
            tensors = passes.grad(total, [prog.inputs[name] for name in varied])
            for name, gradient in zip(varied, tensors, strict=True):
                prog.output(f"gradient {order} {name}", gradient)
    passes.prune(prog)
    passes.prune(totals)
    return totals


def _add_total(prog: Program, tensors: Sequence[Tensor], order: int) -> Any:
    terms = [_weighted(x, position) for position, x in enumerate(tensors) if x.dtype in dtypes.FLOATS]
    total = sum(term.sum() for term in terms)
    prog.output(f"total {order}", total)
    prog.output(f"magnitude {order}", sum(abs(term).sum() for term in terms))
    return total


def _weighted(x: Tensor, phase: int) -> Tensor:
    """The finite elements of `x`, each times a weight of its own. Its size may depend on data."""
    x = x.astype(dtypes.FLOAT64).reshape([x.size])
    weights = ops.sin(ops.arange(x.size, dtype=dtypes.FLOAT64) * 2.4 + (phase + 1))
    return ops.where(abs(x) < np.inf, x, 0) * weights


def _run(prog: Program, feed: dict[str, Array]) -> dict[str, Array] | None:
    """None at a point that the op refuses, such as a probability above 1."""
    prog.seed = 0  # a random op draws the same at every point
    try:
        return interpret(prog, feed)
    except ArgumentError:
        return None


def _check_shapes(of_surrogate: Sequence[Array], results: Sequence[Array]) -> None:
    given, wanted = ([x.shape for x in arrays] for arrays in (of_surrogate, results))
    if given != wanted:
        raise Mismatch(f"its results have the shapes {wanted}, but the surrogate's have {given}")


def _surrogate_totals(call: Call, surrogate: Callable[..., Any], prog: Program, feed: _Arrays) -> _Arrays:
    """What the program of order 0 would give, if the surrogate stood in the op's place."""
    results = call.with_arrays(list(feed.values())).expected(surrogate, "surrogate")
    named = {f"y{position}": x.astype(np.float64) for position, x in enumerate(results)}
    outputs = prog.outputs
    with Program() as weighing:
        _add_total(
            weighing,
            [
                ops.constant(x, None if outputs[name].dtype in dtypes.FLOATS else dtypes.BOOL)
                for name, x in named.items()
            ],
            0,
        )
    return named | interpret(weighing, {})


def _merged(first: _Run, second: _Run, feed: _Arrays) -> _Arrays | None:
    found = first(feed)
    return found and found | (second(feed) or {})


@dataclass
class _Probe:
    totals: _Run
    orders: int
    step: float
    tolerance: float
    rng: np.random.Generator
    has_surrogate: bool

    def _direction(self, x: Array) -> Array:
        finite = np.isfinite(x)
        return np.where(finite, self.rng.standard_normal(x.shape) * (1 + 1e-3 * np.abs(np.where(finite, x, 0))), 0)

    def nudged(self, x: Array, amount: float) -> Array:
        return np.asarray(x + amount * self._direction(x))

    def drawn_in(self, x: Array, amount: float) -> Array:
        """Moved towards its mean, which keeps it within any range that it is in."""
        return np.asarray(x + amount * self.rng.uniform(0.5, 1, x.shape) * (x.mean() - x))

    def check(self, point: dict[str, Array], at_point: dict[str, Array], name: str) -> bool:
        """Check the gradients with respect to one input. False if the op is not smooth enough here to tell."""
        direction = self._direction(point[name])
        results = [array for label, array in at_point.items() if label.startswith("y")]
        if not all(np.isfinite(array).all() for array in [*point.values(), *results]):
            for order in range(self.orders):  # beside inf or NaN, a gradient need not be finite
                direction = np.where(np.isfinite(at_point[f"gradient {order} {name}"]), direction, 0)
        runs = [
            self.totals({**point, name: np.asarray(point[name] + steps * self.step * direction)})
            for steps in (-2, -1, 1, 2)
        ]
        moved = [run for run in runs if run is not None]
        if len(moved) < len(runs):
            return False
        finite = [[np.isfinite(run[label]) for label in run if label.startswith("y")] for run in (at_point, *moved)]
        if not all(np.array_equal(a, b) for run in finite for a, b in zip(run, finite[0], strict=True)):
            return False  # the edge of the op's domain
        return all(self._check_order(order, name, direction, at_point, moved) for order in range(self.orders))

    def _check_order(
        self, order: int, name: str, direction: Array, at_point: dict[str, Array], moved: list[dict[str, Array]]
    ) -> bool:
        far_back, back, ahead, far_ahead = (float(run[f"total {order}"] - at_point[f"total {order}"]) for run in moved)
        slope, far_slope = (ahead - back) / (2 * self.step), (far_ahead - far_back) / (4 * self.step)
        # A smooth function's second difference grows fourfold over twice the step; a kink's only twofold.
        kink = abs(4 * (ahead + back) - (far_ahead + far_back)) / (2 * self.step)
        terms = np.where(direction == 0, 0, at_point[f"gradient {order} {name}"]) * direction
        rounding = self.tolerance**2 * 1e-4 * (float(at_point[f"magnitude {order}"]) + 1) / self.step
        allowed = self.tolerance * max(abs(slope), float(np.linalg.norm(terms[np.isfinite(terms)]))) + rounding
        if not kink + abs(slope - far_slope) <= allowed:
            return False
        if not abs(terms.sum() - slope) <= 4 * allowed:
            hint = "" if self.has_surrogate else "; if it is meant to be another function's, pass that as surrogate="
            raise Mismatch(
                f"its {_ORDINALS[order]} derivative with respect to {name} is wrong: along a random direction the "
                f"gradient gives {terms.sum():.7g}, "
                f"but finite differences{' of the surrogate' * self.has_surrogate} give {slope:.7g}\n"
                f"  look at the op's vjp, and at any stop_gradient in its rule{hint}"
            )
        return True
