"""Where a module treats a dynamic size of 0 or 1 apart.

torch.export answers `if len(x) == 1` with no, and leaves no guard. So the comparisons that the module makes are noted,
and it is traced again with the answers that small sizes give. If that changes the graph, those sizes are excluded.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._export import non_strict_utils
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pirkit.formats.torch_import.graph_equality import are_equal_at

_COMPARISONS = {"__eq__": "==", "__ne__": "!=", "__ge__": ">=", "__lt__": "<", "__le__": "<=", "__gt__": ">"}
_TORCH = os.path.dirname(torch.__file__) + os.sep
# These only pass on a call of `bool`, `max` or `min`.
_GO_BETWEENS = {__file__, *(module.__file__ for module in (torch, torch.overrides, non_strict_utils, proxy_tensor))}
_MAX_TRACES, _MAX_SYMBOLS = 8, 6


class Comparison(NamedTuple):
    """`gap == 0` or `gap >= 0`, in PyTorch's symbols, and whether that holds for the example."""

    gap: Any
    relation: str
    holds: bool
    where: str

    @property
    def question(self) -> tuple[Any, str]:
        return self.gap, self.relation


Departure = frozenset[Comparison]
"""Comparisons that, at some sizes, all come out otherwise than for the example."""


class _Trace:
    """One export, in which the comparisons of `departure` get the opposite answers."""

    def __init__(self, export: Callable[[], Any], departure: Departure = frozenset()) -> None:
        self.comparisons: dict[tuple[Any, str], Comparison] = {}
        self.in_formulas: set[Comparison] = set()
        """Those that are only part of a condition, and so cannot be given another answer."""
        self.shape_env: Any = None
        self._answers = {comparison.question: not comparison.holds for comparison in departure}
        with self._listening():
            self.exported = export()

    @contextmanager
    def _listening(self) -> Iterator[None]:
        decide = torch.SymBool.__bool__
        methods: dict[str, Any] = {
            name: self._comparing(getattr(torch.SymInt, name), sign) for name, sign in _COMPARISONS.items()
        }
        methods |= {name: self._choosing(getattr(torch.SymInt, name)) for name in ("__sym_max__", "__sym_min__")}
        with (
            patch.multiple(torch.SymInt, **methods),
            patch.object(torch.SymBool, "__bool__", lambda condition: self._answer(condition, decide(condition))),
        ):
            yield

    def _comparing(self, compare: Callable[..., Any], sign: str) -> Callable[..., Any]:
        """SymPy takes sizes to be positive, so the condition alone says no more of `n == 0` than that it is false."""

        def remember_sides(left: Any, right: Any) -> Any:
            condition = compare(left, right)
            if isinstance(condition, torch.SymBool) and isinstance(right, int | torch.SymInt):
                condition.sides = left.node.expr, sign, _formula(right)
                if self._answers and (question := _question(*condition.sides)) in self._answers and _asking_line():
                    return self._answers[question] == (sign in ("==", ">=", "<="))
            return condition

        return remember_sides

    def _choosing(self, choose: Callable[..., Any]) -> Callable[..., Any]:
        """`max(n, 1)` is simplified to n, which is a comparison too."""

        def note_choice(left: Any, right: Any) -> Any:
            chosen = choose(left, right)
            if isinstance(right, int | torch.SymInt) and (where := _asking_line()):
                self.shape_env = left.node.shape_env
                sides = left.node.expr, _formula(right)
                if _formula(chosen) in sides:
                    larger, smaller = sides if statically_known_true(left >= right) else reversed(sides)
                    self.in_formulas.update(filter(None, [self._note(larger, ">=", smaller, where)]))
            return chosen

        return note_choice

    def _answer(self, condition: Any, answer: bool) -> bool:
        if (where := _asking_line()) is None or condition.node.shape_env is None:
            return answer
        self.shape_env = condition.node.shape_env
        if sides := getattr(condition, "sides", None):
            left, sign, right = sides
            self._note(left, sign, right, where)
            return answer
        for part in condition.node.expr.find(lambda part: part.is_Relational):
            if comparison := self._note(part.lhs, part.rel_op, part.rhs, where):
                self.in_formulas.add(comparison)
        return answer

    def _note(self, left: Any, sign: str, right: Any, where: str) -> Comparison | None:
        gap, relation = _question(left, sign, right)
        example = self.shape_env.backed_var_to_val
        if not gap.free_symbols or not gap.free_symbols <= example.keys():
            return None
        comparison = Comparison(gap, relation, _holds(gap, relation, example), where)
        return self.comparisons.setdefault(comparison.question, comparison)


def _question(left: Any, sign: str, right: Any) -> tuple[Any, str]:
    """What a comparison, or its opposite, says of a gap."""
    return right - left if sign in ("<=", ">") else left - right, "==" if sign in ("==", "!=") else ">="


