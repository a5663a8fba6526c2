"""A product as an op of the backend's own. Its form is chosen from the primitives that compute its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from passes.built import Built
from pir import Tensor, Value, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops import concatenate, zeros
from pir.ops.movement import reshaped, swapaxes, transposed
from pir.ops.operands import broadcast, cast
from pir.rewrite import uniform_value
from pir.tensor import emit
from pirkit.backend.codegen.products.in_place import FEW_ROWS
from pirkit.backend.codegen.products.tiles import panel_width
from pirkit.backend.loops.forms import Bytes, InPlace, Packed
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.decoding.decoders import Decoders
from pirkit.backend.rewriting.packing import (
    Right,
    in_groups,
    in_panels,
    packed_source,
    padded,
    panel_product,
    range_check,
    widened,
)
from pirkit.backend.rewriting.quantized import (
    INT8,
    INT32,
    UINT8,
    Quantized,
    centred_sums,
    epilogue,
    quantized,
    sums_fit,
    unbroadcast,
)

Multiply: TypeAlias = Callable[[Tensor, Right], Tensor]


class Products:
    """Builds products. Each matrix is packed once, however many use it."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self._built = cpu, Built()
        self._decoders = Decoders(cpu)
        self.group = 4 if cpu.dots_bytes else 2
        """How many products of bytes one lane adds up at once."""
        self.packed_weights: dict[tuple[Value, Dim], Value] = {}
        """For a weight[columns, inner] and its columns: its panels[count, inner, width]."""

    def matmul(self, x: Tensor, y: Tensor, is_fixed: bool, is_reused: bool) -> Tensor:
        """y `is_fixed` if it is the same at every run, and `is_reused` if a loop multiplies by it again and again."""
        shape, dtype = (*x.shape[:-1], y.shape[-1]), x.dtype
        if 0 in x.shape or 0 in y.shape:
            return zeros(shape, dtype)
        if shape[-1] == 1:
            return cast(_sum_of_products(widened(x), widened(y)), dtype)
        rows = dims.product(x.shape[y.ndim - 2 : -1])
        has_few_rows = isinstance(rows, int) and rows <= FEW_ROWS
        left, right = (quantized(x.value), quantized(y.value)) if is_fixed or not has_few_rows else (None, None)
        if left and right and not left.varies_along(-1) and not right.varies_along(-2) and sums_fit(dtype, x.shape[-1]):
            return self._in_integers(left, right, dtype, lambda codes, matrix: panel_product(codes, matrix, shape[:-1]))
        x, wide = widened(x), self._built.once(("wide", y.value), lambda: widened(y))
        if is_fixed:
            return cast(self.by_weights(x, wide, lambda x, matrix: panel_product(x, matrix, shape[:-1])), dtype)
        if x.dtype.itemsize == 4 and not is_reused and _may_be_few(rows, y):
            return cast(panel_product(x, self._in_place(y if y.dtype in dtypes.HALVES else wide), shape[:-1]), dtype)
        return cast(panel_product(x, self.packed(wide), shape[:-1]), dtype)

    def scores(self, x: Tensor, y: Tensor, number: int, span: Sequence[Tensor]) -> Tensor:
        """The product with which the pass of that `number` starts."""
        right = self._in_place(y) if _may_be_few(x.shape[-2], y) else self.packed(y)
        return panel_product(x, right, x.shape[:-1], *span, **{"pass": number, "has_span": bool(span)})

    def width(self, dtype: DType, columns: Dim) -> int:
        return panel_width(dtype, columns, self.cpu)

    def lanes(self, dtype: DType) -> int:
        return self.cpu.vector_bytes // dtype.itemsize

    def packed(self, y: Tensor) -> Right:
        width, batch = self.width(y.dtype, y.shape[-1]), y.shape[:-2]
        panels = self._built.once(y.value, lambda: in_panels(y, y.ndim - 1, width, len(batch)))
        return Right(Packed(width), [panels], y.shape[-1], batch)

    def _in_place(self, y: Tensor) -> Right:
        y, mask = _without_mask(y)
        y = y if (half := _before_widening(y)) is None else half
        form = InPlace(self.width(INT32, y.shape[-1]), y.dtype)
        if mask is None:
            return Right(form, [y], y.shape[-1], y.shape[:-2])
        masks_columns = mask.shape[-2] == 1
        shape = (*y.shape[:-2], y.shape[-1 if masks_columns else -2])
        mask = broadcast(reshaped(mask, [*mask.shape[:-2], dims.product(mask.shape[-2:])]), shape, "matmul")
        return Right(InPlace(form.width, y.dtype, True, masks_columns), [y, mask], y.shape[-1], y.shape[:-2])

    def by_weights(self, x: Tensor, y: Tensor, multiply: Multiply) -> Tensor:
        decoder = self._decoders.of(y.value) if y.ndim == 2 and y.dtype == dtypes.FLOAT32 else None
        if decoder is None and (parts := _side_by_side(y)) and all(self._decoders.of(part.value) for part in parts):
            return concatenate([self.by_weights(x, part, multiply) for part in parts], -1)
        if decoder is None:
            right, op = self.packed(y), y.value.op
            if op and op.name == "transpose" and y.ndim == 2:
                self.packed_weights[op.operands[0], y.shape[1]] = right.operands[0].value
            return multiply(x, right)
        width, phases = decoder.form.width, len(decoder.form.phases)
        operands = [self._built.once((s, width), lambda s=s: packed_source(s, width)) for s in decoder.sources]  # type: ignore[misc]
        for source, panels in zip(decoder.sources, operands, strict=True):
            is_whole = source.kind == "rows" and source.extent * source.inner == source.leaf.type.size
            if is_whole and source.repeats == 1 and panels.dtype == source.leaf.dtype:
                self.packed_weights[source.leaf, source.extent] = panels.value
        operands += [range_check(Tensor(index), *bounds) for index, *bounds in decoder.unproven]  # type: ignore[arg-type]
        if phases == 1:
            return multiply(x, Right(decoder.form, operands, y.shape[1]))
        count = dims.ceil_divide(y.shape[1], phases * width)
        mixed = multiply(x, Right(decoder.form, operands, count * phases * width))
        rows = mixed.shape[:-1]
        ordered = reshaped(swapaxes(reshaped(mixed, [*rows, count, phases, width]), -1, -2), mixed.shape)
        return emit("slice", ordered, starts=(0,) * mixed.ndim, sizes=(*rows, y.shape[1]), steps=(1,) * mixed.ndim)

    def _in_integers(self, x: Quantized, y: Quantized, dtype: DType, multiply: Multiply) -> Tensor:
        x, y = x.as_dtype(UINT8), y.as_dtype(INT8)
        *batch, _, columns = y.codes.shape
        finish = epilogue(x, centred_sums(y, [len(batch)], [*batch, 1, columns]), y.scale, dtype)
        return finish(multiply(self.words(x.codes), self.of_bytes(y.codes, y.zero)))

    def words(self, codes: Tensor) -> Tensor:
        return cast(padded(codes, -1, self.group), UINT8 if self.group == 4 else dtypes.as_dtype("int16"))

    def of_bytes(self, codes: Tensor, zero: Tensor | None) -> Right:
        *batch, _, columns = codes.shape
        width = self.width(INT32, columns)
        operands = [self._built.once(("bytes", codes.value), lambda: in_groups(codes, width, self.group))]
        if zero is not None:
            operands.append(padded(broadcast(zero, (*batch, 1, columns), "matmul"), -1, width))
        return Right(Bytes(width, self.group), operands, columns, batch)


