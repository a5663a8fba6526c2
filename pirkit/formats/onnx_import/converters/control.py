"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from onnx import GraphProto

from pir import Block, Tensor, dims, dtypes, scope, trees
from pir.dims import Dim
from pir.errors import ArgumentError, OutOfRangeError, ShapeError, UnsupportedError
from pir.ops import (
    arange,
    as_tensor,
    assume,
    concatenate,
    cond,
    maximum,
    moveaxis,
    read_dim,
    require,
    scan,
    while_loop,
    with_shape,
    zeros,
)
from pir.ops.control import Region
from pir.ops.random import BlockRandom
from pir.types import TensorType
from pirkit.formats.limits import MAX_SEQUENCE_LENGTH
from pirkit.formats.onnx_import.ragged import Kind, Ragged, as_ragged, kind_of
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.static_values import tensor_of
from prim_rules.arguments import in_range
from prim_rules.shapes import flip, narrow, stack

_TYPICAL_SIZE = 1009  # a large prime, which a model is unlikely to treat apart


@converts("If")
def _if(node: Node) -> Any:
    def branch(is_true: bool) -> list[Any]:
        return node.frame.run_subgraph(node["then_branch" if is_true else "else_branch"], [])

    if node.is_known(0):
        return branch(node.number(0))
    finished: list[list[Any]] = []

    def traced(is_true: bool) -> list[Any]:
        finished.append(branch(is_true))
        return finished[-1]

    try:
        return cond(node.input(0), lambda: traced(True), lambda: traced(False))
    except (ShapeError, ArgumentError, OutOfRangeError, UnsupportedError):
        kinds = list(map(_kind_if_lengths_differ, *finished)) if len(finished) == 2 else []
        if any(kinds):
            return cond(node.input(0), lambda: _of_kinds(branch(True), kinds), lambda: _of_kinds(branch(False), kinds))
        if (assumed := _assumed_condition(node)) is not None:
            return branch(assumed)
        if len(finished) < 2:
            raise
    raise node.unsupported(f"a choice by data between results of different ranks, {finished[0]} and {finished[1]},")


def _kind_if_lengths_differ(a: Any, b: Any) -> Kind | None:
    if isinstance(a, list) and isinstance(b, list):
        return kind_of(a, b) if len(a) != len(b) else None
    return kind_of(a, b) if {type(a), type(b)} == {list, Ragged} else None


def _of_kinds(items: Sequence[Any], kinds: Sequence[Kind | None]) -> list[Any]:
    """With each sequence ragged, so that its length may vary."""
    return [as_ragged(item, kind) if kind else item for item, kind in zip(items, kinds, strict=True)]


def _assumed_condition(node: Node) -> bool | None:
    """For branches that do not fit one type: the example's choice, or that of typical sizes, checked at each run."""
    content = node.static.peek(node.input(0).value)
    if not content.is_complete:
        return None
    (truth,) = node.static.dims(node.input(0))
    names = sorted(dims.symbols(truth), key=str)
    typical = dims.evaluate(truth, {name: _TYPICAL_SIZE + place for place, name in enumerate(names)})
    message = (
        f"If: only the {'then' if typical else 'else'} branch was loaded, since the two do not fit one type; "
        f"fix {', '.join(map(str, names))} when loading to get the other"
    )
    assume(truth, "==", typical, message)
    return bool(typical)


class _Step(NamedTuple):
    goes_on: Tensor
    carried: list[Any]
    scanned: list[Any]


class _CannotUnroll(UnsupportedError):
    pass


@contextmanager
def _trial_iteration(carried: Iterable[TensorType] = ()) -> Iterator[Block]:
    """A body that is built only to see its types. Its first argument is the counter."""
    block = Block([TensorType(dtypes.INT64, ()), *carried])
    try:
        with Region(block, BlockRandom(block)).opened():
            yield block
    finally:
        block.discard()