def _formula(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else int(number)


def _asking_line() -> str | None:
    """Nothing for PyTorch's own ops: they choose a layout or a shortcut, or the converter sees what they assumed."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename in _GO_BETWEENS:
        frame = frame.f_back
    file = frame.f_code.co_filename
    is_internal = file.startswith(_TORCH) and not file.startswith(f"{_TORCH}nn{os.sep}")
    return None if is_internal else f"{os.path.basename(file)}:{frame.f_lineno}"


def _holds(gap: Any, relation: str, sizes: Mapping[Any, Any]) -> bool:
    value = gap.subs({symbol: sizes[symbol] for symbol in gap.free_symbols})
    return bool(value == 0 if relation == "==" else value >= 0)


def _departures(comparisons: list[Comparison], shape_env: Any) -> dict[Departure, list[dict[Any, int]]]:
    """Each that the guards let through, with the ways in which sizes of 0 and 1 lead to it."""
    example = shape_env.backed_var_to_val
    gaps = {comparison: shape_env.replace(comparison.gap) for comparison in comparisons}
    guards = [shape_env.replace(guard.expr) for guard in shape_env.guards]

    @functools.cache
    def value(expression: Any, sizes: frozenset[Any]) -> Any:
        try:
            return expression.subs(dict(sizes))
        except (ZeroDivisionError, AssertionError):  # the run fails there too
            return None

    def at(expression: Any, sizes: Mapping[Any, int]) -> Any:
        return value(expression, frozenset((s, sizes.get(s, example.get(s))) for s in expression.free_symbols))

    def departs(comparison: Comparison, sizes: Mapping[Any, int]) -> bool:
        gap = at(gaps[comparison], sizes)
        return gap is not None and bool(gap == 0 if comparison.relation == "==" else gap >= 0) != comparison.holds

    def samples(symbols: set[Any]) -> Iterator[dict[Any, int]]:
        free = [symbol for symbol in symbols if shape_env.var_to_range[symbol].lower <= 2]
        for values in itertools.product(*({0, 1, 2, int(example[symbol])} for symbol in free)):
            sizes = dict(zip(free, values, strict=True))
            guarded = (at(guard, sizes) for guard in guards if guard.free_symbols <= example.keys())
            if min(values, default=2) < 2 and all(guarded):
                yield sizes

    fragile = [c for c in comparisons if any(departs(c, sizes) for sizes in samples(gaps[c].free_symbols))]
    symbols = {symbol for comparison in fragile for symbol in gaps[comparison].free_symbols}
    if len(symbols) > _MAX_SYMBOLS:
        return {frozenset([comparison]): [] for comparison in fragile}
    found: dict[Departure, list[dict[Any, int]]] = {}
    for sizes in samples(symbols):
        if departure := frozenset(comparison for comparison in fragile if departs(comparison, sizes)):
            small = {symbol: size for symbol, size in sizes.items() if size < 2}
            ways = found.setdefault(departure, [])
            ways += [] if small in ways else [small]
    return found


def export_with_departures(export: Callable[[], Any]) -> tuple[Any, list[list[Comparison]]]:
    """The exported program, and the departures under which the module does something else."""
    first = _Trace(export)
    comparisons, in_formulas = dict(first.comparisons), set(first.in_formulas)
    seen: set[Departure] = set()
    traces = 0
    excluded: list[Departure] = []
    while comparisons:
        found = _departures(list(comparisons.values()), first.shape_env)
        pending = [each for each in found if each not in seen and not any(each >= other for other in excluded)]
        if not pending:
            break
        departure = min(pending, key=lambda each: (len(each), sorted(map(str, each))))
        seen.add(departure)
        ways = found[departure]
        # Empty tensors alone are not worth another trace.
        is_tried = any(0 not in sizes.values() for sizes in ways) and not departure & in_formulas
        traces += is_tried
        again = _retrace(export, departure) if is_tried and traces <= _MAX_TRACES else None
        differing = [sizes for sizes in ways if not (again and are_equal_at(first.exported, again.exported, sizes))]
        if not ways or any(0 not in sizes.values() for sizes in differing):
            excluded.append(departure)
            continue
        if again:
            in_formulas |= {comparisons.get(each.question, each) for each in again.in_formulas}
            comparisons = again.comparisons | comparisons
        where = min(comparison.where for comparison in departure)
        for empty in {frozenset(symbol for symbol in sizes if sizes[symbol] == 0) for sizes in differing}:
            excluded.append(departure | {Comparison(symbol - 1, ">=", True, where) for symbol in empty})
    return first.exported, [
        [each._replace(gap=first.shape_env.replace(each.gap)) for each in sorted(departure, key=str)]
        for departure in excluded
    ]


def _retrace(export: Callable[[], Any], departure: Departure) -> _Trace | None:
    try:
        return _Trace(export, departure)
    except Exception:  # the module rejects those sizes, or export cannot follow it there
        return None
