"""Sequences and optionals, which exist only during import: as a list of tensors, and as a value or None.

A sequence whose length or positions only a run can tell is a `Ragged` instead.
"""

from __future__ import annotations

from pir import Tensor, dims
from pir.ops import arange, as_tensor, concatenate, minimum, require
from pir.types import as_axis
from pirkit.formats.limits import MAX_SEQUENCE_LENGTH
from pirkit.formats.onnx_import.ragged import Ragged, as_ragged, kind_of, split_ragged
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.source_node import Item
from prim_rules.shapes import split, stack, unbind

_NODES_PER_PART = 16  # so that a few short nodes cannot ask for minutes of work

# A converter gives its outputs, so one that is a sequence comes in a tuple.
converts("SequenceEmpty")(lambda node: ([],))
converts("SequenceConstruct")(lambda node: (node.inputs,))
converts("Optional")(lambda node: (node.items[0] if node.items else None,))
converts("OptionalHasElement")(lambda node: as_tensor(any(item is not None for item in node.items)))


def _ragged(node: Node, position: int | None = None) -> Ragged | None:
    """The first input, if a list will not do: it is ragged already, or only a run knows the input at `position`."""
    if isinstance(sequence := node.items[0], Ragged):
        return sequence
    place = None if position is None else node.optional(position)
    if place is None or node.static.peek(place.value).is_numeric:
        return None
    kind = kind_of(node.sequence(0), [node.input(1)] if node.op_type == "SequenceInsert" else None)
    return as_ragged(sequence, kind) if kind else None


@converts("SequenceLength")
def _sequence_length(node: Node) -> Tensor:
    return as_tensor(ragged.length if (ragged := _ragged(node)) else len(node.sequence(0)))


def _position(node: Node, position: int, last: int) -> int:
    """The position that an input gives, from the front; `last` is both the default and the largest."""
    length, given = len(node.sequence(0)), node.number(position)
    place = last if given is None else given + length if given < 0 else given
    if not 0 <= place <= last:
        raise node.invalid(f"position {given} is out of range for a sequence of length {length}")
    return place


@converts("SequenceAt")
def _sequence_at(node: Node) -> Tensor:
    if ragged := _ragged(node):
        return ragged.at(node.input(1))
    tensors = node.sequence(0)
    if not node.is_known(1) and len({x.type for x in tensors}) == 1:
        return stack(tensors)[node.input(1).reshape(())]
    if ragged := _ragged(node, 1):
        return ragged.at(node.input(1))
    return tensors[_position(node, 1, len(tensors) - 1)]


@converts("SequenceInsert")
def _sequence_insert(node: Node) -> tuple[Item]:
    if ragged := _ragged(node, 2):
        return (ragged.inserted(node.input(1), node.optional(2)),)
    tensors = node.sequence(0)
    place = _position(node, 2, len(tensors))
    return ([*tensors[:place], node.input(1), *tensors[place:]],)


@converts("SequenceErase")
def _sequence_erase(node: Node) -> tuple[Item]:
    if ragged := _ragged(node, 1):
        return (ragged.erased(as_tensor(-1) if node.optional(1) is None else node.input(1)),)
    tensors = node.sequence(0)
    place = _position(node, 1, len(tensors) - 1)
    return (tensors[:place] + tensors[place + 1 :],)


@converts("ConcatFromSequence")
def _concat_from_sequence(node: Node) -> Tensor:
    if ragged := _ragged(node):
        axis = as_axis(node["axis"], ragged.kind.ndim + bool(node["new_axis"]))
        return (ragged.with_new_axis(axis) if node["new_axis"] else ragged).concatenated(axis)
    return (stack if node["new_axis"] else concatenate)(node.sequence(0), node["axis"])


@converts("SplitToSequence")
def _split_to_sequence(node: Node) -> tuple[Item]:
    parts = _parts(node)
    node.frame.importer.count_nodes(_NODES_PER_PART * len(parts))
    return (parts,)


def _parts(node: Node) -> list[Tensor] | Ragged:
    x, sizes = node.input(0), node.optional(1)
    axis = as_axis(node["axis"], x.ndim)
    if sizes is not None and sizes.ndim:
        return split_ragged(x, sizes, axis, True) if sizes.type.symbols else split(x, node.dims(1), axis)
    extent, part = x.shape[axis], 1 if sizes is None else node.dims(1)[0]
    if isinstance(part, int) and part < 1:
        raise node.invalid(f"the parts must have a size of at least 1, not {part}")
    if not isinstance(extent, int) or not isinstance(part, int) or extent > part * MAX_SEQUENCE_LENGTH:
        require(part, ">=", 1, "SplitToSequence: the parts must not be empty")
        lengths = minimum(extent - arange(dims.ceil_divide(extent, part)) * part, part)
        return split_ragged(x, lengths, axis, sizes is not None or bool(node["keepdims"]))
    if extent == 0:
        return []
    if sizes is None and not node["keepdims"]:
        return unbind(x, axis)
    return split(x, [min(part, extent - start) for start in range(0, extent, part)], axis)


@converts("OptionalGetElement")
def _optional_get_element(node: Node) -> tuple[Item]:
    if node.items[0] is None:
        raise node.invalid("the optional is empty")
    return (node.items[0],)
