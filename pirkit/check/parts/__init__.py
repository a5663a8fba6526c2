"""Checking a model in parts: node against what replaced it, and a backend on ever smaller pieces."""

from pirkit.check.parts.bisection import BackendFor
from pirkit.check.parts.verdicts import Lowering, check_backend, check_nodes, shares_inner_names

__all__ = ["BackendFor", "Lowering", "check_backend", "check_nodes", "shares_inner_names"]
