"""Running a function's Python for real while its ops are captured, and running those whenever Python needs data."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import numpy as np

from pir import Block, Operation, Program, Tensor, Value, dims, ops, scope
from pir.attributes import nested_items
from pir.dims import SymDim
from pir.dtypes import Array
from pir.errors import PirError, TraceError
from pir.feed import as_array
from pir.silencing import silence
from pir.tensor import current_host, root_of
from pirkit.capture.arguments import Arguments, refuse_gradient
from pirkit.capture.breaks import Break, GraphBreakError, here
from pirkit.capture.graph import write_back
from pirkit.capture.loans import Loans
from pirkit.capture.resuming import OwnState
from pirkit.capture.runtime import faults, hooks, numbers
from pirkit.capture.runtime.session import Abandon, Capture, symbols_of
from pirkit.capture.runtime.values import (
    SIZES,
    copy_back,
    holds_traced,
    is_container,
    replace_in_place,
    replace_leaves,
)
from pirkit.capture.segments import Segments
from pirkit.capture.state import Parameter, Stateful

_CHECKING_OPS = frozenset({"gather", "scatter", "require", "assert_range"})


@dataclass
class History:
    """What the calls of one function share."""

    full_graph: bool
    segments: Segments = field(default_factory=Segments)
    own_state: OwnState = field(default_factory=OwnState)
    breaks: dict[Break, None] = field(default_factory=dict)
    effects: dict[Break, None] = field(default_factory=dict)

    def note(self, found: Break) -> None:
        self.breaks[found] = None
        if self.full_graph:
            raise GraphBreakError("full_graph=True asks for one graph", found)


@dataclass
class _Argument:
    name: str
    array: Any
    handle: Tensor
    content: Array
    """What the caller's array held when it last agreed with the handle."""
    version: int = 0