def _may_be_few(rows: Dim, y: Tensor) -> bool:
    """So few that packing the matrix would cost more than the product. As many as it is long are never that."""
    return rows <= FEW_ROWS if isinstance(rows, int) else rows not in y.shape[-2:]


def _side_by_side(y: Tensor) -> list[Tensor]:
    """The float32 matrices whose columns y joins, as fused projections do."""
    is_turned = bool((op := y.value.op) and op.name == "transpose" and op.attributes["axes"] == (1, 0))
    op = op.operands[0].op if op and is_turned else op
    if y.ndim != 2 or y.dtype != dtypes.FLOAT32 or not op or op.name != "concat":
        return []
    if op.attributes["axis"] != (0 if is_turned else 1):
        return []
    return [swapaxes(part, 0, 1) if is_turned else part for part in map(Tensor, op.operands)]


def _before_widening(y: Tensor) -> Tensor | None:
    """The same view of the halves that y was cast from."""
    op = y.value.op
    if op and op.name == "cast" and op.operands[0].dtype in dtypes.HALVES and y.dtype == dtypes.FLOAT32:
        return Tensor(op.operands[0])
    is_view = op and op.name in ("transpose", "reshape", "broadcast", "slice")
    half = _before_widening(Tensor(op.operands[0])) if op and is_view else None
    return emit(op.name, half, **op.attributes) if op and half is not None else None


def _without_mask(y: Tensor) -> tuple[Tensor, Tensor | None]:
    """The parts of where(mask, matrix, 0), if that hides whole rows or columns, as attention does with its padding."""
    op = y.value.op
    if op and op.name == "transpose":
        matrix, mask = _without_mask(Tensor(op.operands[0]))
        if mask is not None and 1 in (mask := transposed(mask, op.attributes["axes"])).shape[-2:]:
            return transposed(matrix, op.attributes["axes"]), mask
    if op and op.name == "select" and uniform_value(op.operands[2]) == 0:
        mask = unbroadcast(op.operands[0])
        if mask is not None and 1 in mask.shape[-2:]:
            return Tensor(op.operands[1]), mask
    return y, None


def _sum_of_products(x: Tensor, y: Tensor) -> Tensor:
    shape = (*x.shape, y.shape[-1])
    left = broadcast(reshaped(x, [*x.shape, 1]), shape, "matmul")
    right = broadcast(reshaped(y, [*y.shape[:-2], 1, *y.shape[-2:]]), shape, "matmul")
    return emit("reduce_sum", emit("mul", left, right), axes=(x.ndim - 1,))
