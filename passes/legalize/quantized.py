"""A QDQ model in integers: the floats between a `dequantize_linear` and the next `quantize_linear` go.

A conv or a product of dequantised bytes becomes one of int32, which is dequantised in turn. Dequantisations move down
and quantisations up, until each pair meets. A target then computes that pair as one change of scale.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from passes.legalize.built_in import has_built_in_meaning
from passes.legalize.constants import Constants
from passes.legalize.frozen import CONVS, arguments_of, called_with
from pir import Operation, Tensor, Value, dims, dtypes
from pir.dtypes import Array
from pir.ops import broadcast_to, constant
from pir.ops.movement import reshaped, transposed
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import Rewrite, peephole, uniform_value
from pir.tensor import emit
from pir.types import as_axis
from prim_rules.elementwise import clip
from prim_rules.quantization import dequantize_linear, quantize_linear
from prim_rules.reductions import axes_or_all
from prim_rules.rewrites.registry import before_broadcast

_INT8, _UINT8, _INT32 = map(np.dtype, ("int8", "uint8", "int32"))
_BYTES = frozenset({_INT8, _UINT8})
_MOST_TERMS = 2**15
"""Products of bytes whose sum int32 surely holds."""
_SUM_BITS = 20
"""How much finer than the larger of their scales two operands are added."""
_FINE_ENOUGH = 2**-6
"""A bias may be rounded to a step that is this small beside the result's."""

_CLIPS = frozenset({"relu", "relu6", "hardtanh", "clip"})
_PICKS = frozenset(
    {"reshape", "transpose", "slice", "flatten", "squeeze", "unsqueeze", "pad_nd", "max_pool1d", "max_pool2d"}
    | {"resample", "interpolate", "depth_to_space", "space_to_depth", "pixel_shuffle", "pixel_unshuffle"}
)
"""They give elements of their operand, whichever increasing function of those it holds."""
_GLOBAL_POOLS = frozenset(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3))


class _Affine(NamedTuple):
    """A `quantize_linear` or a `dequantize_linear` whose scales are known, and are positive."""

    x: Tensor
    scales: Array
    zero_point: int
    axis: int | None
    """That of the scales; None for one."""

    def centred(self) -> Tensor:
        wide = self.x.astype(_INT32)
        return wide - self.zero_point if self.zero_point else wide

    def real(self) -> Tensor:
        zero_point = constant(self.zero_point, self.x.dtype) if self.zero_point else None
        result: Tensor = dequantize_linear(self.x, constant(self.scales, dtypes.FLOAT32), zero_point, self.axis or 0)
        return result

    def quantised(self, real: Tensor, dtype: dtypes.DType) -> Tensor:
        scales, zero_point = constant(self.scales, dtypes.FLOAT32), constant(self.zero_point, dtype)
        result: Tensor = quantize_linear(real, scales, zero_point, self.axis or 0)
        return result


def _is(op: Operation | None, names: Any) -> bool:
    return op is not None and op.name in names and (op.body is None or has_built_in_meaning(op))


def _picks(op: Operation | None) -> bool:
    if op is None or not _is(op, _PICKS) or len(op.results) != 1 or len(op.operands) != 1:
        return False
    mode = op.attributes.get("mode")
    return mode in (None, "nearest", "nearest-exact", "reflect", "replicate", "circular") and not op.attributes.get(
        "crop"
    )


def _is_elementwise(op: Operation) -> bool:
    if op.body:
        return all(_is_elementwise(each) or each.name == "require" for each in op.body.block)
    is_splat = len(op.results) == 1 and uniform_value(op.result) is not None
    return is_splat or bool(op.name in PRIMITIVE_TABLE and PRIMITIVE_TABLE[op.name].scalar)


def _applied(op: Operation, x: Tensor) -> Tensor:
    """The op, on another operand."""
    if op.body is None:
        return emit(op.name, x, **op.attributes)
    given = arguments_of(op)
    return called_with(op.name, given | {next(name for name in given if isinstance(given[name], Tensor)): x})


