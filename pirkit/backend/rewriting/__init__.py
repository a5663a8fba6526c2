"""Rewrites of a lowered program into the forms that run fast."""
