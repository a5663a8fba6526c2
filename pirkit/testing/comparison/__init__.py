"""Running two models on the same inputs, and saying whether, and where, they differ."""

from pirkit.testing.comparison.comparing import compare_models
from pirkit.testing.comparison.model import Model, overriding
from pirkit.testing.comparison.report import Comparison

__all__ = ["Comparison", "Model", "compare_models", "overriding"]
