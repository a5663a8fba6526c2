"""What ONNX needs at the edges of its graphs: checks of assumptions, a new random key, and a node for each output."""

from __future__ import annotations

import numpy as np

from passes.legalize.walk import Walk
from passes.pruning import holds_assumption
from pir import Block, Operation, Program, Tensor, Value, dtypes, insert_before, scope
from pir.dims import Dim
from pir.errors import Location
from pir.ops import constant, where
from pir.requirement import Requirement
from pir.types import TensorType
from pirkit.formats.exporting import emitted, shape_flags, violation_of
from pirkit.formats.onnx_export.nodes import NODE, Node, converts, node, target
from pirkit.formats.onnx_export.sizes import SIZE_TYPE, size, sizes
from prim_rules.rewrites.logic import AS_FLAG

DRAW_A_KEY = np.array(0xD1B54A32D192ED03, np.uint64)
"""The default of the key, which stands for "not fed". It is a number that nobody would choose for one."""
KEY_SOURCE = "the random key"

# Ops that only an export has. Errors show these names.
_ASSERTION = "the check of an assumption"
_GATE = "an output that waits for a check"
_FRESH_KEY = "a new random key"
_COPY = "an output that repeats another value"


def guard_assumptions(prog: Program) -> None:
    """Make each block's results depend on the checks of its assumptions, so that no runtime skips those."""
    _guard(prog.entry)


def _guard(block: Block) -> None:
    violations: dict[Dim, tuple[Operation, Requirement]] = {}
    passed: Tensor | None = None
    hint = "the file must fail where an assumption inside a branch or loop does not hold"
    for op in block.ops:
        if holds_assumption(op):
            op = _with_token(op)
            with insert_before(block.terminator), scope.at_location(op.location):
                passed = _both(passed, Tensor(op.results[0]), hint)
        for region in op.regions:
            _guard(region)
        if (violation := violation_of(op)) != 0:
            violations.setdefault(violation, (op, Requirement(**op.attributes)))
    with insert_before(block.terminator):
        for violation, (op, assumption) in violations.items():
            flags = shape_flags(violation)
            hint = f"the file must fail where this does not hold: {assumption.message}"
            hint += f"; or settle that with --shape {flags}" if flags else ""
            with scope.at_location(Location(op.location.source or assumption.message, op.location.rules)):
                (one,) = emitted(
                    _ASSERTION, [], [SIZE_TYPE], violation=violation, message=assumption.message, hint=hint
                )
                passed = _both(passed, one, hint)
        if passed is not None:
            with scope.at_location(Location("the outputs")):
                block.results = [
                    emitted(_GATE, [Tensor(x), passed], [x.type], hint=hint)[0].value for x in block.results
                ]


def _both(passed: Tensor | None, one: Tensor, hint: str) -> Tensor:
    return one if passed is None else emitted(_GATE, [passed, one], [SIZE_TYPE], hint=hint)[0]


def _with_token(op: Operation) -> Operation:
    """The branch or loop, with a first result of [1] for the outputs to wait for, in case they read no other."""
    assert op.block is not None
    with insert_before(op):
        one = constant([1]).value
    operands, attributes = list(op.operands), dict(op.attributes)
    if op.name == "cond":
        for branch in op.regions:
            branch.results = [one, *branch.results]
    else:
        operands.insert(0, one)
        for region in op.regions:
            region.arguments.insert(0, Value(one.type, block=region))
        body = op.regions[-1]
        body.results = [body.arguments[0], *body.results]
        if op.name == "scan":
            attributes["carried"] += 1
    regions, op.regions = op.regions, ()
    types = [one.type, *(result.type for result in op.results)]
    wider = op.block.insert(Operation(op.name, operands, types, attributes, regions, op.location), op)
    wider.adopt(dict(zip(wider.results[1:], op.results, strict=True)))
    op.erase()
    return wider


def _failing(op_type: str, operand: Dim, message: str) -> Tensor:
    """ONNX has no assertion. This gives [1] or, by the standard, an error, in which a runtime names the node."""
    return node(op_type, constant([1]), size(operand), like=Node(op_type, (), (0,), f"assumption: {message}"))


