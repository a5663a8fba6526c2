"""Every built-in rewrite. For one op, those of equal cost are preferred in the order of registration."""

# ruff: noqa: F401, I001
from prim_rules.rewrites import arithmetic, reciprocals, functions, logic, bits, movement, indexing, windows, reductions
from prim_rules.rewrites import linear, activations, control, ranks, dtypes
from prim_rules.rewrites.registry import BUILT_IN

__all__ = ["BUILT_IN"]