class Stepper(Capture):
    """One call. An `exact` one builds no region and runs each op that can fail at once, to raise where NumPy does."""

    optimistic = False

    def __init__(self, history: History, exact: bool = False) -> None:
        super().__init__(Program(), hooks)
        self.builds_regions = not exact
        self._history, self._exact = history, exact
        self._arguments: dict[int, _Argument] = {}
        self._copies: list[tuple[Any, Any]] = []
        """Each container of the caller's that holds arrays, and the copy of it that holds their handles."""
        self._writes_through = exact
        """Whether a write to an argument must reach the caller at once, since Python can see that array."""
        self._attempts = int(exact)
        self._loans = Loans()
        self._handles: list[weakref.ref[Tensor]] = []
        self._known: dict[Value, Array] = {}
        self._sizes: dict[SymDim, int] = {}
        self._done: set[Operation] = set()
        self._holders: dict[int, Any] = {}
        """The Python objects in which tensors have been put."""

    def run(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        with self.program, self.running():
            handles, self.fault = self._declare(arguments), faults.no_fault()
            given = tuple(arguments.args), arguments.kwargs
            args, kwargs = replace_leaves(given, lambda leaf: handles.get(id(leaf), leaf), self._copies)
            try:
                result = hooks.call(function, *args, **kwargs)
            except BaseException:
                with suppress(PirError):  # what was done before the error stays done, as far as it can be computed
                    self._finish(None)
                raise
            return self._finish(result)

    def _declare(self, arguments: Arguments) -> dict[int, Tensor]:
        handles: dict[int, Tensor] = {}
        for each in arguments.inputs:
            name, array = each.name, each.array
            if id(array) not in handles:
                self._notice(array)
                content = as_array(array, each.dtype, f"input {name!r}").copy()
                handle = handles[id(array)] = self.program.input(name, content.shape, content.dtype)
                self._known[handle.value] = content
                if isinstance(array, np.ndarray):
                    self.aliases.add(handle)
                    self._arguments[id(handle)] = _Argument(name, array, handle, np.array(array))
        return handles

    def _finish(self, result: Any) -> Any:
        """Compute what outlives the call, and put arrays wherever Python has kept tensors."""
        kept: list[Value] = []

        def collect(leaf: Any) -> Any:
            if self._is_own(leaf):
                kept.append(leaf.value)
            return leaf

        self._replace_kept([result, [copy for _, copy in self._copies]], collect, {})
        self._compute(kept, is_last=True)
        self._write_arguments()
        arrays: dict[int, tuple[Any, Any]] = {key: (each.handle, each.array) for key, each in self._arguments.items()}

        def real(leaf: Any) -> Any:
            if isinstance(leaf, SIZES) and symbols_of(leaf) <= self._sizes.keys():
                return self.real_leaf(leaf, "the result")
            if not self._is_own(leaf):
                return leaf
            if id(leaf) not in arrays:
                array = self._array(leaf.value)
                arrays[id(leaf)] = leaf, array.item() if numbers.is_number(leaf) else array.copy()
            return arrays[id(leaf)][1]

        result = self._replace_kept(result, real, copy_back(self._copies, real))
        for name, value in self.program.updates.items():
            self.binding.parameters[name].take_over(self._array(value).copy())
        return result

    def _is_own(self, leaf: Any) -> bool:
        """Whether it is a tensor of this call. A module's globals may hold those of other programs too."""
        is_handle = isinstance(leaf, Tensor) and not isinstance(leaf, Parameter)
        return is_handle and root_of(leaf)._value.block is self.program.entry

    def _replace_kept(self, result: Any, change: Callable[[Any], Any], done: dict[int, tuple[Any, Any]]) -> Any:
        for holder in self._holders.values():
            if isinstance(holder, CellType):
                with suppress(ValueError):
                    holder.cell_contents = replace_in_place(holder.cell_contents, change, done)
            elif is_container(holder):
                replace_in_place(holder, change, done)
            else:
                _replace_attributes(holder, change, done)
        return replace_in_place(result, change, done)

    # What Python does.

    def changing(self, value: Any, how: str, stored: Any = None) -> None:
        super().changing(value, how, stored)
        if not self.in_region and holds_traced(stored):
            self._holders[id(value)] = value

    def converting(self, operands: Any) -> None:
        super().converting(operands)
        for leaf in nested_items(operands):
            refuse_gradient(leaf)

    def without_source(self, name: str, reachable: list[Any]) -> None:
        self._note(f"{name} has no source")
        for each in reachable:
            self._notice(each)
            if isinstance(each, list | dict | CellType | Stateful):
                self._holders[id(each)] = each

    def relies_on(self, key: Any, read: Callable[[], Any], owner: Any = None, name: str = "") -> None:
        self._notice(read())

    def seen(self, value: Any) -> Any:
        self._notice(value)
        return super().seen(value)

    def _notice(self, value: Any) -> None:
        arrays = (each.array for each in self._arguments.values())
        if isinstance(value, np.ndarray) and any(np.may_share_memory(value, array) for array in arrays):
            if self._written_arguments():
                self._break("reading an array that shares memory with an argument", [])
            self._writes_through = True

    def is_same_argument(self, left: Any, right: Any) -> bool:
        originals = {key: each.array for key, each in self._arguments.items()}
        originals |= {id(copy): original for original, copy in self._copies}
        return originals.get(id(left), left) is originals.get(id(right), right)

    def wrote(self, tensor: Tensor) -> None:
        super().wrote(tensor)
        argument = self._arguments.get(id(tensor))
        if self._writes_through and argument and argument.version != tensor._version:
            self._break("a write to an argument that shares memory with another array", [])
            self.ran_python()
        self._loans.update_arrays(lambda lent: self.data(lent, "a write to a tensor that an array shares memory with"))

    def lend(self, tensor: Tensor, array: Array) -> None:
        self._loans.add(tensor, array)

    def ran_python(self) -> None:
        if self.in_region:
            return
        self._loans.update_tensors()
        for each in self._arguments.values():
            if self._writes_through and each.array.tobytes() != each.content.tobytes():
                each.content, each.version = np.array(each.array), each.handle._version + 1
                each.handle._write(ops.constant(each.content, each.handle.dtype).value)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._raise_pending_errors()
        self._attempts += 1
        try:
            yield
            self._raise_pending_errors()
        finally:
            self._attempts -= 1

    def built_op(self) -> None:
        if self._attempts:
            self._raise_pending_errors()

    def _raise_pending_errors(self) -> None:
        is_at_top = scope.current_scope().block is self.program.entry
        if is_at_top and (self._unread_faults() or any(map(_can_fail, self._pending()))):
            self._compute([])

    def _unread_faults(self) -> list[Value]:
        return [self.fault.value] if self.fault is not None and self.fault._version else []

    # Graph breaks.

    def created(self, tensor: Tensor) -> None:
        self._handles.append(weakref.ref(tensor))

    def data(self, tensor: Tensor, wanted_by: str) -> Array:
        value = tensor.value
        self._break(f"{wanted_by} needs the value of a tensor", [value])
        array = self._array(value).view()
        array.flags.writeable = False
        return array

    def size(self, size: SymDim, wanted_by: str) -> int:
        if not size.symbols <= self._sizes.keys():
            self._break(f"{wanted_by} needs a size that depends on data", [])
        return dims.evaluate(size, self._sizes)

    def _note(self, reason: str) -> None:
        if self.in_region:
            raise Abandon(reason)
        if not self._exact:
            self._history.note(here(reason))

    def _break(self, reason: str, wanted: list[Value]) -> None:
        if not self.in_region and scope.current_scope().block is not self.program.entry:
            where = "inside a rule, or a function given to cond, while_loop or scan"
            raise TraceError(f"{reason}, which cannot be had {where}").at(scope.current_location())
        self._note(reason)
        for value in wanted:
            scope.check_visible(value, "Python")
        self._compute(wanted)
        self._write_arguments()

    def _written_arguments(self) -> list[_Argument]:
        return [each for each in self._arguments.values() if each.handle._version != each.version]

    def _write_arguments(self) -> None:
        for each in self._written_arguments():
            write_back(each.array, self._array(each.handle.value), each.name)
            each.content, each.version = np.array(each.array), each.handle._version

    def _pending(self) -> list[Operation]:
        return list(itertools.takewhile(lambda op: op not in self._done, reversed(self.program.entry)))[::-1]

    def _compute(self, wanted: list[Value], is_last: bool = False) -> None:
        """Run the ops captured so far, for `wanted` and for whatever else Python can still name."""
        self._history.own_state.tie(self.binding)
        pending = self._pending()
        self._done.update(pending)
        codes = self._unread_faults()
        wanted = [*wanted, *codes, *self.program.updates.values(), *(x.handle.value for x in self._written_arguments())]
        live = [] if is_last else self._live_values()
        fresh = set(pending)
        # What defines a size is kept for good, since running it again would define that size twice.
        spare = [value for value in live if value.op in fresh] + [r for op in pending if op.defines for r in op.results]
        unknown = [value for value in dict.fromkeys(wanted + spare) if value.op and value not in self._known]
        if unknown or any(op.defines or op.name == "require" or op.prints for op in pending):
            run, sources = self._with_earlier_ops(pending, unknown)
            silence(op for op in run if op not in fresh)  # they have run before
            token = current_host.set(None)
            try:
                given = {value: self._array(value) for value in sources}
                self._known |= self._history.segments.run(run, unknown, given, self._sizes)
            finally:
                current_host.reset(token)
        named = {*wanted, *live}
        self._known = {v: array for v, array in self._known.items() if v in named or not v.op or v.op.defines}
        for code in codes:
            self.fault = faults.no_fault()
            faults.raise_fault(int(self._known[code]))

    def _live_values(self) -> list[Value]:
        self._handles = [reference for reference in self._handles if reference() is not None]
        handles = [handle for reference in self._handles if (handle := reference()) is not None]
        return [x._value for x in handles if x._view is None and x._value.block is self.program.entry]

    def _with_earlier_ops(self, pending: list[Operation], unknown: list[Value]) -> tuple[list[Operation], set[Value]]:
        """The ops to run, and the values that they start from. A gradient may need what was not kept."""
        needed, sources = set(pending), set()
        values = [*unknown, *(value for op in pending for value in (*op.operands, *op.captures()))]
        while values:
            value = values.pop()
            if value.op is None or value in self._known:
                sources.add(value)
            elif value.op not in needed:
                needed.add(value.op)
                values += [*value.op.operands, *value.op.captures()]
        return pending if len(needed) == len(pending) else [op for op in self.program.entry if op in needed], sources

    def _array(self, value: Value) -> Array:
        if value not in self._known and value is self.program.random.argument:
            self.program.state.restart_random(*self._history.own_state.random.advance())
            self._known[value] = self.program.state.random_key()
        elif value not in self._known and value.op is None:
            self._known[value] = self.binding.parameters[self.program._state_names[value]].array
        return self._known[value]


def _can_fail(op: Operation) -> bool:
    inside: Iterable[Block] = [op.body.block] if op.body else op.regions
    return op.name in _CHECKING_OPS or any(_can_fail(inner) for block in inside for inner in block)


def _replace_attributes(holder: Any, change: Callable[[Any], Any], done: dict[int, tuple[Any, Any]]) -> None:
    slots = [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]
    for name in [*getattr(holder, "__dict__", ()), *(name for name in slots if not name.startswith("__"))]:
        old = getattr(holder, name, None)
        if (new := replace_in_place(old, change, done)) is not old:
            (setattr if isinstance(holder, type) else object.__setattr__)(holder, name, new)
