"""Proof that a rule, or a lowered model, is right."""

__all__: list[str] = []
