"""Arrays for samples. Each depends only on its arguments, so adding a sample changes no other."""

import numpy as np


def normal(*shape, dtype="float32", scale=1.0, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def between(low, high, *shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape)).astype(dtype)


def integers(low, high, *shape, dtype="int64", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def floats(*values, dtype="float32"):
    return np.array(values, dtype)


def in_float64(formula):
    """A reference that evaluates `formula` in float64 and rounds to the dtype of its first argument."""

    def widened(item):
        return item.astype(np.float64) if isinstance(item, np.ndarray) and item.dtype.kind in "fV" else item

    def reference(*arguments, **attributes):
        result = formula(*map(widened, arguments), **{name: widened(item) for name, item in attributes.items()})
        return np.asarray(result).astype(arguments[0].dtype)

    return reference
