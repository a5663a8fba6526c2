"""What a program tells of the inputs that would test it: its tables, thresholds, branches and requirements."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pir import Block, Operation, Program, Value, dims, dtypes
from pir.dims import Dim, Shape, SymDim
from pir.dtypes import Array
from pir.primitive import requirements
from pir.requirement import Requirement

Origin = str | SymDim
"""An input, or a dynamic dim."""

_CHANCE = "\0chance"  # the origin of a random number, named as no input is
_VIEWS = {"broadcast", "reshape", "cast", "identity", "stop_gradient", "transpose"}
_COMPARISONS = {"lt", "le", "eq", "ne", "maximum", "minimum"}
_NON_FINITE_TESTS = {"isnan": [math.nan], "isinf": [math.inf, -math.inf], "isfinite": [math.nan, math.inf, -math.inf]}
_NON_FINITE_TESTS["nan_to_num"] = _NON_FINITE_TESTS["isfinite"]
_FEW_NUMBERS = 4
_END_OF_INT64 = 2.0**63  # a guarded cast compares with it, and beyond it a runtime may give anything
_OP_OVERHEAD = 1000  # in elements, like all work here
_PRODUCTS_PER_ELEMENT = 256


class _Flow(NamedTuple):
    """What is known of a value."""

    origins: frozenset[Origin] = frozenset()
    magnitudes: frozenset[Origin] = frozenset()
    """The origins that reach it through no bool, so that it may grow with them."""
    integers: frozenset[Origin] = frozenset()
    """Those that reach it through integers alone."""
    view_of: str | None = None
    """The input or weight that it is, but for its shape and dtype."""
    numbers: tuple[float, ...] = ()
    """Its elements, if they are few and constant."""


class Branching(NamedTuple):
    op: Operation
    origins: frozenset[Origin]
    """What decides it."""


class Hints:
    def __init__(self, prog: Program | None) -> None:
        self.indexed: dict[Origin, set[Dim]] = {}
        """For each origin of an index, the sizes of the axes that it indexes."""
        self.tables: dict[str, list[str]] = {}
        """For each input, the weights whose rows it selects."""
        self.wrapping: set[str] = set()
        """The inputs that are indices as they stand, and count from the end if they are negative."""
        self.addends: set[str] = set()
        """The inputs that are added to something that varies, as an additive mask is."""
        self.non_finite: dict[str, dict[float, None]] = {}
        """For each input, which of NaN and the infinities the model tests it for."""
        self.steering: set[Origin] = set()
        """What decides a size, a shift, a power or the end of a loop, where a large value would be no fair test."""
        self.divisors: set[Origin] = set()
        self.thresholds: dict[float, None] = {}
        self.size_thresholds: dict[int, None] = {}
        self.branchings: dict[Operation, Branching] = {}
        self.requirements: dict[Requirement, None] = {}
        """But for those of branches, which may never run."""
        self.extents: set[SymDim] = set()
        self.only_joined: set[str] = set()
        """The inputs that are only concatenated to something, as a cache is, and so may be empty."""
        self.random_outputs: set[str] = set()
        self._shapes: Counter[tuple[Shape, Shape]] = Counter()
        self._fixed_work = 0
        if prog:
            self._read(prog)

    def work(self, sizes: Mapping[SymDim, int]) -> tuple[int, int]:
        """Roughly the elements that a run computes, and those of its largest value."""
        guess = 8 * max([4, *sizes.values()])  # for a size that comes from data
        symbols = {symbol for extent in self.extents for symbol in extent.symbols}
        evaluate = dims.evaluator(dict.fromkeys(symbols, guess) | dict(sizes))
        total, largest = self._fixed_work, 0
        for (shape, depth), count in self._shapes.items():
            elements = abs(math.prod(map(evaluate, shape)))
            total += count * (elements + elements * abs(math.prod(map(evaluate, depth))) // _PRODUCTS_PER_ELEMENT)
            largest = max(largest, elements if not all(isinstance(size, int) for size in shape) else 0)
        return total, largest

    def _read(self, prog: Program) -> None:
        flows = {}
        for name, value in prog.inputs.items():
            own = frozenset({name})
            flows[value] = _Flow(own, own, own if value.dtype in dtypes.INTEGERS else frozenset(), name)
            if value.users and all(user.name == "concat" for user in value.users):
                self.only_joined.add(name)
        for name, value in {**prog.parameters, **prog.buffers}.items():
            is_small = isinstance(value.type.size, int) and value.type.size <= _FEW_NUMBERS and value.users
            flows[value] = _Flow(view_of=name, numbers=_numbers(prog.state[name]) if is_small else ())
        self._inputs, self._own_ops = prog.inputs, set(prog.walk())
        self._follow(prog.entry, flows, _Context())
        self.random_outputs = {name for name, x in prog.outputs.items() if _CHANCE in flows.get(x, _Flow()).origins}
        if _CHANCE in self.steering:
            self.random_outputs = set(prog.outputs)

    def _follow(self, block: Block, flows: dict[Value, _Flow], context: _Context) -> list[_Flow]:
        """Extend `flows` to the block's values, and give those of its results."""
        for op in block:
            operands = [flows.get(value, _Flow()) for value in op.operands]
            self._note_non_finite(op, operands)
            if op.body:
                body = op.body.block
                results = self._follow(body, dict(zip(body.arguments, operands, strict=True)), context)
            else:
                self._note_sizes(op, context, is_varying=any(each.origins for each in operands))
                results = self._regions(op, operands, flows, context) if op.regions else self._primitive(op, operands)
            flows.update(zip(op.results, results, strict=True))
        return [flows.get(value, _Flow()) for value in block.results]

    def _regions(self, op: Operation, operands: list[_Flow], flows: dict[Value, _Flow], at: _Context) -> list[_Flow]:
        if op.name == "cond":
            if op in self._own_ops:
                self.branchings[op] = Branching(op, operands[0].origins)
            branches = [self._follow(region, flows, at._replace(is_certain=False)) for region in op.regions]
            decided = _Flow(operands[0].origins)
            return [_joined([decided, *each]) for each in zip(*branches, strict=True)]
        if op.name not in ("while", "scan"):
            flows.update(zip(op.regions[0].arguments, operands, strict=False))
            results = self._follow(op.regions[0], flows, at)
            return (results + [_joined(operands)] * len(op.results))[: len(op.results)]
        carried = op.attributes.get("carried", len(operands))
        steps = op.attributes.get("length", 16)
        for is_counted in (False, at.is_counted):  # the second round sees what the first has carried over
            inner = at._replace(repeats=(*at.repeats, steps), is_counted=is_counted)
            for region in op.regions:
                flows.update(zip(region.arguments, (_joined([each]) for each in operands), strict=True))
                results = self._follow(region, flows, inner)
                if op.name == "while" and region is op.regions[0]:
                    self.steering |= results[0].origins
            operands[:carried] = [_joined(pair) for pair in zip(operands[:carried], results, strict=False)]
        return [*operands[:carried], *results[carried:]]

    def _primitive(self, op: Operation, operands: list[_Flow]) -> list[_Flow]:
        flow = _joined(operands)
        match op.name:
            case "constant":
                flow = _Flow(numbers=_numbers(op.attributes["value"]))
            case "iota" | "dim_value":
                symbols = frozenset(op.mentioned_symbols())
                self._note_kinks(op.attributes.get("dim", 0))
                flow = _Flow(symbols, symbols, symbols if op.name == "iota" else frozenset())
            case "gather" | "scatter":
                count = len(op.attributes["axes"])
                self._note_indices(op, operands[0], operands[-count:])
                flow = flow._replace(integers=_joined(operands[:-count]).integers)
            case "random_bits":
                flow = flow._replace(origins=flow.origins | {_CHANCE}, magnitudes=frozenset({_CHANCE}))
            case "read_dim":
                self.steering |= flow.magnitudes
            case "shift_left" | "shift_right" | "pow" if op.result.dtype in dtypes.INTEGERS:
                self.steering |= operands[1].magnitudes
            case "floordiv" | "mod" | "div" if op.result.dtype in dtypes.INTEGERS:
                self.divisors |= operands[1].integers
            case "add" if all(each.origins for each in operands):
                self.addends |= {str(each.view_of) for each in operands if each.view_of in self._inputs}
            case "neg":
                flow = flow._replace(numbers=tuple(-x for x in operands[0].numbers))
            case name if name in _VIEWS:
                flow = operands[0]
            case name if name in _COMPARISONS:
                self._note_thresholds(*operands)
                self._note_thresholds(*operands[::-1])
        return [_fitted(flow, result) for result in op.results]

    def _note_indices(self, op: Operation, table: _Flow, indices: Sequence[_Flow]) -> None:
        for axis, index in zip(op.attributes["axes"], indices, strict=True):
            for origin in index.integers:
                self.indexed.setdefault(origin, set()).add(op.operands[0].shape[axis])
            if op.attributes["wrap"] and index.view_of in self._inputs:
                self.wrapping.add(str(index.view_of))
            is_weight = table.view_of is not None and table.view_of not in self._inputs
            if op.name == "gather" and axis == 0 and is_weight and index.view_of in self._inputs:
                self.tables.setdefault(str(index.view_of), []).append(str(table.view_of))

    def _note_non_finite(self, op: Operation, operands: Sequence[_Flow]) -> None:
        name = operands[0].view_of if op.name in _NON_FINITE_TESTS and op in self._own_ops else None
        if name and name in self._inputs and self._inputs[name].dtype in dtypes.FLOATS:
            self.non_finite.setdefault(name, {}).update(dict.fromkeys(_NON_FINITE_TESTS[op.name]))

    def _note_thresholds(self, varying: _Flow, constant: _Flow) -> None:
        if any(isinstance(origin, str) for origin in varying.origins):
            self.thresholds |= dict.fromkeys(x for x in constant.numbers if abs(x) != _END_OF_INT64)
        elif varying.origins:
            self.size_thresholds |= dict.fromkeys(int(x) for x in constant.numbers if x > 1)

    def _note_kinks(self, size: Dim) -> None:
        """The length of x[:100], and the outcome of n == 100, are written with max(n - 100, 0)."""
        for monomial in dims.terms(size):
            for atom in monomial:
                for operand in atom.operands:
                    self._note_kinks(operand)
                    terms = dims.terms(operand)
                    if atom.kind == "positive_part" and (constant := abs(terms.get((), 0))) > 1:
                        factors = {abs(factor) for each, factor in terms.items() if each}
                        self.size_thresholds |= dict.fromkeys(constant // factor for factor in sorted(factors))

    def _note_sizes(self, op: Operation, context: _Context, is_varying: bool) -> None:
        if context.is_certain:
            self.requirements |= dict.fromkeys(requirements(op))
        for result in op.results:
            depth: Shape = ()
            if op.name in ("matmul", "conv"):
                depth = op.operands[0].shape[-1:] if op.name == "matmul" else op.operands[1].shape[1:]
                weights = op.operands[1].type.size
                self._fixed_work += weights // 16 if isinstance(weights, int) else 0
            shape = (*context.repeats, *result.shape)
            for size in shape:
                if isinstance(size, SymDim) and size not in self.extents:
                    self.extents.add(size)
                    self._note_kinks(size)
            if not is_varying and isinstance(result.type.size, int):  # such as decoding a weight
                self._fixed_work += _OP_OVERHEAD + result.type.size // 16
            elif context.is_counted:
                self._shapes[shape, depth] += op.name not in ("broadcast", "reshape", "transpose", "slice")
                self._shapes[context.repeats, ()] += _OP_OVERHEAD


class _Context(NamedTuple):
    repeats: Shape = ()
    """The lengths of the loops around it."""
    is_certain: bool = True
    is_counted: bool = True


def _numbers(array: Array) -> tuple[float, ...]:
    numbers = array.astype(dtypes.FLOAT64).ravel().tolist() if array.size <= _FEW_NUMBERS else ()
    return tuple(filter(math.isfinite, numbers))


def _joined(flows: Iterable[_Flow]) -> _Flow:
    joined = _Flow()
    for flow in flows:
        joined = _Flow(
            joined.origins | flow.origins, joined.magnitudes | flow.magnitudes, joined.integers | flow.integers
        )
    return joined


def _fitted(flow: _Flow, result: Value) -> _Flow:
    if result.dtype in dtypes.INTEGERS:
        return flow
    return flow._replace(
        integers=frozenset(), magnitudes=frozenset() if result.dtype == dtypes.BOOL else flow.magnitudes
    )
