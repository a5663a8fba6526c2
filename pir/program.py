"""A program: one block, the names and roles of its arguments and results, and its state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

from pir import dims, dtypes, scope
from pir.collector import collector_paused
from pir.copying import Copier
from pir.dims import Dim, SymDim
from pir.dtypes import Array, DTypeLike
from pir.errors import ArgumentError, DTypeError, Location, ShapeError, TraceError
from pir.feed import as_array
from pir.ir import Block, Operation, Value
from pir.ops.operands import as_tensor, with_shape
from pir.ops.random import BlockRandom
from pir.state import State
from pir.tensor import Tensor
from pir.text.notebook import program_html
from pir.text.printer import program_text
from pir.types import TensorType, as_shape

if TYPE_CHECKING:
    from pir.variants import Variants

ArgumentRole = Literal["input", "parameter", "buffer"]
ResultRole = Literal["output", "update"]


class Program:
    """A tensor program. Ops that are called inside `with program:` are added to it."""

    def __init__(self, seed: int = 0) -> None:
        self.entry = Block(program=self)
        self.random = BlockRandom(self.entry)
        self.frozen: set[str] = set()
        """The parameters that are not trainable."""
        self.tensor_names: dict[str, Value | None] = {}
        """What the source model calls the results of its nodes. Read them with `pir.tensor_names.inner_names`."""
        self.feedable: set[str] = set()
        """The parameters and buffers that a feed may replace for one run, as ONNX's inputs with a default."""
        self.initializers: set[str] = set()
        """The weights that may as well be constants, since their format does not tell the two apart."""
        self.variants: Variants | None = None
        """Set if the source model means another program at some sizes."""
        self.source_edges = b""
        """The source model's own declarations of the inputs and outputs that here only stand for what the IR lacks."""
        self._state = State(seed)
        self._arguments: dict[ArgumentRole, dict[str, Value]] = {"input": {}, "parameter": {}, "buffer": {}}
        self._state_names: dict[Value, str] = {}
        self._state_handles: dict[str, Tensor] = {}
        self._result_positions: dict[tuple[ResultRole, str], int] = {}

    def __enter__(self) -> Self:
        scope.push(scope.Scope(self.entry, frozenset({self.entry}), self.random))
        return self

    def __exit__(self, *exception: object) -> None:
        scope.pop()

    def input(self, name: str, shape: Iterable[Dim | str], dtype: DTypeLike) -> Tensor:
        """Declare an input. A dim is an int or the name of a symbol."""
        return self.declare("input", name, TensorType(dtypes.as_dtype(dtype), as_shape(shape)))

    def parameter(self, name: str, array: Any, trainable: bool = True) -> Tensor:
        """Declare a weight, with a copy of `array` as its data."""
        data = as_array(array, None, f"parameter {name!r}").copy()
        return self.declare("parameter", name, TensorType(data.dtype, data.shape), data, trainable)

    def buffer(self, name: str, array: Any) -> Tensor:
        """Declare state that is not trained, with a copy of `array` as its data."""
        data = as_array(array, None, f"buffer {name!r}").copy()
        return self.declare("buffer", name, TensorType(data.dtype, data.shape), data)

    def update(self, parameter_or_buffer: Tensor | Value, value: Any) -> None:
        """Give a parameter or buffer a new value at the end of each run. The last update of one wins."""
        target = parameter_or_buffer
        if isinstance(target, Tensor):
            target = getattr(target._on_write, "declared", None) or target.value
        if not isinstance(target, Value) or target not in self._state_names:
            raise ArgumentError(
                f"only a parameter or buffer of this program can be updated, not {parameter_or_buffer!r}"
            )
        name = self._state_names[target]
        with self._at_top_level(f"update of {name!r}"):
            new = as_tensor(value, like=target.dtype)
            if new.dtype != target.dtype:
                raise DTypeError(f"the update of {name!r} must be {target.type}, but is {new.type}")
            self.set_result("update", name, with_shape(new, target.shape, f"the update of {name!r}").value)

    def output(self, name: str, value: Any) -> None:
        """Return `value` under `name`."""
        _check_name(name, "output", self.has_result("output", name))
        with self._at_top_level(f"output {name!r}"):
            self.set_result("output", name, as_tensor(value).value)

    @property
    def inputs(self) -> Mapping[str, Value]:
        return MappingProxyType(self._arguments["input"])

    @property
    def parameters(self) -> Mapping[str, Value]:
        return MappingProxyType(self._arguments["parameter"])

    @property
    def buffers(self) -> Mapping[str, Value]:
        return MappingProxyType(self._arguments["buffer"])

    @property
    def outputs(self) -> Mapping[str, Value]:
        return self._results("output")

    @property
    def updates(self) -> Mapping[str, Value]:
        """The new value of each parameter or buffer that a run updates."""
        return self._results("update")

    @property
    def blocks(self) -> list[Block]:
        """The entry block, then every region."""
        return self.entry.nested_blocks()

    @property
    def state(self) -> State:
        return self._state

    @property
    def seed(self) -> int:
        """Assigning it restarts the random stream."""
        return self._state.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._state.restart_random(seed)

    def walk(self) -> Iterator[Operation]:
        """Every op, each before those of its regions. Ops may be inserted and erased meanwhile."""
        return self.entry.walk()

    def op_counts(self) -> Counter[str]:
        return Counter(op.name for op in self.walk())

    def clone(self) -> Program:
        """An independent copy, state and random stream included."""
        return copy_program(self, self._state.copy())

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self.clone()

    def __str__(self) -> str:
        return program_text(self)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {value.type}" for name, value in self.inputs.items())
        return f"<Program ({inputs}) -> {', '.join(self.outputs)}; {self.op_counts().total()} ops>"

    def _repr_html_(self) -> str:
        return program_html(self)

    # What follows is for pirkit's own passes and formats.

    def declare(
        self, role: ArgumentRole, name: str, value_type: TensorType, data: Array | None = None, trainable: bool = True
    ) -> Tensor:
        """Add an argument, taking over its C-ordered `data` without a copy."""
        _check_name(name, role, any(name in names for names in self._arguments.values()))
        if role != "input" and value_type.symbols:
            raise ShapeError(f"the {role} {name!r} must have a static shape, but is {value_type}")
        if any(map(dims.is_fresh, value_type.symbols)):
            raise ShapeError(f"the shape of input {name!r} cannot depend on data, but it is {value_type}")
        value = self._arguments[role][name] = self.entry.add_argument(value_type)
        if not trainable:
            self.frozen.add(name)
        if role == "input":
            return _outside_regions(value)
        self._state.declare(name, value_type, data)
        self._state_names[value] = name
        return self.state_handle(name)

    def state_handle(self, name: str, renew: bool = False) -> Tensor:
        """The one handle whose writes update this parameter or buffer. With `renew`, a new one takes that over."""
        declared = self._arguments["parameter"].get(name) or self._arguments["buffer"][name]
        old = self._state_handles.get(name)
        if old is not None and not renew:
            return old
        handle = self._state_handles[name] = _outside_regions(declared if old is None else old.value)
        handle._on_write = _UpdateOnWrite(self, declared)
        if old is not None:
            handle._earlier, old._on_write = list(old._earlier), None
        return handle

    def remove_arguments(self, names: Iterable[str]) -> None:
        """Drop unused inputs, parameters or buffers."""
        removed = []
        for name in names:
            removed.append(next(table.pop(name) for table in self._arguments.values() if name in table))
            if self._state_names.pop(removed[-1], None):
                self._state.remove(name)
            self.frozen.discard(name)
            self._state_handles.pop(name, None)
            self.feedable.discard(name)
            self.initializers.discard(name)
        self.entry.remove_arguments(removed)

    def build_in(self, weights: Collection[Value]) -> list[str]:
        """Make constants of weights whose numbers a pass has relied on, since assigning them would miss those uses."""
        named = {name: x for x, name in self._state_names.items() if x in weights}
        if named:
            self.detach_state()  # what was compiled before goes on with the old one
        with scope.insert_before(self.entry.terminator.next):
            for name, weight in named.items():
                if weight.users:
                    with scope.at_location(Location(name)):
                        weight.replace_uses(scope.append_primitive("constant", [], {"value": self.state[name]}).result)
        self.remove_arguments(named)
        return list(named)

    def detach_state(self) -> None:
        """Go on with a copy of the state, before an edit that whatever else runs on it must not see."""
        self._state = self._state.copy()

    def may_be_fed(self, argument: Value) -> bool:
        return argument not in self._state_names or self._state_names[argument] in self.feedable

    def weights_in(self, feed: Any) -> frozenset[str]:
        """The feedable parameters and buffers that `feed` has an array for."""
        return frozenset(self.feedable.intersection(feed) if self.feedable and isinstance(feed, Mapping) else ())

    def result_names(self) -> list[tuple[ResultRole, str]]:
        """The role and name of each result of the entry block."""
        return sorted(self._result_positions, key=self._result_positions.__getitem__)

    def has_result(self, role: ResultRole, name: str) -> bool:
        """In constant time, where `outputs` and `updates` each make a copy."""
        return (role, name) in self._result_positions

    def set_result(self, role: ResultRole, name: str, value: Value) -> None:
        if value.block is not self.entry:
            with self:
                scope.check_visible(value, f"{role} {name!r}")
        position = self._result_positions.setdefault((role, name), len(self._result_positions))
        self.entry.terminator.splice_operand(position, value)

    def remove_results(self, role: ResultRole, names: Iterable[str]) -> None:
        doomed = {(role, name) for name in names}
        kept = {slot: self.entry.results[i] for slot, i in self._result_positions.items() if slot not in doomed}
        self._result_positions = {slot: position for position, slot in enumerate(kept)}
        self.entry.results = kept.values()

    def _results(self, wanted: ResultRole) -> Mapping[str, Value]:
        results = self.entry.results
        return MappingProxyType({n: results[i] for (role, n), i in self._result_positions.items() if role == wanted})

    def _at_top_level(self, what: str) -> AbstractContextManager[object]:
        current = scope.open_scope()
        if current is None or self.entry not in current.visible:
            return self
        if current.block is not self.entry:
            raise TraceError(f"the {what} cannot be declared inside a branch or loop; return the value from it")
        return scope.entered(current)