converts(_ASSERTION)(lambda *, violation, message, hint: _failing("Gather", violation, message))
converts(_ASSERTION)(lambda *, violation, message, hint: _failing("Reshape", violation + 1, message))


@converts(_GATE)
def _times_one(x: Tensor, one: Tensor, hint: str) -> Tensor:
    factor = (one if x.ndim else one.reshape(())).astype(x.dtype)
    return x & factor if x.dtype == dtypes.BOOL else x * factor


converts(_GATE)(lambda x, one, hint: node("Expand", x, one) if x.ndim else None)
converts(_GATE)(lambda x, one, hint: node("Reshape", x, (one - 1) * constant([1] * x.ndim)) if x.ndim else None)
converts(_GATE)(lambda x, one, hint: node("Tile", x, one * constant([1] * x.ndim)) if x.ndim else None)


def draw_key(walk: Walk) -> None:
    """Let a run that is not fed a key draw one, if the target or its host can."""
    prog = walk.progress.prog
    if (key := prog.random.argument) is None or not key.users:
        return
    with insert_before(target().prelude.end()), scope.at_location(Location(KEY_SOURCE)):
        (fresh,) = emitted(_FRESH_KEY, [Tensor(key)], [key.type])
    key.replace_uses(fresh)
    assert fresh.value.op is not None
    if all(each.attempt(fresh.value.op, True) for each in filter(None, (walk.legalizer, walk.host))):
        fresh.value.op.replace_with(key)


@converts(_FRESH_KEY)
def _fed_or_drawn(fed: Tensor) -> Tensor:
    def drawn(bits: int) -> Tensor:
        number, bound = TensorType(dtypes.FLOAT32, (1,)), 2.0**bits
        if target().has("RandomUniform"):
            return node("RandomUniform", shape=(1,), high=bound, gives=number).astype(fed.dtype)
        return node("RandomUniformLike", constant([0.0]), high=bound, gives=number).astype(fed.dtype)

    # A float32 has 24 random bits.
    return where(fed == constant(DRAW_A_KEY), (drawn(24) + drawn(48)).reshape(()), fed)


def before_no_ops(value: Value) -> Value:
    """The casts that remain in a legal program do nothing in the target's dtypes, and are not written."""
    while value.op and value.op.name in ("cast", AS_FLAG):
        value = value.op.operands[0]
    return value


def give_results_nodes(walk: Walk) -> None:
    """Each output of a graph must come from a node of its own in it, unless it is an input under its own name."""
    prog = walk.progress.prog
    arguments = {**prog.inputs, **prog.parameters, **prog.buffers}
    names = prog.result_names()
    for block in prog.blocks:
        returned: set[Value] = set()
        for position, value in enumerate(block.results):
            source = before_no_ops(value)
            is_own = source.op and NODE in source.op.attributes and source.block is block and source not in returned
            if not is_own and not (
                block is prog.entry and names[position][0] == "output" and arguments.get(names[position][1]) is value
            ):
                where_from = (
                    source.op.location
                    if source.op
                    else Location(f"the output {names[position][1]}" if block is prog.entry else "")
                )
                with insert_before(block.terminator), scope.at_location(where_from):
                    (copy,) = emitted(_COPY, [Tensor(value)], [value.type])
                block.terminator.splice_operand(position, copy.value)
                assert copy.value.op is not None
                walk.settle(copy.value.op)
            returned.add(before_no_ops(block.results[position]))


converts(_COPY)(lambda x: node("Identity", x))
converts(_COPY)(lambda x: node("Concat", x, axis=0) if x.ndim else None)
converts(_COPY)(lambda x: node("Transpose", x, perm=tuple(range(x.ndim)) or None))
converts(_COPY)(lambda x: node("Reshape", x, sizes([0] * x.ndim)))
converts(_COPY)(lambda x: node("Mul", x, constant(1, x.dtype)))
converts(_COPY)(lambda x: node("Add", x, constant(-0.0, x.dtype)))
converts(_COPY)(lambda x: node("Sub", x, constant(0, x.dtype)))
converts(_COPY)(lambda x: node("Max", x, x))
converts(_COPY)(lambda x: node("And", x, x))