class _Loop:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.body: GraphProto = node["body"]
        self.initial: list[Any] = list(node.items[2:])
        self.limit, self.condition = (None if x is None else x.reshape(()) for x in map(node.optional, (0, 1)))
        if len(self.body.output) <= len(self.initial):
            raise node.invalid(f"the body must give a condition and {len(self.initial)} carried values")

    def step(self, iteration: Tensor, carried: Sequence[Any]) -> _Step:
        """The body runs only while the condition holds, so it is told that it does."""
        counters = [
            x.reshape([1] * len(declared.type.tensor_type.shape.dim))
            for x, declared in zip((iteration, as_tensor(True)), self.body.input, strict=False)
        ]
        goes_on, *results = self.node.frame.run_subgraph(self.body, [*counters, *carried], iteration)
        if not isinstance(goes_on, Tensor):
            raise self.node.invalid("the body's first output must be a condition")
        count = len(carried)
        scanned = [_as_declared(x, v) for x, v in zip(results[count:], self.body.output[1 + count :], strict=True)]
        return _Step(goes_on.reshape(()), results[:count], scanned)

    def unrolled(self) -> list[Any]:
        """Written out, a loop leaves each tensor of the sequences that it carries its own type."""
        is_listed = not any(isinstance(item, Ragged) for item in self.initial)
        count = None if self.limit is None or not is_listed else self.node.static.numbers(self.limit)
        if count is None or count > MAX_SEQUENCE_LENGTH:
            raise _CannotUnroll
        step, history = _Step(as_tensor(True) if self.condition is None else self.condition, self.initial, []), []
        for iteration in range(count):
            if (goes_on := self.node.static.numbers(step.goes_on)) is None:
                raise _CannotUnroll
            if not goes_on:
                break
            step = self.step(as_tensor(iteration), step.carried)
            history.append(step.scanned)
        if not history and len(self.body.output) > 1 + len(self.initial):
            raise _CannotUnroll
        return [*step.carried, *map(stack, zip(*history, strict=True))]

    def preview(self) -> tuple[bool, list[TensorType], list[Kind | None]]:
        """Whether the loop is a scan, the types of its scan outputs, and the kind of each sequence that it carries.

        A scan has a known count and steady shapes.
        """
        initial = _of_kinds(self.initial, list(map(kind_of, self.initial)))
        with _trial_iteration(x.type for x in trees.leaves(initial)) as block:
            iteration, *carried = map(Tensor, block.arguments)
            step = self.step(iteration, trees.rebuild(initial, carried))
            never_stops = all(self._is_true(x) for x in (self.condition, step.goes_on) if x is not None)
            varying = {symbol for op in block for symbol in op.defines}
        kinds = [kind_of(*pair) for pair in zip(initial, step.carried, strict=True)]
        steady = [x.type for x in trees.leaves(step.carried)] == [x.type for x in trees.leaves(initial)]
        steady &= not any(kinds) and all(varying.isdisjoint(y.type.symbols) for y in step.scanned)
        return self.limit is not None and never_stops and steady, [y.type for y in step.scanned], kinds

    def _is_true(self, x: Tensor) -> bool:
        content = self.node.static.peek(x.value)
        return content.is_numeric and not content.assumptions and bool(content.array)

    def as_scan(self) -> list[Any]:
        assert self.limit is not None
        content = self.node.static.peek(self.limit.value)
        count: Dim
        if content.is_complete and not content.assumptions:
            count = dims.dim_max(self.node.static.dims(self.limit)[0], 0)
        else:
            count = read_dim(maximum(self.limit, 0))
        carried, scanned = scan(lambda carried, i: self.step(i, carried)[1:], self.initial, arange(count))
        return [*carried, *scanned]

    def as_while(self, scanned_types: Sequence[TensorType], kinds: Sequence[Kind | None]) -> list[Any]:
        """Each scan output grows as a flat vector, and its shape is carried beside it."""

        def should_run(iteration: Tensor, goes_on: Tensor, *_: Any) -> Tensor:
            return goes_on if self.limit is None else goes_on & (iteration < self.limit)

        def run(iteration: Tensor, _: Tensor, carried: list[Any], flats: list[Tensor], shapes: list[Tensor]) -> Any:
            step = self.step(iteration, carried)
            flats = [concatenate([flat, y.reshape([y.size])]) for flat, y in zip(flats, step.scanned, strict=True)]
            shapes = [tensor_of(y.shape) for y in step.scanned]
            return iteration + 1, step.goes_on, _of_kinds(step.carried, kinds), flats, shapes

        start = (
            as_tensor(0),
            as_tensor(True) if self.condition is None else self.condition,
            _of_kinds(self.initial, kinds),
            [zeros([0], each.dtype) for each in scanned_types],
            [tensor_of(0 if dims.symbols(size) else size for size in each.shape) for each in scanned_types],
        )
        iterations, _, carried, flats, shapes = while_loop(should_run, run, start)
        count = read_dim(iterations) if flats else 0
        return [*carried, *(_unflattened(count, *each) for each in zip(flats, shapes, scanned_types, strict=True))]


def _as_declared(x: Any, declared: Any) -> Any:
    """`x`, with the sizes that the graph declares in place of those that depend on data."""
    sizes = declared.type.tensor_type.shape.dim
    if not isinstance(x, Tensor) or len(sizes) != x.ndim:
        return x
    shape = [
        stated.dim_value if stated.dim_value > 0 and any(map(dims.is_fresh, dims.symbols(size))) else size
        for size, stated in zip(x.shape, sizes, strict=True)
    ]
    for found, stated in zip(x.shape, shape, strict=True):
        assume(found, "==", stated, f"{declared.name!r} must have the sizes that the model declares for it")
    return with_shape(x, shape, f"as declared, {declared.name!r}")


