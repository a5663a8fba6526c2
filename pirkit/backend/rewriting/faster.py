"""The one pass that gives each op its fastest form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from passes.layout import Layouts, Permuted
from passes.pruning import remove_dead_ops
from passes.window_writes import merge_window_writes
from pir import Block, Operation, Tensor, Value
from pir.ops.movement import transposed
from pir.rewrite import Driver, peephole
from pir.tensor import emit
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.convs import Convs, has_holes, suits_planes
from pirkit.backend.rewriting.extremes import position_in_one_pass
from pirkit.backend.rewriting.factors import in_factors
from pirkit.backend.rewriting.fixed import FixedValues
from pirkit.backend.rewriting.gathers import gathers_in_layout, rows_and_columns_at_once, whole_rows
from pirkit.backend.rewriting.group_norms import in_image_shape
from pirkit.backend.rewriting.invariants import is_invariant, pack_before_loops
from pirkit.backend.rewriting.panels import Products
from pirkit.backend.rewriting.patches import patches_as_convs
from pirkit.backend.rewriting.reductions import in_two_steps
from pirkit.backend.rewriting.scores.passes import SCORES, in_passes
from pirkit.backend.rewriting.selection import by_selection
from pirkit.backend.rewriting.tied import gather_from_panels
from pirkit.backend.rewriting.windows import by_shifted_slices


def rewrite_for_speed(entry: Block, fixed_arguments: Iterable[Value], cpu: Cpu) -> None:
    """Afterwards the block holds ops of the backend's own, and only the backend can read it."""
    merge_window_writes(entry)
    Driver([_swap_transposed_product, position_in_one_pass, rows_and_columns_at_once, whole_rows], once=True).run(
        entry.ops
    )
    layouts = Layouts()
    adjoints = patches_as_convs(entry, layouts)
    in_image_shape(entry)
    by_weights = _products_by_weights(entry, fixed_arguments)
    in_factors(entry, by_weights, cpu)
    in_passes(entry, by_weights)
    products = Products(cpu)
    convs = Convs(products)

    @peephole("matmul", keeps_requirements=True)
    def in_panels(op: Operation, x: Tensor, y: Tensor) -> Tensor:
        return products.matmul(x, y, op in by_weights, is_reused=is_invariant(y.value, op))

    @peephole(SCORES, keeps_requirements=True)
    def scores(op: Operation, x: Tensor, y: Tensor, *span: Tensor, number: int) -> Tensor:
        return products.scores(x, y, number, span)

    @peephole("conv", keeps_requirements=True)
    def conv(op: Operation, x: Tensor, w: Tensor, **geometry: Any) -> Tensor:
        geometry["has_holes"] = op in adjoints and has_holes(x, w, geometry["padding"])
        if suits_planes(x, w, op.result.shape, geometry):
            return convs.plane_by_plane(x, w, op.result.shape, geometry)
        order = (0, *range(2, x.ndim), 1)
        result = convs.conv(layouts.in_order(x.value, order), w, op.result.shape[2:], op in by_weights, **geometry)
        return layouts.restored(Permuted(result, order))

    in_layout = [gathers_in_layout(layouts), layouts.transposes(), layouts.tokens_as_images(), layouts.propagation()]
    Driver([in_panels, scores, conv, *in_layout, in_two_steps], once=True).run(entry.ops)
    Driver([by_selection, by_shifted_slices], once=True).run(entry.ops)
    gather_from_panels(entry, products.packed_weights)
    pack_before_loops(entry)
    remove_dead_ops(entry)


@peephole("transpose")
def _swap_transposed_product(op: Operation, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    """(aᵀb)ᵀ, the gradient of a weight that is stored transposed, is bᵀa, which needs one transpose less."""
    product = x.value.op
    if x.ndim != 2 or product is None or product.name != "matmul" or x.value.user_count != 1:
        return None
    left, right = product.operands
    if left.op is None or left.op.name != "transpose":
        return None
    return emit("matmul", transposed(Tensor(right), (1, 0)), Tensor(left.op.operands[0]))


def _products_by_weights(entry: Block, fixed_arguments: Iterable[Value]) -> set[Operation]:
    """The products whose right operand is the same at every run."""
    fixed, ops = FixedValues(entry, fixed_arguments), list(entry.walk())
    for op in ops:
        fixed.note(op)
    return {op for op in ops if op.name in ("matmul", "conv") and op.operands[1] in fixed}
