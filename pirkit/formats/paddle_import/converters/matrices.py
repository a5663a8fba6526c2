"""Matrix products and diagonals."""

from __future__ import annotations

from pir import Tensor, ops
from pir.ops.stretching import stretched_to, stretched_together
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts, direct
from pirkit.formats.shape_conventions import stretched_einsum

_FIRST_AXIS_OF_THREE = 9  # Paddle's mark for an axis that cross is to find

for _name in ("bmm", "det", "dot", "kron", "mv"):
    direct(_name, getattr(rules, _name))
direct("diag", rules.diag, "offset", "padding_value")
direct("diag_embed", rules.diag_embed, "offset", "dim1", "dim2")
direct("diagonal", rules.diagonal, "offset", "axis1", "axis2")
direct("tril", rules.tril, "diagonal")
direct("triu", rules.triu, "diagonal")
converts("einsum")(lambda node: stretched_einsum(node["equation"], node.sequence(0)))


@converts("addmm", "baddbmm")
def _added_product(node: Node) -> Tensor:
    addend, x, y = node.inputs
    rule = rules.addmm if node.op_type == "addmm" else rules.baddbmm
    return rule(stretched_to(addend, (*x.shape[:-1], y.shape[-1])), x, y, node["beta"], node["alpha"])


@converts("trace")
def _trace(node: Node) -> Tensor:
    x = node.input(0)
    return rules.trace(x, node["offset"], node["axis1"], node["axis2"]).astype(x.dtype)


@converts("cross")
def _cross(node: Node) -> Tensor:
    return rules.cross(node.input(0), node.input(1), None if node["axis"] == _FIRST_AXIS_OF_THREE else node["axis"])


@converts("bilinear")
def _bilinear(node: Node) -> Tensor:
    x, y, weight, bias = node.inputs
    products = rules.einsum("ni,oij,nj->no", x, weight, y)
    return products if bias is None else products + bias


@converts("matmul")
def _matmul(node: Node) -> Tensor:
    def operand(position: int, flag: str) -> Tensor:
        x = node.input(position)
        return ops.swapaxes(x, -1, -2) if node[flag] and x.ndim > 1 else x

    return ops.matmul(*stretched_together([operand(0, "transpose_x"), operand(1, "transpose_y")], core=2))
