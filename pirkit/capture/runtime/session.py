"""One run of a function's Python under capture.

Code is speculative while it may yet be thrown away: in a branch or loop on a tensor, and in the whole of a first
trace. Speculative code must leave no mark, so it is abandoned just before its first side effect or need of data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any, NoReturn

import numpy as np

from pir import Program, Tensor, dims
from pir.composite import RuleCall, Trace
from pir.dims import Dim, SizeFormula, SymDim
from pir.dtypes import Array
from pir.errors import TraceError
from pir.tensor import current_host
from pirkit.capture.breaks import Break, GraphBreakError, here
from pirkit.capture.runtime.aliasing import Aliases
from pirkit.capture.runtime.numbers import Number
from pirkit.capture.runtime.values import holds, holds_traced, overrides, replace_leaves
from pirkit.capture.state import Parameter, binding_of


class Signal(BaseException):
    """Unwinds the user's code. It is no Exception, so that the user's handlers let it pass."""


class Abandon(Signal):
    """Ends speculative code."""

    def __init__(self, reason: str, is_break: bool = True) -> None:
        self.cause: Break = here(reason)
        self.is_break = is_break
        """False for a side effect, which needs Python but no data."""


class Capture:
    """Builds a function's ops into a program that is open, and has no data to give. Subclasses do more."""

    speculative = False
    """Whether even the code outside all regions is."""
    optimistic = True
    """Whether a region may leave a variable in a state that some later use would have to give up on."""
    builds_regions = True

    def __init__(self, program: Program, runtime: ModuleType) -> None:
        self.program, self.runtime = program, runtime
        self.binding = binding_of(program)
        self.aliases = Aliases(self.give_up)
        self.open_regions: list[CodeType] = []
        self.failed_regions: dict[int, Abandon] = {}
        self.fault: Tensor | None = None
        """The code of the first fault in arithmetic on Numbers. None if nothing will be there to read it."""
        self._made: list[dict[int, Any]] = [{}]
        self._frozen: dict[int, Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current_host.set(self)
        try:
            yield
        finally:
            current_host.reset(token)

    @property
    def in_region(self) -> bool:
        return len(self._made) > 1

    @property
    def speculating(self) -> bool:
        return self.speculative or len(self._made) > 1

    # Objects that speculative code has made itself are the only ones that it may change.

    @contextmanager
    def region(self, made: dict[int, Any]) -> Iterator[None]:
        self._made.append(made)
        try:
            with self.aliases.following(True):
                yield
        finally:
            self._made.pop()

    def made(self, value: Any) -> Any:
        if self.speculating:
            self._made[-1][id(value)] = value
        return value

    def is_made(self, value: Any) -> bool:
        return any(id(value) in made for made in self._made)

    def may_change(self, value: Any) -> bool:
        return id(_owner(value)) not in self._frozen and (not self.speculating or id(_owner(value)) in self._made[-1])

    def freeze(self, value: Any) -> None:
        """Note that a variable holds a copy of this list, dict or array, which a change would not reach."""
        self._frozen[id(_owner(value))] = value

    def changing(self, value: Any, how: str, stored: Any = None) -> None:
        """To be called before `value` is changed, with what is put into it."""
        if id(_owner(value)) in self._frozen:
            self.give_up(f"{how}, where the object depends on an earlier branch or loop")
        if not self.may_change(value):
            self.effect(how)

    def effect(self, what: str) -> None:
        """To be called before anything whose outcome a graph would not repeat."""
        if self.speculating:
            raise Abandon(f"{what} is a side effect", is_break=False)

    def looking_at(self, value: Any, methods: Iterable[str], how: str) -> None:
        """To be called before Python itself calls these special methods of `value`'s leaves, which no guard sees."""
        if self.speculating and holds(value, lambda leaf: overrides(leaf, methods)):
            self.effect(f"{how} with an object")

    def converting(self, operands: Any) -> None:
        """To be called before an op makes numbers and arrays of these."""
        self.looking_at(operands, ("__array__", "__index__", "__float__", "__iter__"), "an op")

    def without_source(self, name: str, reachable: list[Any]) -> None:
        """To be called before a function runs that cannot be converted, with the objects that it names."""

    def give_up(self, reason: str) -> NoReturn:
        if self.speculating:
            raise Abandon(reason)
        raise TraceError(f"to_static cannot follow {reason}; take a .copy() first").at(here(reason).location)

    # What a cached graph relies on.

    def relies_on(self, key: Any, read: Callable[[], Any], owner: Any = None, name: str = "") -> None:
        """`read()` must give what it gives now. It reads the variable `name`, or that attribute of `owner`."""

    def relies_on_entry(self, table: dict[str, Any], name: str) -> None:
        """`table[name]` must stay absent, or stay the object that it is, whose insides do not matter."""

    def run_rule(self, call: RuleCall) -> Trace:
        """Trace a rule of the user's, which may read more than its arguments."""
        return call.trace()

    def is_same_argument(self, left: Any, right: Any) -> bool:
        """Whether two arrays or containers, of which one may stand for an argument, are one object of the caller's."""
        return False

    def seen(self, value: Any) -> Any:
        """A value from outside, as the function is to have it."""
        return value.handle if isinstance(value, Parameter) else value

    def lend(self, tensor: Tensor, array: Array) -> None:
        """To be called before another library gets `array` in place of `tensor`."""

    def ran_python(self) -> None:
        """To be called after a side effect that may have written to an array."""

    def built_op(self) -> None:
        """To be called after each op, while its result is still at hand."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """The body of a `try` statement, whose handlers should get the errors of its ops."""
        yield

    # Data and sizes.

    def created(self, tensor: Tensor) -> None:
        pass

    def wrote(self, tensor: Tensor) -> None:
        self.aliases.wrote(tensor)

    def data(self, tensor: Tensor, wanted_by: str) -> Array:
        self._refuse(f"{wanted_by} needs the value of a tensor")

    def can_fix(self, size: Dim | SizeFormula) -> bool:
        """Whether `size` has a value that can be had with no graph break."""
        return False

    def size(self, size: SymDim, wanted_by: str) -> int:
        self._refuse(f"{wanted_by} needs the value of the size {size}")

    def _refuse(self, reason: str) -> NoReturn:
        if self.speculating:
            raise Abandon(reason)
        raise GraphBreakError("a function that is called in an open program must be one graph", here(reason))

    def real(self, value: Any, wanted_by: str) -> Any:
        """`value` with what Python would have in place of each tensor and symbolic size."""
        return replace_leaves(value, lambda leaf: self.real_leaf(leaf, wanted_by)) if holds_traced(value) else value

    def real_leaf(self, leaf: Any, wanted_by: str) -> Any:
        if isinstance(leaf, SizeFormula):
            return leaf.function(self.real_leaf(leaf.left, wanted_by), self.real_leaf(leaf.right, wanted_by))
        if isinstance(leaf, SymDim):
            return self.size(leaf, wanted_by)
        if not isinstance(leaf, Tensor):
            return leaf
        array = self.data(leaf, wanted_by)
        return array.item() if isinstance(leaf, Number) else array[()] if self.aliases.is_scalar(leaf) else array.copy()


def _owner(value: Any) -> Any:
    """The array that owns a view's memory."""
    return value.base if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray) else value


def symbols_of(size: Any) -> frozenset[SymDim]:
    if isinstance(size, SizeFormula):
        return symbols_of(size.left) | symbols_of(size.right)
    return dims.symbols(size)


def active() -> Capture | None:
    """The capture under way. There is none when a converted closure is called after its function has returned."""
    host = current_host.get()
    return host if isinstance(host, Capture) else None