def _unflattened(count: Dim, flat: Tensor, sizes: Tensor, first: TensorType) -> Tensor:
    shape = [read_dim(sizes[axis]) if dims.symbols(size) else size for axis, size in enumerate(first.shape)]
    return flat.reshape([count, *shape])


@converts("Loop")
def _loop(node: Node) -> list[Any]:
    loop = _Loop(node)
    if not all(isinstance(item, Tensor) for item in loop.initial):
        with suppress(_CannotUnroll), scope.all_or_nothing():
            return loop.unrolled()
    is_scan, scanned_types, kinds = loop.preview()
    return loop.as_scan() if is_scan else loop.as_while(scanned_types, kinds)


def _scanned(node: Node, operands: Sequence[Tensor], backwards: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    """The final states and the stacked outputs, for states followed by sequences along their first axes."""
    count, body = len(operands) - node["num_scan_inputs"], node["body"]
    if not 0 <= count < len(operands):
        raise node.invalid(f"num_scan_inputs must be from 1 to {len(operands)}")

    sequences = _flipped(operands[count:], backwards)
    counters = [arange(sequences[0].shape[0])] if node.frame.importer.meanings.has_seeds else []

    def step(states: list[Tensor], slices: list[Tensor]) -> tuple[list[Any], list[Any]]:
        results = node.frame.run_subgraph(body, [*states, *slices[: len(sequences)]], *slices[len(sequences) :])
        return results[:count], [_as_declared(y, v) for y, v in zip(results[count:], body.output[count:], strict=True)]

    return scan(step, list(operands[:count]), sequences + counters)


def _flipped(sequences: Sequence[Tensor], backwards: Sequence[int] | None) -> list[Tensor]:
    return [flip(x, 0) if back else x for x, back in zip(sequences, backwards or [0] * len(sequences), strict=True)]


@converts("Scan")
def _scan_each_of_a_batch(node: Node) -> list[Tensor]:
    first = len(node.items) - 1 - node["num_scan_inputs"]

    def whole(_: None, operands: list[Tensor]) -> tuple[None, Any]:
        return None, _scanned(node, operands, node["directions"])

    def padded(_: None, example: list[Tensor]) -> tuple[None, Any]:
        longest, operands = example[-1].shape[0], example[1:]
        length = read_dim(in_range(example[0], 0, longest, "Scan: each of sequence_lens"))
        operands[first:] = [narrow(x, 0, 0, length) for x in operands[first:]]
        states, outputs = _scanned(node, operands, node["directions"])
        return None, (states, [concatenate([y, zeros([longest - length, *y.shape[1:]], y.dtype)]) for y in outputs])

    one_example, operands = (whole, node.inputs[1:]) if node.optional(0) is None else (padded, node.inputs)
    states, outputs = scan(one_example, None, operands)[1]
    return [*states, *outputs]


@converts("Scan", since=9)
def _scan(node: Node) -> list[Tensor]:
    operands, axes = node.inputs, node["scan_input_axes"] or []
    for position, axis in enumerate(axes, len(operands) - node["num_scan_inputs"]):
        operands[position] = moveaxis(operands[position], axis, 0)
    states, outputs = _scanned(node, operands, node["scan_input_directions"])
    outputs, axes = _flipped(outputs, node["scan_output_directions"]), node["scan_output_axes"] or [0] * len(outputs)
    return [*states, *(moveaxis(y, 0, axis) for y, axis in zip(outputs, axes, strict=True))]


@converts("SequenceMap")
def _sequence_map(node: Node) -> list[Any]:
    body = node["body"]
    if not any(isinstance(item, Ragged) for item in node.items):
        rounds = [
            node.frame.run_subgraph(body, [item[place] if isinstance(item, list) else item for item in node.items])
            for place in range(len(node.sequence(0)))
        ]
        return [[outputs[position] for outputs in rounds] for position in range(len(body.output))]
    items = _of_kinds(node.items, list(map(kind_of, node.items)))
    count, *others = (item.length for item in items if isinstance(item, Ragged))
    for length in others:
        require(length, "==", count, "SequenceMap: the sequences must have one length")

    def mapped(place: Tensor) -> list[Any]:
        return node.frame.run_subgraph(body, [x.at(place) if isinstance(x, Ragged) else x for x in items], place)

    def step(place: Tensor, so_far: list[Ragged]) -> tuple[Tensor, list[Ragged]]:
        return place + 1, [sequence.inserted(y, None) for sequence, y in zip(so_far, mapped(place), strict=True)]

    with _trial_iteration() as block:
        kinds = [Kind(y.dtype, y.ndim) for y in mapped(Tensor(block.arguments[0]))]
    return list(while_loop(lambda place, _: place < count, step, (as_tensor(0), [as_ragged([], k) for k in kinds]))[1])
