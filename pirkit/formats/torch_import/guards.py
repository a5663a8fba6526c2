"""The sizes for which an exported graph holds, as assumptions of the open program.

Export follows one side of a branch on a size, such as `if len(x) % 2`. It notes the condition as a guard beside the
graph, in Python's syntax, and a .pt2 file keeps only that text.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from pir import dims
from pir.dims import Dim
from pir.errors import UnsupportedError
from pir.ops import assume
from pirkit.formats.torch_import.sizes import SizeTable
from pirkit.formats.torch_import.small_sizes import Comparison

# Only what leaves a size symbolic: `math.sin` or Python's `max` would take the example's value.
_FUNCTIONS = {
    "__builtins__": {"abs": abs, "round": round},
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "math": SimpleNamespace(floor=math.floor, ceil=math.ceil, trunc=math.trunc),
    "torch": torch,
}
_ON_LAYOUT = (".stride()", ".storage_offset()")


def assume_ranges(ranges: Mapping[Any, Any], sizes: SizeTable) -> None:
    """As in PyTorch, a least size of 2 also lets 0 and 1 pass. What relies on more has an assumption of its own."""
    for expression, bounds in ranges.items():
        if (dim := sizes.of_expression(expression)) is not None:
            if bounds.lower.is_Integer and bounds.lower > 2:
                assume(dim, ">=", int(bounds.lower), f"the model was exported for {dim} from {bounds.lower}")
            if bounds.upper.is_Integer:
                assume(int(bounds.upper), ">=", dim, f"the model was exported for {dim} up to {bounds.upper}")


def assume_guards(guards: Iterable[str], exported: Any, examples: Sequence[Any], sizes: SizeTable) -> None:
    """`examples` are the traced values of the user's inputs. A program's inputs have no layout to guard."""
    for guard in guards:
        if any(word in guard for word in _ON_LAYOUT):
            continue
        names = {**_FUNCTIONS, "L": _Arguments(exported, examples)}
        try:
            margin = _margin(ast.parse(guard, mode="eval").body, functools.partial(_gap, names, sizes))
        except (LookupError, NameError, AttributeError, SyntaxError, TypeError) as error:
            raise UnsupportedError(f"the graph holds only if {guard}, which pirkit cannot check") from error
        assume(margin, ">=", 0, f"the model was exported for inputs L with {guard}")


def assume_no_departure(departure: Sequence[Comparison], sizes: SizeTable) -> None:
    """At least one of the comparisons comes out as it did for the example."""
    margins = []
    for comparison in departure:
        if (gap := sizes.of_expression(comparison.gap)) is None:  # it is computed in floats
            found = [sizes.of_expression(symbol) for symbol in comparison.gap.free_symbols]
            margins.append(functools.reduce(dims.dim_min, [dim for dim in found if dim is not None]) - 2)
        else:
            margin = dims.dim_min(gap, -gap) if comparison.relation == "==" else gap
            margins.append(margin if comparison.holds else -1 - margin)
    lines = ", ".join(dict.fromkeys(comparison.where for comparison in departure))
    message = f"the model was exported for larger sizes, and treats a size of 0 or 1 apart at {lines}"
    assume(functools.reduce(dims.dim_max, margins), ">=", 0, message)


class _Arguments(dict[str, Any]):
    """What a guard calls L: the arguments of `forward` by name, or all their leaves as "flat_args"."""

    def __init__(self, exported: Any, examples: Sequence[Any]) -> None:
        args, kwargs = tree_unflatten(examples, exported.call_spec.in_spec)
        names = exported.module_call_graph[0].signature.forward_arg_names or []
        super().__init__(zip(names, args, strict=False), flat_args=examples)
        self.update(kwargs)

    def __missing__(self, name: str) -> dict[Any, Any]:
        """For `**name`, whose items are here under their own keys, and `*name`, whose are name_0 and so on."""
        return {**self, **{place: self[key] for place in range(len(self)) if (key := f"{name}_{place}") in self}}


def _margin(condition: ast.expr, gap: Callable[[ast.expr, ast.expr], Dim]) -> Dim:
    """A dim that is at least 0 exactly when the condition holds. `gap(a, b)` is that of `a >= b`."""
    match condition:
        case ast.BoolOp(op, parts):
            combine = dims.dim_min if isinstance(op, ast.And) else dims.dim_max
            return functools.reduce(combine, (_margin(part, gap) for part in parts))
        case ast.UnaryOp(ast.Not(), opposite):
            return -1 - _margin(opposite, gap)
        case ast.Compare(a, [ast.GtE()], [b]) | ast.Compare(b, [ast.LtE()], [a]):
            return gap(a, b)
        case ast.Compare(a, [ast.Lt()], [b]) | ast.Compare(b, [ast.Gt()], [a]):
            return -1 - gap(a, b)
        case ast.Compare(a, [ast.Eq()], [b]):
            return dims.dim_min(gap(a, b), gap(b, a))
        case ast.Compare(a, [ast.NotEq()], [b]):
            return -1 - dims.dim_min(gap(a, b), gap(b, a))
    raise SyntaxError("not a comparison")


def _gap(names: dict[str, Any], sizes: SizeTable, a: ast.expr, b: ast.expr) -> Dim:
    gap = eval(f"({ast.unparse(a)}) - ({ast.unparse(b)})", names)
    gap = math.floor(gap) if isinstance(gap, float | torch.SymFloat) else gap
    if (found := sizes.find(gap)) is not None:
        return found
    # The program has to compute it from floats, into a symbol, and those are never negative.
    if (found := sizes.measure(torch.sym_max(gap + 1, 0))) is None:
        raise LookupError(f"{gap} does not follow from the sizes of the inputs")
    return found - 1
