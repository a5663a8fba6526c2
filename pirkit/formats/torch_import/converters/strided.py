"""Ops that address the memory behind a tensor, as PyTorch laid it out while it traced."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from pir import Tensor, dims
from pir.dims import Dim
from pir.errors import UnsupportedError
from pir.ops import gather_axes, iota, scatter_axes
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pirkit import ops as pk
from pirkit.formats.torch_import.graph import viewed_node
from pirkit.formats.torch_import.table import Call, aten_op, converts
from pirkit.formats.torch_import.tensors import is_dense, memory_order

_OFFSET_PLACES = {aten_op("as_strided"): 3, aten_op("as_strided_copy"): 3, aten_op("as_strided_scatter"): 4}
_UPDATES = {aten_op(f"{name}_scatter") for name in ("as_strided", "diagonal", "select", "slice")}


def _owner(node: Node) -> Node:
    while (viewed := viewed_node(node)) is not None:
        node = viewed
    return node


def origin(owner: Node) -> Node:
    """What `owner` is an updated copy of. The copy starts as far into its memory, whatever its example says."""
    while owner.op == "call_function" and owner.target in _UPDATES:
        owner = owner.args[0]
    return owner


def addressed_memory(graph: Any) -> Iterator[tuple[Node, Node, bool]]:
    """Each node that addresses memory, the node that owns that memory, and whether it counts from the very start."""
    for node in graph.nodes:
        if node.op == "call_function" and (place := _OFFSET_PLACES.get(node.target)):
            offset = node.args[place] if len(node.args) > place else node.kwargs.get("storage_offset")
            yield node, origin(_owner(node.args[0])), offset is not None


class _Memory:
    """The block of memory that the first argument of a call lies in, as a vector."""

    def __init__(self, call: Call) -> None:
        owner = _owner(call.arguments[0])
        example, self._own = owner.meta["val"], call.argument_example(0)
        if not is_dense(example) or example.dtype != self._own.dtype:
            raise UnsupportedError("the tensor does not fill the memory that it addresses")
        self._call, self._start = call, call.dims([origin(owner).meta["val"].storage_offset()])[0]
        self._shift = self._start - call.dims([example.storage_offset()])[0]
        self.is_own = owner is call.arguments[0]
        self.order = memory_order(example)
        self.block = transposed(call.importer.value(owner), self.order)
        self.flat = reshaped(self.block, [self.block.size])

    def positions(self, sizes: Any, strides: Any, offset: Dim | None) -> Tensor:
        if any(isinstance(each, Tensor) for each in (*sizes, *strides, offset)):
            raise UnsupportedError("a stride or an offset depends on data")
        if offset is None:
            offset = self._call.dims([self._own.storage_offset()])[0] + self._shift
        first = offset - self._start
        last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if dims.product(sizes) != 0:
            pk.require(first, ">=", 0, "as_strided must stay within its tensor")
            pk.require(self.block.size - 1, ">=", last, "as_strided must stay within its tensor")
        steps = (iota(sizes, axis) * stride for axis, stride in enumerate(strides))
        return pk.broadcast_to(sum(steps, pk.constant(first, "int64")), sizes)

    def argument_in(self, flat: Tensor) -> Tensor:
        """The first argument, were the memory to hold `flat`."""
        if self.is_own:
            return transposed(reshaped(flat, self.block.shape), inverse_permutation(self.order))
        positions = self.positions(self._call.shape_of(self._own), self._call.dims(self._own.stride()), None)
        return gather_axes(flat, [positions], [0], wrap=False)


@converts("as_strided", "as_strided_copy")
def as_strided(call: Call, x: Tensor, sizes: list[Dim], strides: list[Dim], offset: Dim | None) -> Tensor:
    memory = _Memory(call)
    return gather_axes(memory.flat, [memory.positions(sizes, strides, offset)], [0], wrap=False)


@converts("as_strided_scatter")
def as_strided_scatter(call: Call, x: Tensor, source: Tensor, *geometry: Any) -> Tensor:
    memory = _Memory(call)
    written = scatter_axes(memory.flat, pk.cast(source, x.dtype), [memory.positions(*geometry)], [0], wrap=False)
    return memory.argument_in(written)
