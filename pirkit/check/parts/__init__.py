"""Checking a model in parts: node against what replaced it, and a backend on ever smaller pieces."""

from pirkit.check.parts.bisection import BackendFor
from pirkit.check.parts.verdicts import Lowering, NodeCheck, check_backend, shares_inner_names

__all__ = ["BackendFor", "Lowering", "NodeCheck", "check_backend", "shares_inner_names"]
