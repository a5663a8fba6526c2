"""What frozen weights allow: a scale or a shift for each channel goes into the weights of the product before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from passes.legalize.built_in import has_built_in_meaning
from passes.legalize.constants import Constants
from pir import Operation, Tensor, Value, dims, dtypes
from pir.composite import COMPOSITE_TABLE
from pir.dims import Dim
from pir.ops import rsqrt, zeros
from pir.ops.movement import reshaped
from pir.rewrite import Rewrite, peephole
from pir.rule_arguments import call_arguments
from prim_rules.padding import pad_amounts
from prim_rules.rewrites.axes import with_rank
from prim_rules.rewrites.registry import before_broadcast
from prim_rules.sliding import Window

CONVS = frozenset(f"conv{rank}d" for rank in (1, 2, 3))
PRODUCTS = CONVS | {f"{name}_transpose" for name in CONVS} | {"addmm", "linear"}


def arguments_of(op: Operation) -> dict[str, Any]:
    return call_arguments(op, [Tensor(x) for x in op.operands])


def called_with(name: str, arguments: dict[str, Any]) -> Tensor:
    composite = COMPOSITE_TABLE[name]
    result: Tensor = composite.apply(composite, {key: arguments[key] for key in composite.signature.parameters})
    return result


def _producer(value: Value, names: frozenset[str]) -> Operation | None:
    op = value.op
    return op if op and op.name in names and value.user_count == 1 and has_built_in_meaning(op) else None


def weight_folds(constants: Constants) -> list[Rewrite]:
    def are_fixed(*tensors: Any) -> bool:
        """And not dequantised, which scaling would undo."""
        return all(x is None or (isinstance(x, Tensor) and constants.is_plain(x.value)) for x in tensors)

    def folded(y: Tensor, affine: Callable[[int], tuple[Tensor | None, Tensor | None] | None]) -> Tensor | None:
        """`affine` gives, for the channel axis of y, a factor and a term for each channel, in float64."""
        is_matrix_product = (op := y.value.op) and op.name == "matmul" and y.ndim == 2 and y.value.user_count == 1
        if op is None or not (is_matrix_product or _producer(y.value, PRODUCTS)) or y.dtype not in dtypes.FLOATS:
            return None
        name = "linear" if is_matrix_product else op.name
        given: dict[str, Any] = (
            {"x": Tensor(op.operands[0]), "weight": Tensor(op.operands[1]), "bias": None}
            if is_matrix_product
            else arguments_of(op)
        )
        weight_name, bias_name = ("y", "input") if op.name == "addmm" else ("weight", "bias")
        weight, bias = given[weight_name], given[bias_name]
        is_dense = name in ("addmm", "linear")
        axis = y.ndim - 1 if is_dense or not given["data_format"].startswith("NC") else 1
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and (bias is None or bias.ndim == 1)
        if not is_plain or not are_fixed(weight, bias) or weight.dtype != y.dtype or (found := affine(axis)) is None:
            return None
        (factor, term), channels = found, y.shape[axis]
        bias = zeros([channels], dtypes.FLOAT64) + (0 if bias is None else bias.astype(dtypes.FLOAT64))
        if factor is not None:
            factor = zeros([channels], dtypes.FLOAT64) + factor
            if op.name.endswith("_transpose"):  # [inputs, outputs / groups, *kernel]
                groups = given["groups"]
                grouped = reshaped(
                    weight, [groups, weight.shape[0] // groups, weight.shape[1], dims.product(weight.shape[2:])]
                )
                scaled = grouped * reshaped(factor, [groups, 1, weight.shape[1], 1])
            else:
                scaled = weight * (factor if is_dense else reshaped(factor, [channels, *[1] * (weight.ndim - 1)]))
            weight, bias = reshaped(scaled, weight.shape).astype(y.dtype), bias * factor
            if not constants.is_finite(weight.value):
                return None
        bias = bias if term is None else bias + term
        result = called_with(name, given | {weight_name: weight, bias_name: bias.astype(y.dtype)})
        assert result.value.op is not None
        result.value.op.location = op.location
        return result

    @peephole("batch_norm")
    def fold_batch_norm(op: Operation, x: Tensor, *_: Tensor, **__: Any) -> Tensor | None:
        if not has_built_in_meaning(op):
            return None
        given = arguments_of(op)
        names = "running_mean", "running_var", "weight", "bias"
        uses_batch = given["training"] if given["use_global_stats"] is None else not given["use_global_stats"]

        def affine(axis: int) -> tuple[Tensor, Tensor] | None:
            if axis != (1 if given["data_format"].startswith("NC") else x.ndim - 1):
                return None
            mean, variance, scale, shift = (
                None if given[n] is None else given[n].astype(dtypes.FLOAT64) for n in names
            )
            factor = rsqrt(variance + given["epsilon"]) * (1 if scale is None else scale)
            return factor, (0 if shift is None else shift) - mean * factor

        is_fixed = are_fixed(*map(given.get, names)) and not isinstance(given["epsilon"], Tensor)
        return None if uses_batch or not is_fixed else folded(x, affine)

    @peephole("add", "mul")
    def fold_per_channel(op: Operation, a: Tensor, b: Tensor) -> Tensor | None:
        y, other = (b, before_broadcast(a)) if are_fixed(before_broadcast(a)) else (a, before_broadcast(b))

        def affine(axis: int) -> tuple[Tensor | None, Tensor | None] | None:
            if any(size != 1 for place, size in enumerate(with_rank(other, y.ndim).shape) if place != axis):
                return None
            vector = reshaped(other, [other.size]).astype(dtypes.FLOAT64)
            return (None, vector) if op.name == "add" else (vector, None)

        return folded(y, affine) if are_fixed(other) else None

    def zero_padding(op: Operation) -> list[tuple[Dim, Dim]] | None:
        """The amounts, if the op adds zeros."""
        if op.name == "pad":
            low, high, value = op.attributes["low"], op.attributes["high"], Tensor(op.operands[1])
        elif op.name == "pad_nd" and op.attributes["mode"] == "constant" and has_built_in_meaning(op):
            given = arguments_of(op)
            is_last, value = (given["data_format"] or "NC")[1] != "C", given["value"]
            low, high = pad_amounts(given["pad"], op.result.ndim, is_last)
        else:
            return None
        number = (constants.contents(value.value) if are_fixed(value) else None) if isinstance(value, Tensor) else value
        return list(zip(low, high, strict=True)) if number is not None and number == 0 else None

    @peephole(*CONVS)
    def fold_padding(op: Operation, x: Tensor, *_: Tensor, **__: Any) -> Tensor | None:
        pad = x.value.op
        amounts = zero_padding(pad) if pad and x.value.user_count == 1 and has_built_in_meaning(op) else None
        if pad is None or amounts is None or amounts[:2] != [(0, 0)] * 2:
            return None
        given = arguments_of(op)
        if given["data_format"][1] != "C" or not all(type(n) is int and n >= 0 for pair in amounts for n in pair):
            return None
        stride, padding, dilation, layout = (given[name] for name in ("stride", "padding", "dilation", "data_format"))
        window = Window.over(x.shape[2:], given["weight"].shape[2:], stride, padding, dilation, op.name, layout)
        padding = [(a + low, b + high) for (a, b), (low, high) in zip(window.padding, amounts[2:], strict=True)]
        return called_with(op.name, given | {"x": Tensor(pad.operands[0]), "padding": padding})

    return [fold_batch_norm, fold_per_channel, fold_padding]
