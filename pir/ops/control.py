"""Structured control flow: Python functions traced into regions.

The functions may close over outer Tensors, and may write to them: such a write becomes one more result of
the op, and the handle is pointed at it. A loop's function is traced again once that is discovered, or a size that
changes between iterations, or the dtype of a variable that starts as a Python scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from pir import dims, dtypes, scope, trees
from pir.dims import Dim, SymDim
from pir.dtypes import DType
from pir.errors import ArgumentError, DTypeError, ShapeError, TraceError
from pir.ir import Block, Value
from pir.ops.operands import Operand, as_flag, as_tensor, cast, constant, located, require, simplest, with_shape
from pir.ops.random import KEY_TYPE, checked_source, next_key
from pir.tensor import Tensor, emit, serial_numbers
from pir.types import TensorType


@dataclass
class Region:
    """A block being traced, and the outer handles that were written in it."""

    block: Block
    random: scope.RandomSource | None
    written: dict[Tensor, Value] = field(default_factory=dict)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Emit into the block. Outer handles are as they were afterwards."""
        outer = scope.current_scope()
        inner = scope.Scope(
            self.block, outer.visible | {self.block}, self.random, None, outer.location, next(serial_numbers)
        )
        try:
            with scope.entered(inner):
                yield
        finally:
            for handle, before in inner.outer_writes.items():
                self.written[handle] = handle._value
                handle._value, handle._version = before

    def finish(self, results: Sequence[Value]) -> None:
        with self.opened():
            for result in results:
                scope.check_visible(result, "a branch or loop")
        self.block.results = results


@contextmanager
def _discarded_on_error(*regions: Region) -> Iterator[None]:
    with scope.all_or_nothing(), ExitStack() as cleanup:
        for region in regions:
            cleanup.callback(region.block.discard)
        yield
        cleanup.pop_all()


def _predicate(value: Operand, what: str) -> Value:
    tensor = as_tensor(value)
    if tensor.size != 1:
        raise located(ShapeError(f"{what} must have exactly one element, but is {tensor.type}"))
    return cast(tensor.reshape(()), dtypes.BOOL).value


def _same_structure(what: str, first: Any, second: Any) -> None:
    if trees.structure(first) != trees.structure(second):
        raise located(ArgumentError(f"{what}, but they are {trees.structure(first)} and {trees.structure(second)}"))