def largest_sums(weight: Tensor, numbers: Array | None, zero_point: int, axis: int) -> Array:
    """For each output, along `axis`, the largest sum of products with bytes. The `numbers` may be unknown."""
    if numbers is None:
        return np.array(255 * 255 * int(weight.size // weight.shape[axis]))
    sizes = np.abs(np.broadcast_to(numbers, [int(size) for size in weight.shape]).astype(np.int16) - zero_point)
    return np.asarray(255 * sizes.sum(tuple(other for other in range(weight.ndim) if other != axis), np.int64))


class _Integers:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants

    def rewrites(self) -> list[Rewrite]:
        by_name = {
            self._signed: ["dequantize_linear"],
            self._after_picking: _PICKS,
            self._after_padding: ["pad", "pad_nd"],
            self._conv: [*CONVS, "conv1d_transpose", "conv2d_transpose"],
            self._product: ["matmul", "addmm", "linear"],
            self._mean: ["mean", *_GLOBAL_POOLS],
            self._quantisation: ["quantize_linear"],
        }

        def of_built_in(function: Any) -> Any:
            return lambda op, *_, **__: function(op) if op.body is None or has_built_in_meaning(op) else None

        return [peephole(*names)(of_built_in(function)) for function, names in by_name.items()]

    def _array(self, x: Any) -> Array | None:
        return self._constants.contents(x.value) if isinstance(x, Tensor) else np.asarray(x)

    def _affine(self, op: Operation | None, name: str) -> _Affine | None:
        if op is None or not _is(op, [name]):
            return None
        given = arguments_of(op)
        x, real = given["x"], op.result if name == "dequantize_linear" else given["x"]
        scales, zeros = (
            self._array(given["scale"]),
            self._array(0 if given["zero_point"] is None else given["zero_point"]),
        )
        if scales is None or zeros is None or given["block_size"] or x.type.symbols or x.size == 0:
            return None
        is_plain = real.dtype == scales.dtype == dtypes.FLOAT32 and (zeros == zeros.flat[0]).all()
        if not is_plain or not ((scales >= 2.0**-60) & (scales <= 2.0**60)).all():
            return None
        if (scales == scales.flat[0]).all():
            return _Affine(x, np.array(scales.flat[0], np.float64), int(zeros.flat[0]), None)
        return _Affine(x, scales.astype(np.float64).ravel(), int(zeros.flat[0]), as_axis(given["axis"], x.ndim))

    def _bytes(self, real: Tensor, axis: int | None = None) -> _Affine | None:
        """Of a dequantised operand that has one scale, or else one for each slice along `axis`."""
        op = real.value.op
        if op and op.name == "transpose" and axis is not None:
            order = op.attributes["axes"]
            inner = self._bytes(Tensor(op.operands[0]), order[axis])
            return inner and inner._replace(x=transposed(inner.x, order))
        found = self._affine(op, "dequantize_linear")
        return found if found and found.x.dtype in _BYTES and found.axis in (None, axis) else None

    def _signed(self, op: Operation) -> Tensor | None:
        """Between a quantisation and its dequantisation, uint8 is as good as int8."""
        after = self._affine(op, "dequantize_linear")
        before = self._affine(after.x.value.op, "quantize_linear") if after and after.x.dtype == _UINT8 else None
        if after is None or before is None:
            return None
        signed = before._replace(zero_point=before.zero_point - 128).quantised(before.x, _INT8)
        return after._replace(x=signed, zero_point=after.zero_point - 128).real()

    def _after_picking(self, op: Operation) -> Tensor | None:
        found = self._bytes(Tensor(op.operands[0])) if _picks(op) else None
        return found and found._replace(x=_applied(op, found.x)).real()

    def _after_padding(self, op: Operation) -> Tensor | None:
        """0 is the zero point."""
        given = arguments_of(op) if op.body else {"value": Tensor(op.operands[1])}
        found, value = self._bytes(Tensor(op.operands[0])), self._array(given["value"])
        if found is None or value is None or value.any():
            return None
        zero = constant(found.zero_point, found.x.dtype)
        padded = (
            called_with(op.name, given | {"x": found.x, "value": zero})
            if op.body
            else emit("pad", found.x, zero, **op.attributes)
        )
        return found._replace(x=padded).real()

    def _final_scale(self, value: Value) -> float:
        """That of the quantisation in which the value ends; 0 if it is also used otherwise."""
        while value.user_count == 1 and _is(value.users[0], _CLIPS):
            value = value.users[0].result
        found = self._affine(value.users[0], "quantize_linear") if value.user_count == 1 else None
        return float(found.scales.min()) if found else 0

    def _whole_bias(self, bias: Tensor | None, scales: Array, result: Value) -> Array | None:
        """The bias in steps of the sums, if it is whole in those or its rounding is lost in a quantisation."""
        if bias is None or bias.ndim != 1 or (array := self._array(bias)) is None:
            return None
        found = self._affine(bias.value.op, "dequantize_linear")
        numbers = self._array(found.x) if found and np.allclose(found.scales, scales, rtol=2**-22, atol=0) else None
        if found and numbers is not None:
            steps = numbers.astype(np.float64) - found.zero_point
        elif scales.max() <= self._final_scale(result) * _FINE_ENOUGH:
            steps = np.rint(array / scales)
        else:
            return None
        return steps if (np.abs(steps) < 2**48).all() else None

    def _halvings(self, bias: Array | None, weight: _Affine, axis: int) -> Array | None:
        """How often each output must be halved for its bias to fit too; None if none must.

        A filter that is nearly 0 has a tiny scale, and so a huge bias, beside which its sum's last bits do not count.
        """
        if bias is None:
            return None
        reach = np.abs(bias) + largest_sums(weight.x, self._array(weight.x), weight.zero_point, axis)
        return np.maximum(np.frexp(reach + 2)[1] - 31, 0) if reach.max() >= 2**31 else None

    def _dequantised(self, sums: _Affine, bias: Tensor | None, whole: Array | None, halvings: Array | None) -> Tensor:
        """Of the sums, and a bias that is not in them yet. It is `whole` in their steps, if it can be."""

        def spread(vector: Tensor) -> Tensor:
            return reshaped(vector, [vector.size, *[1] * (sums.x.ndim - 1 - (sums.axis or 0))])

        if whole is None:
            return sums.real() if bias is None else sums.real() + (spread(bias) if bias.ndim == 1 else bias)
        if halvings is not None:
            halved = sums.x >> spread(constant(halvings, _INT32))
            sums, whole = sums._replace(x=halved, scales=np.ldexp(sums.scales, halvings)), np.ldexp(whole, -halvings)
        return sums._replace(x=sums.x + spread(constant(np.rint(whole), _INT32))).real()

    def _conv(self, op: Operation) -> Tensor | None:
        given = arguments_of(op)
        outputs = 0 if op.name in CONVS else 1
        x, weight, bias = self._bytes(given["x"]), self._bytes(given["weight"], outputs), given["bias"]
        if x is None or weight is None or weight.x.size > _MOST_TERMS * weight.x.shape[outputs]:
            return None
        if outputs and (given["groups"] != 1 or np.max(given["dilation"]) > 1):
            return None  # few targets have these, and their parts are better computed in floats
        scales, axis = x.scales * weight.scales, 1 if given["data_format"][1] == "C" else x.x.ndim - 1
        whole = self._whole_bias(bias, scales, op.result)
        halvings = self._halvings(whole, weight, outputs)
        own = None
        if whole is not None and halvings is None:
            own, bias, whole = constant(whole, _INT32), None, None
        sums = called_with(op.name, given | {"x": x.centred(), "weight": weight.centred(), "bias": own})
        return self._dequantised(_Affine(sums, scales, 0, axis), bias, whole, halvings)

    def _product(self, op: Operation) -> Tensor | None:
        given = {} if op.body is None else arguments_of(op)
        left, right, bias = (
            (*map(Tensor, op.operands), None)
            if op.body is None
            else map(given.get, ("x", "y", "input") if op.name == "addmm" else ("x", "weight", "bias"))
        )
        assert left is not None and right is not None
        x, weight = self._bytes(left), self._bytes(right, right.ndim - 1)
        if (
            x is None
            or weight is None
            or left.shape[-1] > _MOST_TERMS
            or not given.get("alpha", 1) == given.get("beta", 1) == 1
        ):
            return None
        scales, sums = x.scales * weight.scales, x.centred() @ weight.centred()
        whole = self._whole_bias(bias, scales, op.result)
        halvings = self._halvings(whole, weight, right.ndim - 1)
        return self._dequantised(_Affine(sums, scales, 0, sums.ndim - 1), bias, whole, halvings)

    def _mean(self, op: Operation) -> Tensor | None:
        given, x = arguments_of(op), self._bytes(Tensor(op.operands[0]))
        if x is None:
            return None
        if op.name == "mean":
            axes = axes_or_all(given["axis"], x.x.ndim)
        else:
            axes = tuple(axis + (given["data_format"][1] == "C") for axis in range(1, x.x.ndim - 1))
        count = int(x.x.size) // int(op.result.type.size)
        if not axes or count != dims.product(x.x.shape[axis] for axis in axes) or count * 255 >= 2**31:
            return None
        sums = reshaped(emit("reduce_sum", x.centred(), axes=tuple(sorted(axes))), op.result.shape)
        return _Affine(sums, x.scales / count, 0, None).real()

    def _quantisation(self, op: Operation) -> Tensor | None:
        to, dtype = self._affine(op, "quantize_linear"), op.result.dtype
        if to is None or to.axis is not None or dtype not in _BYTES or (source := to.x.value.op) is None:
            return None
        if (own := self._bytes(to.x)) and (own.scales, own.zero_point, own.x.dtype) == (
            to.scales,
            to.zero_point,
            dtype,
        ):
            return own.x
        if not self._is_from_integers(source):
            return self._looked_up(source, to, dtype)
        operands = [Tensor(x) for x in source.operands]
        if source.name == "concat":
            return emit("concat", *(to.quantised(x, dtype) for x in operands), **source.attributes)
        if source.name in _PICKS:
            return _applied(source, to.quantised(operands[0], dtype))
        if source.name in _CLIPS:
            return self._clipped(source, to, dtype)
        return to.quantised(self._combined(source), dtype) if source.name != "dequantize_linear" else None

    def _looked_up(self, op: Operation, to: _Affine, dtype: dtypes.DType) -> Tensor | None:
        """A function of one byte is a table."""
        x = self._bytes(Tensor(op.operands[0])) if len(op.operands) == len(op.results) == 1 else None
        if x is None or not _is(op, [op.name]) or not _is_elementwise(op):
            return None
        lowest = dtypes.lowest(x.x.dtype)
        every = x._replace(x=constant(np.arange(256) + lowest, x.x.dtype)).real()
        if (table := self._array(to.quantised(_applied(op, every), dtype))) is None:
            return None
        return emit("gather", constant(table), x._replace(zero_point=lowest).centred(), axes=(0,), batch=0, wrap=False)

    def _is_from_integers(self, op: Operation | None) -> bool:
        """Whether a quantisation of the op's result can be moved up until it meets a dequantisation."""
        if op is None or op.name == "dequantize_linear":
            return op is not None
        if op.name in ("add", "sub", "mul"):
            return all(self._bytes(before_broadcast(Tensor(x))) for x in op.operands)
        if op.name == "concat":
            return all(self._is_from_integers(x.op) for x in op.operands)
        return (_picks(op) or self._bounds(op) is not None) and self._is_from_integers(op.operands[0].op)

    def _bounds(self, op: Operation) -> list[float] | None:
        if not _is(op, _CLIPS) or op.result.type != op.operands[0].type:
            return None
        given = {"min": 0, "max": 6 if op.name == "relu6" else None} | arguments_of(op)
        arrays = [
            self._array(far if given[name] is None else given[name])
            for name, far in (("min", -np.inf), ("max", np.inf))
        ]
        bounds = [float(array.item()) for array in arrays if array is not None and array.size == 1]
        return bounds if len(bounds) == 2 and bounds[0] <= bounds[1] else None

    def _clipped(self, op: Operation, to: _Affine, dtype: dtypes.DType) -> Tensor:
        ends = dtypes.lowest(dtype), dtypes.highest(dtype)
        with np.errstate(over="ignore"):
            levels = np.rint(np.array(self._bounds(op), np.float32) / np.float32(to.scales)) + to.zero_point
        low, high = (int(level) for level in np.clip(levels, *ends))
        y = to.quantised(Tensor(op.operands[0]), dtype)
        return y if (low, high) == ends else clip(y, low, high)

    def _combined(self, op: Operation) -> Tensor:
        """A sum, difference or product of two dequantised operands."""
        reals = [before_broadcast(Tensor(x)) for x in op.operands]
        a, b = (found for x in reals if (found := self._bytes(x)))
        if op.name == "mul":
            fine, terms = a.scales * b.scales, [a.centred(), b.centred()]
        else:
            fine = np.array(max(a.scales, b.scales) / 2**_SUM_BITS)
            terms = [_Affine(x, fine, 0, None).quantised(x, _INT32) for x in reals]
        return _Affine(emit(op.name, *(broadcast_to(x, op.result.shape) for x in terms)), fine, 0, None).real()


def in_integers(constants: Constants) -> list[Rewrite]:
    """For a program whose weights are frozen. A result that lay near the middle of two steps may move by one."""
    return _Integers(constants).rewrites()
