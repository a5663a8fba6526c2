"""Ops that take or give complex tensors. Such a value is a `Complex`, and `call.dtype` is that of its parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.errors import UnsupportedError
from pirkit import ops as pk
from pirkit.formats.torch_import.gradient_marks import STRAIGHT_THROUGH
from pirkit.formats.torch_import.table import (
    CONVERTERS,
    Call,
    Conversion,
    aten_op,
    converted,
    converts,
    converts_complex,
    is_one,
    with_an_axis,
)
from pirkit.formats.torch_import.tensors import paired, unpaired
from prim_rules import complex_functions
from prim_rules.complex_numbers import Complex
from prim_rules.signal import dft

_LINEAR: dict[tuple[int, ...], str] = {
    (0,): "_reshape_alias _unsafe_index.Tensor _unsafe_view alias clone cumsum detach diagonal expand flip gather "
    "index.Tensor index_select lift_fresh lift_fresh_copy masked_select mean mean.dim neg permute repeat roll "
    "select.int slice.Tensor split.Tensor split_with_sizes squeeze squeeze.dim squeeze.dims sum sum.dim_IntList t "
    "transpose.int tril triu unfold unfold_backward unsqueeze view cat _to_copy scalar_tensor "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d im2col col2im pixel_shuffle "
    "pixel_unshuffle unsafe_split.Tensor unsafe_split_with_sizes zero",
    (1,): "full full_like fill.Scalar fill.Tensor",
    (2,): "new_full",
    (0, 1): "copy diagonal_scatter select_scatter slice_scatter",
    (0, 2): "constant_pad_nd index_put _unsafe_index_put masked_fill.Scalar masked_fill.Tensor masked_scatter put",
    (0, 3): "scatter.src scatter_add",
    (1, 2): "where.self",
    (): "empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided new_zeros zeros "
    "zeros_like",
}
"""The ops that treat both parts alike, by the places of the arguments that have parts."""
_BLIND = ("_assert_tensor_metadata", "sym_size.int", "sym_numel")
_REAL = ("ones", "ones_like", "new_ones", "eye", "eye.m")
_FUNCTIONS = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "exp", "exp2", "expm1", "log", "log10", "log1p",
    "log2", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_COMBINED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("isinf", "isnan"), pk.logical_or),
    **dict.fromkeys(("var.correction", "var.dim"), pk.add),
    "std.correction": pk.hypot,
}
"""The ops whose real result follows from those for the two parts."""
_OF_TRUTH = (
    "all", "all.dim", "all.dims", "any", "any.dim", "any.dims", "logical_and", "logical_not", "logical_or",
    "logical_xor", "nonzero", "nonzero_static",
)  # fmt: skip
_PRODUCTS = ("mm", "mv", "dot", "matmul", "bmm")


def _part(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_part(each, name) for each in value]
    if isinstance(value, Complex | complex):
        return getattr(value, name)
    return value if name == "real" else pk.zeros_like(value) if isinstance(value, Tensor) else 0


def _partwise(target: Any, places: Sequence[int]) -> Conversion:
    def apply(call: Call, *arguments: Any, **keywords: Any) -> Any:
        real, imag = (
            CONVERTERS[target](
                call, *(_part(x, name) if i in places else x for i, x in enumerate(arguments)), **keywords
            )
            for name in ("real", "imag")
        )
        if not call.first_example.is_complex():  # a cast drops the imaginary part, but for its truth
            if call.dtype == dtypes.BOOL and target not in map(aten_op, ("_to_copy", "copy")):
                raise UnsupportedError("pirkit cannot reduce complex numbers to bools")
            return pk.logical_or(real, imag) if call.dtype == dtypes.BOOL else real
        return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))

    return apply


def _of_real_part(name: str) -> Conversion:
    def apply(call: Call, *arguments: Any, **keywords: Any) -> Any:
        return CONVERTERS[aten_op(name)](
            call, *(x.real if isinstance(x, Complex) else x for x in arguments), **keywords
        )

    return apply


def _operand(call: Call, x: Any) -> Complex:
    return Complex(*(converted(_part(x, name), call.dtype) for name in ("real", "imag")))


def _as_result(call: Call, x: Tensor) -> Tensor | Complex:
    return _operand(call, x) if call.first_example.is_complex() else x


def _of_truth(name: str) -> Conversion:
    def apply(call: Call, *arguments: Any, **keywords: Any) -> Any:
        truths = (pk.logical_or(x.real, x.imag) if isinstance(x, Complex) else x for x in arguments)
        return CONVERTERS[aten_op(name)](call, *truths, **keywords)

    return apply


def _product(times: Callable[[Tensor, Tensor], Tensor]) -> Conversion:
    def multiply(call: Call, x: Any, y: Any) -> Complex:
        if not isinstance(y, Complex | complex):
            return _operand(call, x).map(lambda part: times(part, converted(y, call.dtype)))
        if not isinstance(x, Complex | complex):
            return _operand(call, y).map(lambda part: times(converted(x, call.dtype), part))
        return _operand(call, x).product(_operand(call, y), times)

    return multiply


for _places, _names in _LINEAR.items():
    for _name in _names.split():
        converts_complex(_name)(_partwise(aten_op(_name), _places))
for _name in _BLIND:
    converts_complex(_name)(_of_real_part(_name))
for _name in _REAL:
    converts_complex(_name)(lambda call, *xs, name=_name: _as_result(call, _of_real_part(name)(call, *xs)))
for _name in _FUNCTIONS:
    converts_complex(_name)(lambda call, z, name=_name: getattr(complex_functions, name)(z))
for _name in _OF_TRUTH:
    converts_complex(_name)(_of_truth(_name))
converts_complex(STRAIGHT_THROUGH)(_partwise(STRAIGHT_THROUGH, (0, 1)))
converts_complex(*_PRODUCTS)(_product(pk.matmul))
multiply = converts_complex("mul.Tensor", "mul.Scalar")(_product(pk.multiply))

converts_complex("view_as_complex")(lambda call, x: unpaired(x))
converts_complex("view_as_real")(lambda call, z: paired(z))
converts_complex("complex")(lambda call, real, imag: Complex(real, imag).map(lambda x: pk.broadcast_to(x, call.shape)))
converts_complex("polar")(lambda call, size, angle: Complex.polar(size, angle))
converts_complex("_conj", "_conj_physical", "conj_physical")(lambda call, z: z.conj())
converts_complex("abs")(lambda call, z: abs(z))
converts_complex("angle")(lambda call, z: z.angle())
converts_complex("sgn")(lambda call, z: z.map(lambda part: part / pk.where(abs(z) == 0, 1, abs(z))))
converts_complex("reciprocal")(lambda call, z: z.reciprocal())
converts("_neg_view")(lambda call, x: -x)
converts("conj_physical", "_conj_physical")(lambda call, x: x)
converts("angle")(lambda call, x: pk.where(x == x, pk.cast(x < 0, call.dtype) * math.pi, *call.operands(x)))


def _scaled(call: Call, y: Any, alpha: Any) -> Complex:
    return _operand(call, y) if is_one(alpha) else multiply(call, y, alpha)


converts_complex("add.Tensor", "add.Scalar")(lambda call, x, y, alpha: _operand(call, x) + _scaled(call, y, alpha))
converts_complex("sub.Tensor", "sub.Scalar")(lambda call, x, y, alpha: _operand(call, x) - _scaled(call, y, alpha))


@converts_complex("div.Tensor", "div.Scalar", "true_divide.Tensor", "true_divide.Scalar")
def divide(call: Call, x: Any, y: Any) -> Complex:
    if isinstance(y, Complex | complex):
        return _operand(call, x) / _operand(call, y)
    return _operand(call, x).map(lambda part: part / converted(y, call.dtype))


@converts_complex("eq.Tensor", "eq.Scalar")
def equal(call: Call, x: Any, y: Any) -> Tensor:
    return pk.logical_and(*(pk.equal(_part(x, name), _part(y, name)) for name in ("real", "imag")))


converts_complex("ne.Tensor", "ne.Scalar")(lambda call, x, y: ~equal(call, x, y))


@converts_complex("linear")
def linear(call: Call, x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    y = x @ weight.map(lambda part: part.T)
    return y if bias is None else y + bias


@converts_complex("addmm", "baddbmm")
def scaled_product(call: Call, input: Complex, x: Complex, y: Complex, beta: Any, alpha: Any) -> Complex:
    product = _scaled(call, x @ y, alpha)
    return product if isinstance(beta, int | float | complex) and beta == 0 else product + _scaled(call, input, beta)


@converts_complex("lerp.Scalar", "lerp.Tensor")
def lerp(call: Call, x: Complex, y: Complex, weight: Any) -> Complex:
    real = _operand(call, weight).real
    along = Complex(pk.lerp(x.real, y.real, real), pk.lerp(x.imag, y.imag, real))
    return along + multiply(call, (y - x).turned(1), weight.imag) if isinstance(weight, Complex | complex) else along


def _normal(name: str) -> Conversion:
    """The two parts share a variance of 1."""
    draw = _partwise(aten_op(name), (0,) if name == "randn_like" else ())

    def apply(call: Call, *arguments: Any, **keywords: Any) -> Any:
        z = draw(call, *arguments, **keywords)
        return z.map(lambda part: part * math.sqrt(0.5)) if isinstance(z, Complex) else z

    return apply


converts_complex("randn")(_normal("randn"))
converts_complex("randn_like")(_normal("randn_like"))


@converts_complex("linalg_vector_norm")
def vector_norm(call: Call, z: Complex, *arguments: Any, **keywords: Any) -> Any:
    return CONVERTERS[aten_op("linalg_vector_norm")](call, abs(_operand(call, z)), *arguments, **keywords)


@converts_complex("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(call: Call, x: Any, exponent: Any) -> Complex:
    z = _operand(call, x)
    if isinstance(exponent, int | float) and float(exponent).is_integer():
        return z ** int(exponent)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return complex_functions.sqrt(z) if exponent > 0 else complex_functions.rsqrt(z)
    w = _operand(call, exponent)
    return Complex(*complex_functions.complex_power(z.real, z.imag, w.real, w.imag))


@converts_complex("prod", "prod.dim_int")
def prod(call: Call, x: Any, axis: int | None = None, keepdim: bool = False) -> Complex:
    z = _operand(call, x).map(with_an_axis if axis is not None else lambda part: part.reshape([part.size]))
    return Complex(*complex_functions.complex_prod(z.real, z.imag, axis or 0)).map(call.shaped)


@converts_complex("cumprod")
def cumprod(call: Call, x: Any, axis: int) -> Complex:
    z = _operand(call, x).map(with_an_axis)
    return Complex(*complex_functions.complex_prod(z.real, z.imag, axis, running=True)).map(call.shaped)


def _of_parts(name: str, combine: Callable[[Tensor, Tensor], Tensor]) -> Conversion:
    def apply(call: Call, z: Complex, *arguments: Any, **keywords: Any) -> Tensor:
        return combine(*(CONVERTERS[aten_op(name)](call, part, *arguments, **keywords) for part in (z.real, z.imag)))

    return apply


for _name, _combine in _COMBINED.items():
    converts_complex(_name)(_of_parts(_name, _combine))


@converts_complex("var_mean.correction")
def var_mean(call: Call, z: Complex, *arguments: Any, **keywords: Any) -> tuple[Tensor, Complex]:
    real, imag = (CONVERTERS[aten_op("var_mean.correction")](call, x, *arguments, **keywords) for x in (z.real, z.imag))
    return real[0] + imag[0], Complex(real[1], imag[1])


def _transformed(x: Tensor, axes: Sequence[int], scaling: int, inverse: bool, sizes: Sequence[Dim]) -> Tensor:
    """PyTorch divides by the root of the sizes' product `scaling` times. An inverse `dft` has done so twice."""
    for axis in axes:
        x = dft(x, axis=axis, inverse=inverse)
    power = (2 * inverse - scaling) / 2
    return x * pk.constant(dims.product(sizes), x.dtype) ** power if power else x


def _axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [axis % x.ndim for axis in axes]


@converts_complex("_fft_c2c")
def fft(call: Call, z: Complex, axes: Sequence[int], scaling: int, forward: bool) -> Complex:
    sizes = [z.real.shape[axis] for axis in axes]
    return unpaired(_transformed(paired(z), _axes(z.real, axes), scaling, not forward, sizes))


@converts_complex("_fft_r2c")
def real_fft(call: Call, x: Tensor, axes: Sequence[int], scaling: int, onesided: bool) -> Complex:
    *others, last = _axes(x, axes)
    spectrum = dft(x[..., None], axis=last, onesided=onesided)
    return unpaired(_transformed(spectrum, others, scaling, False, [x.shape[axis] for axis in axes]))


@converts_complex("_fft_c2r")
def inverse_real_fft(call: Call, z: Complex, axes: Sequence[int], scaling: int, length: Dim) -> Tensor:
    *others, last = _axes(z.real, axes)
    spectrum = _transformed(paired(z), others, scaling, True, [call.shape[axis] for axis in axes])
    return dft(spectrum, length, last, inverse=True, onesided=True)[..., 0]