def _check_functions(op: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise located(ArgumentError(f"{op}: {name} must be a function, but is {function!r}"))


def _of_one_kind(a: DType, b: DType) -> bool:
    return {a, b} <= dtypes.FLOATS or {a, b} <= dtypes.INTEGERS


def _pin(leaf: Any) -> Any:
    """A leaf as it is now, before the handles are restored."""
    return leaf.copy() if isinstance(leaf, Tensor) else leaf


def cond(pred: Operand, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """Run `true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`.

    Both return the same structure, dtypes and ranks. A size on which they differ becomes a new symbol.
    """
    _check_functions("cond", true_fn=true_fn, false_fn=false_fn)
    regions = [Region(Block(), scope.current_scope().random) for _ in range(2)]
    with _discarded_on_error(*regions):
        predicate = _predicate(pred, "cond: the predicate")
        returned = []
        for region, function in zip(regions, (true_fn, false_fn), strict=True):
            with region.opened():
                returned.append(trees.map_leaves(_pin, function(*operands)))
        _same_structure("cond: the branches must return the same structure", *returned)
        written = list(regions[0].written | regions[1].written)
        mine, others = (trees.leaves(tree) for tree in returned)
        for region in regions:
            with region.opened():
                values = [as_tensor(a, getattr(b, "dtype", None)).value for a, b in zip(mine, others, strict=True)]
            region.finish(values + [region.written.get(handle) or handle.value for handle in written])
            mine, others = others, mine
        pairs = zip(regions[0].block.results, regions[1].block.results, strict=True)
        differing = sum(a != b for x, y in pairs for a, b in zip(x.shape, y.shape, strict=False))
        defines = tuple(dims.fresh_symbol() for _ in range(differing))
        op = scope.append_primitive("cond", [predicate], {"defines": defines}, [region.block for region in regions])
    for handle, result in zip(written, op.results[len(mine) :], strict=True):
        handle._write(result)
    return trees.rebuild(returned[0], map(Tensor, op.results))


class _LoopRandom:
    """A loop that draws carries a key, which it advances at each iteration."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._outer = scope.current_scope().random
        self.argument: Value | None = None

    def key(self) -> Value:
        self.argument = self.argument or Value(KEY_TYPE, block=self._block)  # added to the block's list last
        return self.argument

    def next_site(self) -> int:
        return checked_source(self._outer).next_site()


class _Loop:
    """What a loop carries: the caller's variables, then the outer handles that it writes, then maybe a key."""

    def __init__(self, name: str, variables: Any) -> None:
        self.name = name
        self.tree = variables
        self.initial = [as_tensor(leaf).value for leaf in trees.leaves(variables)]
        self.types = [value.type for value in self.initial]
        self._scalars = {place: x for place, x in enumerate(trees.leaves(variables)) if type(x) in (int, float)}
        """The variables that start as Python scalars, and may still take the dtype that the body gives them."""
        self.written: list[Tensor] = []
        self.defines: tuple[SymDim, ...] = ()

    def region(self, extra: Sequence[TensorType] = ()) -> Region:
        block = Block([*self.types, *(handle.type for handle in self.written), *extra])
        return Region(block, _LoopRandom(block))

    @contextmanager
    def iteration(self, region: Region) -> Iterator[Any]:
        """Open `region`, with the written handles standing for its arguments, and give the variables."""
        with region.opened():
            for handle, argument in zip(self.written, region.block.arguments[len(self.types) :], strict=False):
                handle._write(argument)
            yield trees.rebuild(self.tree, map(Tensor, region.block.arguments))

    def next_values(self, returned: Any) -> list[Value]:
        _same_structure(f"{self.name}: the variables must keep their structure", self.tree, returned)
        values = [as_tensor(x, t.dtype).value for x, t in zip(trees.leaves(returned), self.types, strict=True)]
        for position, (value, wanted) in enumerate(zip(values, self.types, strict=True)):
            adapts = position in self._scalars and _of_one_kind(value.dtype, wanted.dtype)
            if (value.dtype != wanted.dtype and not adapts) or value.ndim != wanted.ndim:
                error = ShapeError if value.dtype == wanted.dtype else DTypeError
                raise located(error(f"{self.name}: variable {position} enters as {wanted} but leaves as {value.type}"))
        return values + [handle.value for handle in self.written]

    def has_converged(self, body: Region, values: Sequence[Value], resizable: bool) -> bool:
        """Whether the trace was right about what is carried; if not, learn from it."""
        learnt = [self._learn_writes(body), self._learn_dtypes(values), resizable and self._learn_sizes(values)]
        return not any(learnt)

    def _learn_writes(self, body: Region) -> bool:
        known = set(self.written)
        unforeseen = [handle for handle in body.written if handle not in known]
        self.written += unforeseen
        return bool(unforeseen)

    def _learn_dtypes(self, values: Sequence[Value]) -> bool:
        retyped = [place for place in self._scalars if values[place].dtype != self.types[place].dtype]
        for place in retyped:
            self.initial[place] = constant(self._scalars.pop(place), values[place].dtype).value
            self.types[place] = self.initial[place].type
        return bool(retyped)

    def _learn_sizes(self, values: Sequence[Value]) -> bool:
        symbols_before = len(self.defines)
        for position, carried in enumerate(self.types):
            shape = list(carried.shape)
            for axis, size in enumerate(values[position].shape):
                if size != shape[axis] and shape[axis] not in self.defines:
                    self.defines += (dims.fresh_symbol(),)
                    shape[axis] = self.defines[-1]
            self.types[position] = carried.with_shape(shape)
        return len(self.defines) > symbols_before

    def emit(self, regions: Sequence[Region], values: list[Value], xs: Sequence[Value], **attributes: Any) -> Any:
        """Add the op, whose body gives `values`, and return its variables and its other results."""
        carried = self.initial + [handle.value for handle in self.written]
        count = len(carried)
        body = regions[-1]
        sources = [region.random for region in regions if isinstance(region.random, _LoopRandom)]
        if any(source.argument for source in sources):
            carried.append(next_key().value)
            for region, source in zip(regions, sources, strict=True):
                region.block.arguments.insert(count, source.key())
            with body.opened():
                last_site = constant(dtypes.highest(dtypes.UINT64), dtypes.UINT64)
                values.insert(count, emit("random_bits", Tensor(sources[-1].key()), last_site).value)
        body.finish(values)
        if self.name == "scan":
            attributes["carried"] = len(carried)
        op = scope.append_primitive(self.name, [*carried, *xs], attributes, [region.block for region in regions])
        for handle, result in zip(self.written, op.results[len(self.types) :], strict=False):
            handle._write(result)
        return trees.rebuild(self.tree, map(Tensor, op.results)), [Tensor(v) for v in op.results[len(carried) :]]


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], loop_vars: Any, max_iterations: int | None = None
) -> Any:
    """Repeat `loop_vars = body_fn(*loop_vars)` while `cond_fn(*loop_vars)` holds, at most `max_iterations` times.

    The variables keep their dtypes and ranks. A size that the body changes becomes a new symbol.
    """
    _check_functions("while_loop", cond_fn=cond_fn, body_fn=body_fn)
    if max_iterations is not None and (type(max_iterations) is not int or max_iterations < 0):
        raise located(ArgumentError(f"while_loop: max_iterations must be an int from 0 up, but is {max_iterations!r}"))
    several = isinstance(loop_vars, tuple | list)
    loop = _Loop("while", loop_vars if several else [loop_vars])
    while True:
        test, body = loop.region(), loop.region()
        with _discarded_on_error(test, body):
            with loop.iteration(test) as variables:
                before = [handle.value for handle in loop.written]
                predicate = _predicate(cond_fn(*variables), "while_loop: the condition")
            if list(test.written.values()) != before:
                raise located(TraceError("while_loop: the condition must not write to a tensor; do that in the body"))
            test.finish([predicate])
            with loop.iteration(body) as variables:
                returned = body_fn(*variables)
                wrapped = trees.structure([returned]) == trees.structure(loop.tree)
                values = loop.next_values([returned] if wrapped else returned)
            if loop.has_converged(body, values, resizable=True):
                result, _ = loop.emit([test, body], values, [], defines=loop.defines, max_iterations=max_iterations)
                return result if several else result[0]
        test.block.discard()
        body.block.discard()


