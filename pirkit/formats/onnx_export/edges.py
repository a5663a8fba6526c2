"""What ONNX needs at the edges of its graphs: checks of assumptions, a new random key, and a node for each output."""

from __future__ import annotations

import numpy as np

from passes.legalize.walk import Walk
from passes.pruning import holds_assumption
from pir import Block, Operation, Tensor, Value, dtypes, insert_before, scope
from pir.dims import Dim
from pir.errors import Location, UnsupportedError
from pir.ops import constant, where
from pir.types import TensorType
from pirkit.formats.exporting import emitted, shape_flags, violation_of
from pirkit.formats.exporting.sizes import SIZE_TYPE, size, sizes
from pirkit.formats.onnx_export.nodes import NODE, Node, converts, node, target
from pirkit.formats.onnx_foreign import is_opaque
from prim_rules.rewrites.logic import AS_FLAG
from prim_rules.rewrites.registry import replaced_op

DRAW_A_KEY = np.array(0xD1B54A32D192ED03, np.uint64)
"""The default of the key, which stands for "not fed". It is a number that nobody would choose for one."""
KEY_SOURCE = "the random key"
_MUST_FAIL = "the file must fail where this does not hold: "

# Ops that only an export has. Errors show these names.
_ASSERTION = "the check of an assumption"
_GATE = "an output that waits for a check"
_FRESH_KEY = "a new random key"
_COPY = "an output that repeats another value"


def guard_assumptions(block: Block) -> None:
    """Make each block's results depend on the checks of its assumptions, so that no runtime skips those."""
    checks: list[tuple[Value, Location, str]] = []
    violations: set[Dim] = {0}
    for op in block.ops:
        if holds_assumption(op):
            op = _with_token(op)
            checks.append((op.results[0], op.location, _MUST_FAIL + "an assumption inside a branch or loop"))
        for region in op.regions:
            guard_assumptions(region)
        if (violation := violation_of(op)) not in violations:
            violations.add(violation)
            checks.append(_asserted(op, block, violation))
    passed = None
    with insert_before(block.terminator):
        for one, location, hint in checks:
            with scope.at_location(location):
                passed = one if passed is None else _gated(passed, one, hint)
        if passed is not None:
            if all(map(is_opaque, block.results)):
                raise UnsupportedError(
                    f"{checks[-1][2]}, but no output is a tensor of numbers that could wait for that"
                )
            with scope.at_location(Location("the outputs")):
                block.results = [x if is_opaque(x) else _gated(x, passed, checks[-1][2]) for x in block.results]


def _asserted(op: Operation, block: Block, violation: Dim) -> tuple[Value, Location, str]:
    message, flags = op.attributes["message"], shape_flags(violation)
    hint = _MUST_FAIL + message + (f"; or decide that with shape= or --shape {flags}" if flags else "")
    location = Location(op.location.source or message, op.location.rules)
    with insert_before(block.terminator), scope.at_location(location):
        (one,) = emitted(_ASSERTION, [], [SIZE_TYPE], violation=violation, message=message, hint=hint)
    return one.value, location, hint


def _gated(x: Value, one: Value, hint: str) -> Value:
    return emitted(_GATE, [Tensor(x), Tensor(one)], [x.type], hint=hint)[0].value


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
            kind, name = names[position] if block is prog.entry else ("", "")
            if not is_own and not (kind == "output" and arguments.get(name) is value):
                location = source.op.location if source.op else Location(name and f"the output {name}")
                with insert_before(block.terminator), scope.at_location(location):
                    (copy,) = emitted(_COPY, [Tensor(value)], [value.type])
                block.terminator.splice_operand(position, copy.value)
                assert copy.value.op is not None
                walk.legalize(copy.value.op)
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


@converts(_COPY)
def _as_constant(x: Tensor) -> Tensor | None:
    """The model's output may be an initializer, though not every backend expects that. A subgraph's may not."""
    if x.value.op is None or x.value.op.name != "constant":
        return None
    data = x.value.op.attributes["value"]
    return constant(data) if replaced_op().block is target().prelude.entry else node("Constant", value=data)
