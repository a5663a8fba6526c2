"""Small Paddle programs, a few ops each. Importing this package needs Paddle."""

from tests.paddle_in.cases import control, layers, spelt_out, tensors  # noqa: F401
from tests.paddle_in.cases.registry import CASES, real

__all__ = ["CASES", "real"]
