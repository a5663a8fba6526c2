"""Proof that a rule, or a lowered model, is right."""

from pirkit.testing.rule_check import op_check

__all__ = ["op_check"]
