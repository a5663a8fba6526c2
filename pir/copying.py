"""Copying ops and blocks, and putting a rule's body in place of its op."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pir import dims
from pir.attributes import map_dims
from pir.dims import Dim, SymDim
from pir.errors import Location
from pir.ir import Block, Operation, RuleBody, Value
from pir.types import TensorType


@dataclass
class Copier:
    """Copies ops. `values` maps originals to copies; a value that it lacks stands for itself."""

    values: dict[Value, Value] = field(default_factory=dict)
    sizes: Mapping[SymDim, Dim] = field(default_factory=dict)
    """Symbols to replace in every type and attribute."""
    relocate: Callable[[Location], Location] | None = None
    _bodies: dict[RuleBody, RuleBody] = field(default_factory=dict)

    def op(self, op: Operation, into: Block, before: Operation | None = None) -> Operation:
        values = self.values
        copy = Operation(
            op.name,
            [values.get(operand, operand) for operand in op.operands],
            [self._type(result.type) for result in op.results],
            map_dims(self._dim, op.attributes) if self.sizes else op.attributes,
            [self.block(region) for region in op.regions],
            self.relocate(op.location) if self.relocate else op.location,
            self._body(op.body) if op.body and self.sizes else op.body,
        )
        values.update(zip(op.results, copy.results, strict=True))
        return into.insert(copy, before)

    def block(self, block: Block, copy: Block | None = None) -> Block:
        copy = copy or Block()
        for argument in block.arguments:
            self.values[argument] = copy.add_argument(self._type(argument.type))
        for op in block.ops:
            self.op(op, copy)
        copy.results = [self.values.get(result, result) for result in block.results]
        return copy

    def _dim(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.sizes)

    def _type(self, value_type: TensorType) -> TensorType:
        return value_type.with_shape(map(self._dim, value_type.shape)) if self.sizes else value_type

    def _body(self, body: RuleBody) -> RuleBody:
        if body not in self._bodies:
            block = Copier(sizes=self.sizes, _bodies=self._bodies).block(body.block)
            arguments = map_dims(self._dim, body.tensor_arguments)
            self._bodies[body] = RuleBody(block, arguments, body.takes_key)
        return self._bodies[body]


def inline(op: Operation, body: RuleBody | None = None) -> list[Operation]:
    """Replace a composite op by its body, or by another of its type. Its result Values move to the new ops."""
    body = body or op.body
    assert body is not None and op.block is not None
    locations: dict[Location, Location] = {}

    def relocate(location: Location) -> Location:
        if location not in locations:
            locations[location] = location.within(op.location, op.name)
        return locations[location]

    copier = Copier(dict(zip(body.block.arguments, op.operands, strict=False)), relocate=relocate)
    new_ops = [copier.op(inner, op.block, op) for inner in body.block.ops]
    heirs: dict[Operation, dict[Value, Value]] = {}
    for old, inner_result in zip(op.results, body.block.results, strict=True):
        new = copier.values[inner_result]
        assert new.op is not None  # tracing gives each result an op of its own
        heirs.setdefault(new.op, {})[new] = old
    for heir, values in heirs.items():
        heir.adopt(values)
    op.erase()
    return new_ops
