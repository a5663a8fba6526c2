"""Walking a program's ops into an ONNX graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pir import Block, Operation, Value, dims, dtypes
from pir.attributes import map_dims
from pir.dims import Dim, SymDim
from pir.errors import Location, PirError, UnsupportedError
from pir.primitive import PRIMITIVE_TABLE, requirements
from pir.types import TensorType
from pirkit.formats.onnx_export import regions
from pirkit.formats.onnx_export.assumptions import guarded
from pirkit.formats.onnx_export.builder import Builder
from pirkit.formats.onnx_export.built_in import has_built_in_meaning
from pirkit.formats.onnx_export.draws import DRAWS, runtime_draw
from pirkit.formats.onnx_export.folding import folded
from pirkit.formats.onnx_export.foreign import pass_through
from pirkit.formats.onnx_export.forms import COPY, EXTENT, FORMS, NARROWING, NODE, SIZE, SIZE_FORMULA, SIZE_TYPE
from pirkit.formats.onnx_export.graph import Term, Wire, as_term
from pirkit.formats.onnx_export.search import Call, Search
from pirkit.formats.onnx_export.target import Target
from pirkit.formats.user_rewrites import USER_REWRITES

Terms = dict[Value, Term]

_SMALL_CONSTANT = 64

TRANSPARENT = frozenset({"identity", "stop_gradient", "barrier", "custom_vjp", "require", "assert_range", "shard"})
"""Primitives that leave nothing in the graph: their results are their first operands."""

STEERED = {"cond": regions.branch, "while": regions.loop, "scan": regions.scan, "foreign": pass_through}
"""Primitives that are written by hand, not by forms."""


class Translator:
    def __init__(self, target: Target, fixed_sizes: Mapping[SymDim, int], allow_approximate: bool) -> None:
        self.builder = Builder(target, self.spelt_out)
        self.search = Search(self.builder, self._run_form, allow_approximate)
        self._known = dict(fixed_sizes)
        self._checks_sizes = bool(fixed_sizes)
        self._holders: dict[SymDim, tuple[Term, int | None]] = {}
        self._sizes: dict[Hashable, Term] = {}
        self._rearranged: dict[Wire, tuple[Call, Term]] = {}
        self._built_in: dict[Hashable, bool] = {}

    def run(self, block: Block, arguments: Sequence[Term], terms: Terms, at: Location | None = None) -> list[Term]:
        """The block's results. `terms` holds the outer values; `at` is the rule whose body the block is part of."""
        builder = self.builder
        terms.update(zip(block.arguments, arguments, strict=True))
        outer, assumptions = builder.location, []
        try:
            for op in block.ops:
                if not self.search.depth:
                    here = op.location
                    builder.location = Location(at.source, at.rules + here.rules) if at else here
                operands = [terms[operand] for operand in op.operands]
                results = self._results(op, operands, terms, at)
                terms.update(zip(op.results, results, strict=True))
                if op.name == "require" and op.attributes.get("assumed"):
                    assumptions.append(op)
            results = [terms[result] for result in block.results]
            return guarded(self, results, assumptions) if assumptions else results
        except PirError as error:
            error.at(builder.location)
            raise
        finally:
            builder.location = outer

    def apply(self, name: str, operands: Sequence[Term], result: TensorType, **attributes: Any) -> Term:
        return self._primitive(Call(name, attributes, (result,)), operands)

    def type_of(self, value: Value) -> TensorType:
        """The value's type, with the sizes that are fixed."""
        return value.type.with_shape(map(self.dim, value.shape)) if self._known else value.type

    def dim(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._known)

    def bind(self, terms: Sequence[Term], symbols: Sequence[SymDim] | None = None) -> None:
        """Note that these terms' shapes tell the sizes of `symbols`; by default, of all that nothing tells yet."""
        for term in terms:
            for axis, size in enumerate(term.stored):
                if not isinstance(size, SymDim) or size.name is None:
                    continue
                if size not in self._holders if symbols is None else size in symbols:
                    self._define(size, term, axis)

    def bind_carried(self, declared: Sequence[TensorType], terms: Sequence[Term], symbols: Sequence[SymDim]) -> None:
        """Let the sizes that vary in a loop be those of `terms`."""
        self.bind([as_term(term.wire, carried) for carried, term in zip(declared, terms, strict=True)], symbols)

    @contextmanager
    def inner_sizes(self) -> Iterator[None]:
        """What a region learns about sizes ends with it. It may never run, so its requirements need not hold."""
        outer = self._holders, self._sizes, self._known, self._checks_sizes
        self._holders, self._sizes, self._known = dict(self._holders), dict(self._sizes), dict(self._known)
        self._checks_sizes = False
        try:
            yield
        finally:
            self._holders, self._sizes, self._known, self._checks_sizes = outer

    def spelt_out(self, term: Term) -> Term:
        """The term with its broadcast, if it has one, carried out."""
        if term.stored == term.type.shape:
            return term
        source = as_term(term.wire, term.type.with_shape(term.stored))
        aligned = term.type.shape[term.type.ndim - len(term.stored) :]
        stretched = tuple(1 if have == 1 else want for have, want in zip(term.stored, aligned, strict=True))
        if stretched != term.stored:
            stretch = Call("stretch", {"shape": stretched}, (term.type.with_shape(stretched),))
            return self.spelt_out(self.search.settle(stretch, [source])[0]._replace(type=term.type))
        call = Call("broadcast", {"shape": term.type.shape}, (term.type,))
        is_small = not term.type.symbols and term.type.size <= _SMALL_CONSTANT
        if is_small and (constant := folded(self.builder, call.name, call.attributes, [source], term.type)):
            return constant
        return self.search.settle(call, [source])[0]

    def exposed(self, term: Term) -> Term:
        """The term in the shape and dtype that it has at the edge of a graph."""
        term = self.spelt_out(term)
        if term.wire.dtype == self.builder.target.stored(term.type.dtype):
            return term
        return self.search.settle(Call(NARROWING, {}, (term.type,)), [term])[0]

    def finish(self, results: Sequence[Term]) -> None:
        """Make these the outputs of the open graph, which must each come from a node of their own in it."""
        graph = self.builder.graph
        for term in map(self.exposed, results):
            while term.wire.node is None or term.wire.node.graph is not graph or term.wire in graph.returned:
                term = self.search.settle(Call(COPY, {}, (term.type,)), [term])[0]
            graph.add_output(term)

    def _run_form(self, block: Block, operands: Sequence[Term]) -> list[Term]:
        return self.run(block, operands, {})

    def _results(self, op: Operation, operands: list[Term], terms: Terms, at: Location | None) -> Sequence[Term]:
        name = op.name
        if name == NODE:
            slots = dict(zip(op.attributes["slots"], operands, strict=True))
            types = [result.type for result in op.results]
            return self.builder.node(op.attributes["op_type"], slots, op.attributes["plain"], types)
        if name == SIZE:
            return [self._size(op.attributes["dim"])]
        if name == "constant":
            return [self.builder.constant(op.attributes["value"])]
        if self._checks_sizes and not self.search.depth:
            self._check_requirements(op)
        if op.body:
            return self._composite(op, operands)
        if name in TRANSPARENT:
            return operands[: len(op.results)]
        for symbol in op.defines:
            self._known.pop(symbol, None)  # from an earlier pass over this region
        if name == "read_dim":
            return [self._read_dim(op, operands[0])]
        if name in STEERED:
            results = STEERED[name](self, op, operands, lambda region, given: self.run(region, given, terms, at))
        else:
            call = Call(name, self._attributes(op.attributes), tuple(map(self.type_of, op.results)))
            results = [self._primitive(call, operands)]
        self._learn_sizes(op, results)
        if name != "stretch" and not self.search.depth:
            self._learn_broadcast_sizes(results)
        return results

    def _learn_broadcast_sizes(self, results: Sequence[Term]) -> None:
        """Reading such a size off a tensor takes fewer ops than working it out."""
        for term in results:
            for axis, size in enumerate(term.stored):
                if isinstance(size, SymDim) and size not in self._holders and dims.broadcast_members(size):
                    self._holders[size] = term, axis

    def _attributes(self, attributes: Mapping[str, Any]) -> Any:
        return map_dims(self.dim, attributes) if self._known else attributes

    def _check_requirements(self, op: Operation) -> None:
        if op.body is None:
            for requirement in requirements(op):
                if (dims.symbols(requirement.left) | dims.symbols(requirement.right)) <= self._known.keys():
                    requirement.check(self._known)
        elif not op.body.defines:  # it may stay whole, and then its body is never walked
            for inner in op.body.block.ops:
                self._check_requirements(inner)

    def _learn_sizes(self, op: Operation, results: Sequence[Term]) -> None:
        for value, term in zip(op.results, results, strict=True) if op.defines else ():
            for axis, (declared, size) in enumerate(zip(value.shape, term.type.shape, strict=True)):
                if not isinstance(declared, SymDim) or declared not in op.defines:
                    continue
                if declared is size:
                    self._define(declared, term, axis)
                else:
                    self._known[declared] = size  # type: ignore[assignment]

    def _primitive(self, call: Call, operands: Sequence[Term]) -> Term:
        name, (result,) = call.name, call.results
        if name in ("broadcast", "stretch"):
            return operands[0]._replace(type=result)
        if name in PRIMITIVE_TABLE and (constant := folded(self.builder, name, call.attributes, operands, result)):
            return constant
        if name in ("reshape", "transpose"):
            return self._rearrangement(call, operands[0])
        return self.search.settle(call, operands)[0]

    def _rearrangement(self, call: Call, source: Term) -> Term:
        """Two reshapes in a row, or two transposes, become one."""
        name, (result,) = call.name, call.results
        earlier, earlier_source = self._rearranged.get(source.wire, (None, source))
        may_skip = not self.search.depth and source.wire not in self.search.approximated  # which the report must find
        if earlier and earlier.name == name and earlier.results[0] == source.type and may_skip:
            source = earlier_source
            if name == "transpose":
                axes = tuple(earlier.attributes["axes"][axis] for axis in call.attributes["axes"])
                call = call._replace(attributes={"axes": axes})
        term = self.search.settle(call, [source])[0]
        if term.wire.node and term.wire is not source.wire and term.stored == result.shape:
            self._rearranged.setdefault(term.wire, (call, source))
        return term

    def _composite(self, op: Operation, operands: list[Term]) -> list[Term]:
        builder, body = self.builder, op.body
        assert body is not None
        outer = builder.location
        inside = Location(outer.source, (*outer.rules, op.name))
        try:
            if body.takes_key and op.name in DRAWS:
                if drawn := runtime_draw(self, op, inside):
                    return [drawn]
                with self.search.offering_whole([f"{DRAWS[op.name]}Like"]):
                    return self.run(body.block, operands, {}, inside)
            if body.takes_key or body.defines or not (op.name in FORMS or op.name in USER_REWRITES):
                return self.run(body.block, operands, {}, inside)
            if (op.name, body) not in self._built_in:
                self._built_in[op.name, body] = has_built_in_meaning(op)
            arguments = self._attributes({**body.tensor_arguments, **op.attributes})
            call = Call(op.name, arguments, tuple(map(self.type_of, op.results)), is_composite=True)
            builder.location = outer if self.search.depth else inside
            return self.search.composite(
                call, operands, self._built_in[op.name, body], lambda: self.run(body.block, operands, {}, inside)
            )
        finally:
            builder.location = outer

    def _read_dim(self, op: Operation, size: Term) -> Term:
        (symbol,) = op.defines
        if size.wire.data is not None and size.wire.name is None and size.wire.data.item() >= 0:
            self._known[symbol] = int(size.wire.data.item())
        else:
            self._define(symbol, size, None)
        return self.builder.constant(np.zeros((0, 1), dtypes.BOOL))._replace(type=self.type_of(op.result))

    def _define(self, symbol: SymDim, term: Term, axis: int | None) -> None:
        """`symbol` is the size of this axis of the term; with no axis, it is the term's value."""
        if symbol in self._holders:
            self._sizes = {}
        self._holders[symbol] = term, axis

    def _size(self, dim: SymDim) -> Term:
        key = dim, self.builder.target
        if key not in self._sizes:
            with self.search.afresh():
                self._sizes[key] = self._computed_size(dim)
        return self._sizes[key]

    def _computed_size(self, dim: SymDim) -> Term:
        if dim.name is None and dim not in self._holders:
            return self.apply(SIZE_FORMULA, [], SIZE_TYPE, dim=dim)
        if dim in self._known:
            return self.builder.constant(np.array([self._known[dim]], dtypes.INT64))
        if dim not in self._holders:
            raise UnsupportedError(f"the size {dim} is not that of any input's axis, so ONNX cannot find it")
        term, axis = self._holders[dim]
        if axis is None:
            return self.apply("reshape", [term], SIZE_TYPE, shape=(1,))
        return self.apply(EXTENT, [term], SIZE_TYPE, axis=axis)
