"""Parts of a Program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

from pir import Block, Operation, Program, Tensor, Value
from pir.attributes import attribute_key
from pir.copying import Copier
from pir.dims import SymDim
from pir.dtypes import Array
from pir.ops import constant
from pir.tensor_names import inner_names, numbered_values
from pirkit.check.extraction import copy_ops, used_symbols
from pirkit.check.model import Model
from pirkit.check.parts.graph import Cut, Graph, Node
from pirkit.formats import save
from pirkit.formats.exporting import NEXT


class ProgramGraph(Graph):
    suffix = ".pir"

    def __init__(self, program: Program, role: str) -> None:
        """`role` goes into the names of values that have none, so that no other graph has them."""
        self._program = program
        state = {**program.parameters, **program.buffers}
        returned = {name + NEXT: value for name, value in program.updates.items()} | dict(program.outputs)
        self._values: dict[str, Value] = {}
        self._names: defaultdict[Value, list[str]] = defaultdict(list)
        # A key stays inside the part that draws with it, so that another seed gives that part other numbers.
        inner = {name: x for name, x in inner_names(program).items() if x and x.op and x.op.name != "random_bits"}
        for name, value in (*program.inputs.items(), *returned.items(), *state.items(), *inner.items()):
            if self._values.setdefault(name, value) is value and name not in self._names[value]:
                self._names[value].append(name)
        for number, value in numbered_values(program).items():
            if not self._names[value] or (value.op is None and value not in program.inputs.values()):
                name = next((name for name in self._names[value] if name in state), f"%{number} of {role}")
                self._values[name] = value
                self._names[value] = [name, *(other for other in self._names[value] if other != name)]
        self._constants = {op.result: op.attributes["value"] for op in program.entry if op.name == "constant"}
        self._state_names = {value: name for name, value in state.items()}
        self.weights = {self._name(value) for value in (*self._state_names, *self._constants)}
        self._holders = {dim: x for x in list(program.inputs.values())[::-1] for dim in x.shape}
        self._ops: list[Operation | None] = []
        self.nodes: list[Node] = []
        for value in program.entry.arguments:
            self._add_aliases(value, "an input")
        for op in program.entry:
            self._add(op)
        self.outputs = list(returned)

    def weight(self, name: str) -> Array:
        value = self._values[name]
        return self._constants[value] if value.op else self._program.state[self._state_names[value]]

    def structure(self, cut: Cut, names: Mapping[str, str]) -> Hashable:
        renamed = {name: name for name in cut.weights} | dict(names)
        steps = []
        for position in cut.nodes:
            node, op = self.nodes[position], self._ops[position]
            operands = node.reads if op is None else [self._name(x) for x in (*op.operands, *op.captures())]
            wiring = tuple(renamed.setdefault(name, f"inner {len(renamed)}") for name in (*operands, *node.writes))
            meaning = op and (op.name, attribute_key(op.attributes), op.regions, op.body)
            steps.append((meaning, wiring, tuple(self._values[name].type for name in node.writes)))
        return tuple(steps)

    def model(
        self, cut: Cut, names: Mapping[str, str], fed: Mapping[str, Array], constants: Mapping[str, Array], name: str
    ) -> Model:
        return Model(self._part(cut, names, fed, constants), name=name)

    def save(self, cut: Cut, fed: Mapping[str, Array], known: Mapping[str, Array], path: Path) -> None:
        constants = {name: known[name] for name in cut.inputs if name not in fed}
        save(self._part(cut, {name: name for name in (*cut.inputs, *cut.outputs)}, fed, constants), path)

    def _part(
        self, cut: Cut, names: Mapping[str, str], fed: Mapping[str, Array], constants: Mapping[str, Array]
    ) -> Program:
        arrays = {**fed, **constants}
        edge = {self._values[name]: names[name] for name in (*cut.inputs, *cut.weights) if name in names}
        pairs = (pair for value, name in edge.items() for pair in zip(value.shape, arrays[name].shape, strict=True))
        sizes = {dim: size for dim, size in pairs if isinstance(dim, SymDim) and dim.name}
        ops = [op for position in cut.nodes if (op := self._ops[position])]
        part, copier = Program(), Copier(sizes=sizes)
        with part:
            given = {name: part.input(name, array.shape, array.dtype) for name, array in fed.items()}
            given |= {name: constant(array) for name, array in constants.items()}
        copier.values = {value: given[name].value for value, name in edge.items()}
        for name in (name for name in cut.weights if name not in names):
            value = self._values[name]
            copier.values[value] = part.declare("buffer", f"weight {name}", value.type, self.weight(name)).value
        copy_ops(self._program, [op for op in ops if op.name != "read_dim" or op.defines[0] not in sizes], copier, part)
        for name in cut.outputs:
            part.output(names[name], Tensor(copier.values[self._values[name]]))
        return part

    def _name(self, value: Value) -> str:
        return self._names[value][0]

    def _add(self, op: Operation) -> None:
        key, label = self._program.random.argument, op.location.source or op.name
        used = [x for x in (*op.operands, *op.captures()) if x is not key]
        if op.results and op.name != "constant":
            untold = used_symbols(op).difference(*(x.shape for x in used))
            holders = (self._name(self._holders[symbol]) for symbol in sorted(untold, key=str))
            op_types = frozenset(_op_types(op))
            rules = (*op.location.rules, *([op.name] if op.body else []))
            reads, writes = (tuple(map(self._name, values)) for values in (used, op.results))
            self.nodes.append(Node(label, op_types, reads, tuple(holders), writes, rules, "random_bits" in op_types))
            self._ops.append(op)
        for result in op.results:
            self._holders |= {symbol: result for symbol in op.defines if symbol in result.shape}
            self._add_aliases(result, label)

    def _add_aliases(self, value: Value, label: str) -> None:
        for alias in self._names[value][1:]:
            self.nodes.append(Node(label, frozenset(), (self._name(value),), (), (alias,)))
            self._ops.append(None)


def _op_types(op: Operation) -> Iterator[str]:
    """The primitives that it stands for."""
    blocks: list[Block] = [op.body.block] if op.body else list(op.regions)
    if op.body is None:
        yield op.name
    for inner in (inner for block in blocks for inner in block):
        yield from _op_types(inner)
