"""Errors for a call that does not fit, with our spelling of what habits from PyTorch and NumPy lead users to write."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pir import scope
from pir.errors import CallError, did_you_mean

OFFERED: dict[str, Callable[..., Any]] = {}
"""The ops that `pirkit` offers, which stands above this file."""

_KEYWORDS = {
    "dim": ("axis", "axes"), "dims": ("axis", "axes"), "dim0": ("axis1",), "dim1": ("axis2",),
    "start_dim": ("start_axis",), "end_dim": ("stop_axis",), "keepdims": ("keepdim",), "eps": ("epsilon",),
    "input": ("x",), "other": ("y",), "target": ("label",), "size": ("shape",), "correction": ("unbiased",),
}  # fmt: skip
_NEEDLESS_KEYWORDS = frozenset({"device", "inplace", "layout", "memory_format", "out", "requires_grad"})
_NOT_FOR_NUMPY = "; NumPy's functions cannot be traced: write pk.NAME for np.NAME"

_FUNCTIONS = {
    "cat": "concatenate", "clamp": "clip", "clamp_max": "minimum", "clamp_min": "maximum", "div": "divide",
    "eq": "equal", "expand": "broadcast_to", "ge": "greater_equal", "gt": "greater", "le": "less_equal", "lt": "less",
    "mm": "matmul", "mul": "multiply", "ne": "not_equal", "neg": "negative", "permute": "transpose", "pow": "power",
    "repeat": "tile", "sub": "subtract", "take_along_dim": "take_along_axis", "tensor": "constant", "chunk": "split",
    "amax": "max", "amin": "min",
}  # fmt: skip
_CASTS = {"bfloat16": "bfloat16", "bool": "bool", "double": "float64", "float": "float32", "half": "float16",
          "int": "int32", "long": "int64"}  # fmt: skip
_MEMBERS = {
    "backward": "pk.grad(y, xs)", "clone": "x.copy()", "contiguous": "x alone", "cpu": "x alone",
    "detach": "pk.stop_gradient(x)", "dim": "x.ndim", "expand_as": "pk.broadcast_to(x, y.shape)",
    "grad": "pk.grad(y, [x])", "indices": "x.argmax(axis) for the positions", "mT": "x.swapaxes(-1, -2)",
    "new_ones": "pk.ones(shape, x.dtype)", "new_zeros": "pk.zeros(shape, x.dtype)", "numel": "x.size",
    "permute": "x.transpose(axes)", "t": "x.T", "to": "x.astype(dtype)", "type_as": "x.astype(y.dtype)",
    "values": "x.max(axis) alone, which gives no positions", "view": "x.reshape(shape)",
    "view_as": "x.reshape(y.shape)", **{name: f'x.astype("{dtype}")' for name, dtype in _CASTS.items()},
}  # fmt: skip


def bound_call(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        hints = "".join(_keyword_hint(key, signature) for key in kwargs if key not in signature.parameters)
        if kwargs.get("out", ...) is None:  # as NumPy's function passes it to the method of its name
            hints = _NOT_FOR_NUMPY
        raise CallError(f"{name}{inspect.Signature(bare)}: {error}{hints}").at(scope.current_location()) from None


def check_call(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    bound_call(op.__name__, inspect.signature(op), args, kwargs)


def _keyword_hint(keyword: str, signature: inspect.Signature) -> str:
    if own := next((name for name in _KEYWORDS.get(keyword, ()) if name in signature.parameters), None):
        return f"; write {own}= for {keyword}="
    return f"; leave out {keyword}=" if keyword in _NEEDLESS_KEYWORDS else did_you_mean(keyword, signature.parameters)


def function_hint(name: str) -> str:
    """For a name that `pirkit` lacks."""
    return f"; write pk.{_FUNCTIONS[name]}" if name in _FUNCTIONS else ""


def missing_member(name: str) -> AttributeError:
    plain = name.removesuffix("_")
    function = plain if plain in OFFERED else _FUNCTIONS.get(plain)
    if plain in _MEMBERS or function is None:
        spelling = _MEMBERS.get(plain)
    else:
        is_unary = function in OFFERED and len(inspect.signature(OFFERED[function]).parameters) == 1
        spelling = f"{'x = ' * (plain != name)}pk.{function}(x{', ...' * (not is_unary)})"
    hint = f"; write {spelling}" if spelling else "; a tensor has no device" * (name == "device")
    return AttributeError(f"a Tensor has no attribute {name!r}{hint}")


def error_hint(error: Exception) -> str:
    """For an error of Python's own in a rule or a rewrite."""
    if "does not support ufuncs" in str(error):
        return _NOT_FOR_NUMPY
    is_size_called = str(error) in ("'int' object is not callable", "'SymDim' object is not callable")
    return "; for x.size(axis), write x.shape[axis]" * is_size_called
