"""What a case is, and the inputs that many share."""

from typing import Any, NamedTuple


class Input(NamedTuple):
    """A shape, in which a name is a dynamic size, and the range of the values."""

    shape: tuple
    dtype: str = "float32"
    low: Any = -2
    high: Any = 2


def real(*shape):
    return Input(shape)


def unit(*shape):
    return Input(shape, "float32", 0.05, 0.95)


def ids(limit, *shape):
    return Input(shape, "int64", 0, limit)


CASES = {}


def case(*inputs, **layers):
    """Register a function of the inputs. It takes, by keyword, the layers that the given functions make."""
    if callable(inputs[0]):  # Paddle's exporter applies a decorator again, with the function first
        return inputs[0]

    def register(function):
        CASES[function.__name__] = (function, inputs, layers)
        return function

    return register


MATRIX, IMAGE, SEQUENCE = real("n", 6), real("n", 4, 7, 6), real("n", "t", 4)
ANY_IMAGE, VOLUME, LINE = real("n", 4, "h", "w"), real("n", 2, 4, 5, 4), real("n", 4, 7)