def _outside_regions(value: Value) -> Tensor:
    """A handle that lives outside every region, wherever it is made."""
    handle = Tensor(value)
    handle._serial = 0
    return handle


class _UpdateOnWrite:
    """Makes a write to the handle of a parameter or buffer an update as well."""

    def __init__(self, program: Program, declared: Value) -> None:
        self.program, self.declared = program, declared

    def __call__(self, value: Value) -> None:
        self.program.update(self.declared, value)


def check_program(given: Any, function: str) -> None:
    if not isinstance(given, Program):
        raise ArgumentError(f"{function} takes a Program, not a {type(given).__name__}")


def _check_name(name: Any, role: str, taken: bool) -> None:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"the name of the {role} must be a non-empty string, but is {name!r}")
    if taken:
        raise ArgumentError(f"cannot declare the {role} {name!r}: the program already uses that name")


def copy_program(program: Program, state: State, sizes: Mapping[SymDim, Dim] | None = None) -> Program:
    """A copy of the ops that runs on `state`, with `sizes` in place of some symbols."""
    twin = Program()
    copier = Copier(sizes=sizes or {})
    with collector_paused():
        copier.block(program.entry, twin.entry)
    values = copier.values
    twin._state, twin.frozen, twin.feedable = state, set(program.frozen), set(program.feedable)
    twin.initializers, twin.variants = set(program.initializers), program.variants
    twin.source_edges = program.source_edges
    twin._arguments = {role: {n: values[v] for n, v in table.items()} for role, table in program._arguments.items()}
    twin._state_names = {values[value]: name for value, name in program._state_names.items()}
    twin._result_positions = dict(program._result_positions)
    twin.tensor_names = {n: x and (now := x.current()) and values.get(now) for n, x in program.tensor_names.items()}
    twin.random.sites = program.random.sites
    twin.random.argument = program.random.argument and values[program.random.argument]
    return twin


def with_weights_fed(program: Program, names: Collection[str]) -> Program:
    """A program on the same state, in which these parameters and buffers are inputs."""
    if not names:
        return program
    twin = copy_program(program, program.state)
    for name in sorted(names):
        if twin.has_result("update", name):
            raise ArgumentError(f"{name!r} cannot be fed, since a run updates it; assign prog.state[{name!r}] instead")
        value = twin._arguments["parameter" if name in twin.parameters else "buffer"].pop(name)
        twin._arguments["input"][name] = value
        del twin._state_names[value]
    twin.feedable.difference_update(names)
    return twin
