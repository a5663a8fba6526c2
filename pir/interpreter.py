"""The NumPy reference: what a program means."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pir import dims
from pir.attributes import map_dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import PirError
from pir.feed import bind_sizes, input_arrays
from pir.ir import Block, Operation, Value
from pir.primitive import PRIMITIVE_TABLE, requirements
from pir.primitives.control import bind_defined
from pir.program import Program

Observer = Callable[[Operation, Sequence[Array]], None]
Evaluate = Callable[[Sequence[Array]], Sequence[Array]]
Interceptor = Callable[[Operation, Sequence[Array], Evaluate], Sequence[Array]]
"""Runs a primitive, given its operands and the function that would compute its results from them."""


def run_observed(
    prog: Program, feed: Mapping[str, Any], observe: Observer | None, intercept: Interceptor | None = None
) -> dict[str, Array]:
    """`interpret`, showing `observe` the results of each op of the entry block. `intercept` runs every primitive."""
    types = {name: value.type for name, value in prog.inputs.items()}
    arrays = input_arrays(types, feed)
    sizes = bind_sizes(types, [array.shape for array in arrays])
    values = dict(zip(prog.inputs.values(), arrays, strict=True))
    state, key = prog.state, prog.random.argument
    with state.lock, np.errstate(all="ignore"):
        values |= {value: state[name] for name, value in {**prog.parameters, **prog.buffers}.items() if value.users}
        if key:
            values[key] = state.random_key()
        _run_ops(prog.entry, values, sizes, intercept, observe)
        outputs, updates = (
            {name: np.array(values[value], order="C") for name, value in named.items()}
            for named in (prog.outputs, prog.updates)
        )
        state.commit(updates, advance_random=key is not None)
    return outputs


def evaluate_primitive(op: Operation, arrays: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
    """The results of a primitive that has no regions. Its requirements are the caller's to check."""
    evaluate = PRIMITIVE_TABLE[op.name].evaluate
    assert evaluate is not None
    attributes = {
        name: value if name == "defines" else map_dims(lambda dim: dims.evaluate(dim, sizes), value)
        for name, value in op.attributes.items()
    }
    results = evaluate(*arrays, **attributes)
    return results if isinstance(results, list) else [np.asarray(results)]


def _run_ops(
    block: Block,
    values: dict[Value, Array],
    sizes: Sizes,
    intercept: Interceptor | None,
    observe: Observer | None = None,
) -> None:
    """Run the ops, dropping each array of this block after its last use."""
    ops = block.ops
    last_use = {value: op for op in (*ops, block.terminator) for value in (*op.results, *op.operands, *op.captures())}
    for op in ops:
        try:
            results = _run_op(op, values, sizes, intercept)
        except PirError as error:
            error.at(op.location)
            raise
        values.update(zip(op.results, results, strict=True))
        if observe:
            observe(op, results)
        for value in (*op.operands, *op.results):
            if value.block is block and last_use[value] is op:
                values.pop(value, None)


def _run_block(
    block: Block, outer: dict[Value, Array], sizes: Sizes, intercept: Interceptor | None, arguments: Sequence[Array]
) -> list[Array]:
    outer.update(zip(block.arguments, arguments, strict=True))
    _run_ops(block, outer, sizes, intercept)
    return [outer[result] for result in block.results]


def _run_op(op: Operation, values: dict[Value, Array], sizes: Sizes, intercept: Interceptor | None) -> Sequence[Array]:
    arrays = [values[operand] for operand in op.operands]
    if op.body:
        try:
            return _run_block(op.body.block, {}, sizes, intercept, arrays)
        except PirError as error:
            error.location = error.location.within(op.location, op.name)
            raise
    for requirement in requirements(op):
        requirement.check(sizes)

    def evaluate(operands: Sequence[Array]) -> Sequence[Array]:
        if execute := PRIMITIVE_TABLE[op.name].execute:
            regions = [functools.partial(_run_block, region, values, sizes, intercept) for region in op.regions]
            return execute(op, operands, regions, sizes)
        return evaluate_primitive(op, operands, sizes)

    results = intercept(op, arrays, evaluate) if intercept else evaluate(arrays)
    bind_defined(op, results, sizes)
    return results