def scan(
    fn: Callable[[Any, Any], Any], init: Any, xs: Any, length: Dim | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` over the first axis of `xs`; return the last carry and the stacked ys.

    `length` is needed only when `xs` is None. With `reverse` it runs from the end, and each y keeps its x's place.
    """
    _check_functions("scan", fn=fn)
    reverse = as_flag(reverse, "scan: reverse")
    sequences = [as_tensor(leaf) for leaf in trees.leaves(xs)]
    if any(x.ndim == 0 for x in sequences) or (not sequences and length is None):
        raise located(ShapeError("scan: give xs that have a first axis to run over, or a length"))
    length = simplest([x.shape[0] for x in sequences]) if length is None else dims.as_dim(length)
    if not sequences:
        require(length, ">=", 0, "scan: the length must not be negative")
    sequences = [with_shape(x, (length, *x.shape[1:]), "scan: each of xs") for x in sequences]
    loop = _Loop("scan", init)
    while True:
        body = loop.region([x.type.with_shape(x.shape[1:]) for x in sequences])
        with _discarded_on_error(body):
            with loop.iteration(body) as carry:
                slices = body.block.arguments[len(body.block.arguments) - len(sequences) :]
                returned = fn(carry, trees.rebuild(xs, map(Tensor, slices)))
                if not isinstance(returned, tuple | list) or len(returned) != 2:
                    raise located(ArgumentError(f"scan: fn must return (carry, y), but gave {returned!r}"))
                values = loop.next_values(returned[0])
                for position, wanted in enumerate(loop.types):
                    values[position] = with_shape(Tensor(values[position]), wanted.shape, "scan: the new carry").value
                values += [as_tensor(y).value for y in trees.leaves(returned[1])]
            if loop.has_converged(body, values, resizable=False):
                operands = [x.value for x in sequences]
                carry, ys = loop.emit([body], values, operands, length=length, reverse=reverse)
                return carry, trees.rebuild(returned[1], ys)
        body.block.discard()
