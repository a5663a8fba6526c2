"""The one pass that gives each op its fastest form."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from passes.pruning import remove_dead_ops
from passes.window_writes import merge_window_writes
from pir import Block, Operation, Tensor, Value, insert_before, scope
from pir.ops.movement import transposed
from pir.primitive import requirements
from pir.tensor import emit
from pirkit.backend.codegen.product import panel_width
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.fixed import FixedValues
from pirkit.backend.rewriting.invariants import pack_before_loops
from pirkit.backend.rewriting.layout import Layouts, Permuted
from pirkit.backend.rewriting.panels import Products
from pirkit.backend.rewriting.reductions import in_two_steps


def rewrite_for_speed(entry: Block, fixed_arguments: Iterable[Value], cpu: Cpu) -> None:
    """Afterwards the block holds ops of the backend's own, and only the backend can read it."""
    merge_window_writes(entry)
    _swap_transposed_products(entry)
    fixed = FixedValues(entry, fixed_arguments)
    ops = list(entry.walk())
    for op in ops:
        fixed.note(op)
    weights = {op.operands[1] for op in ops if op.name == "matmul" and op.operands[1] in fixed}
    products = Products(functools.partial(panel_width, cpu=cpu), weights.__contains__)
    layouts = Layouts()
    for op in ops:
        with insert_before(op):
            faster = _faster_form(op, products, layouts)
            for requirement in requirements(op) if faster is not None else ():
                scope.append_primitive("require", [], requirement.attributes)
        if faster is not None:
            if op.result in fixed:
                weights.add(faster.value)
            op.replace_with(faster)
    pack_before_loops(entry)
    remove_dead_ops(entry)


def _swap_transposed_products(entry: Block) -> None:
    """(aᵀb)ᵀ, the gradient of a weight that is stored transposed, is bᵀa, which needs one transpose less."""
    for op in entry.walk():
        product = op.operands[0].op if op.name == "transpose" and op.result.ndim == 2 else None
        if product and product.name == "matmul" and len(product.result.users) == 1:
            left, right = product.operands
            if left.op and left.op.name == "transpose":
                with insert_before(op):
                    op.replace_with(emit("matmul", transposed(Tensor(right), (1, 0)), Tensor(left.op.operands[0])))


def _faster_form(op: Operation, products: Products, layouts: Layouts) -> Tensor | None:
    if op.name == "matmul":
        return products.matmul(*map(Tensor, op.operands))
    if op.name == "conv":
        x, w = op.operands
        order = (0, *range(2, x.ndim), 1)
        result = products.conv(layouts.in_order(x, order), Tensor(w), op.result.shape[2:], **op.attributes)
        return layouts.restored(Permuted(result, order))
    permuted = layouts.following_operands(op)
    return in_two_steps(op) if permuted is None and op.name.startswith("reduce_") else permuted
