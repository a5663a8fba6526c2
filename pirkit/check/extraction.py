"""Cutting out the part of a program that lies between named tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from passes.pruning import holds_assumption
from pir import Operation, Program, Tensor, Value, dims
from pir.attributes import nested_items
from pir.copying import Copier
from pir.dims import Dim, SymDim
from pir.errors import ArgumentError, did_you_mean
from pir.ops.operands import with_shape
from pir.program import check_program
from pir.tensor_names import inner_names, numbered_values

_FAR = 2**12 * 3**3 * 5**2 * 7
"""A size that every usual stride divides."""
_SAMPLES = 64


def extract(prog: Program, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> Program:
    """A new program that computes the tensors `outputs` from the tensors `inputs`, with the weights that it needs.

    The names are those of the ONNX model that `prog` was read from, or `%12` as in its text. Without `inputs` it takes
    the program's own, so far as it needs them; without `outputs` it returns the program's own.
    """
    check_program(prog, "extract")
    returned = named_values(prog, prog.outputs if outputs is None else outputs)
    if not returned:
        raise ArgumentError("extract needs at least one output")
    given = {} if inputs is None else named_values(prog, inputs)
    if len(set(given.values())) < len(given):
        first, second = next(pair for pair in itertools.combinations(given, 2) if given[pair[0]] is given[pair[1]])
        raise ArgumentError(f"the inputs {first!r} and {second!r} are one tensor; give only one of them")
    ops, reached = _ops_between(prog, set(given.values()), returned.values())
    needed = {name: x for name, x in prog.inputs.items() if x in reached and x not in given.values()}
    if needed and inputs is not None:
        raise ArgumentError(f"the outputs also depend on {', '.join(map(repr, needed))}; add to the inputs")
    mentioned = {dim for op in ops for dim in _dims_in(op)} | {d for x in returned.values() for d in _symbolic(x)}
    inner = {symbol for op in ops for each in _with_inner_ops(op) for symbol in each.defines}
    if inputs is None:
        lacking = {s for dim in mentioned for s in dim.symbols}.difference(*map(_symbolic, needed.values()))
        given = {name: x for name, x in prog.inputs.items() if name in needed or lacking & x.type.symbols}
    sizes, shapes = _sizes_from(given)
    for dim in sorted(mentioned, key=str):
        if not dim.symbols & inner and not _follows(dim, given, shapes, sizes):
            holder = next((name for name, x in prog.inputs.items() if dim.symbols & x.type.symbols), None)
            remedy = f"add {holder!r} to the inputs, or fix the size" if holder else "cut where it is known"
            raise ArgumentError(f"the part needs the size {dim}, which the shapes of its inputs do not tell; {remedy}")
    told = {symbol for x in given.values() for symbol in x.type.symbols}
    checks = [op for op in prog.entry if op.name == "require" and op.mentioned_symbols() <= told]
    checks = [op for op in checks if all(_follows(dim, given, shapes, sizes) for dim in _dims_in(op))]
    part, copier = Program(prog.seed), Copier(sizes=sizes)
    with part:
        for name, x in given.items():
            declared = part.input(name, shapes[name], x.dtype)
            copier.values[x] = with_shape(declared, [dims.substitute(d, sizes) for d in x.shape], repr(name)).value
    for role, table in (("parameter", prog.parameters), ("buffer", prog.buffers)):
        for name, x in table.items():
            if x in reached and x not in copier.values:
                weight = part.declare(role, name, x.type, prog.state[name], name not in prog.frozen)  # type: ignore[arg-type]
                copier.values[x] = weight.value
                part.feedable |= prog.feedable & {name}
    copy_ops(prog, [*checks, *ops], copier, part)
    for name, x in returned.items():
        part.output(name, Tensor(copier.values[x]))
    known = inner_names(prog).items()
    part.tensor_names = {name: copy for name, x in known if x and (copy := copier.values.get(x)) and copy.op}
    return part


def copy_ops(prog: Program, ops: Sequence[Operation], copier: Copier, part: Program) -> None:
    """Add ops of `prog` to `part`, which draws the random numbers that they would draw next."""
    key = prog.random.argument
    if key and any(key in (*op.operands, *op.captures()) for op in ops):
        copier.values[key], part.random.sites = part.random.key(), prog.random.sites
        part.state.restart_random(prog.seed, prog.state.step)
    for op in ops:
        copier.op(op, part.entry)


def named_values(prog: Program, names: Iterable[str]) -> dict[str, Value]:
    """The values that a user means by these names."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    known: dict[str, Value | None] = {f"%{number}": x for number, x in numbered_values(prog).items()}
    known |= {**inner_names(prog), **prog.parameters, **prog.buffers, **prog.inputs, **prog.outputs}
    found = {}
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"a tensor is given by its name, not by a {type(name).__name__}")
        if name not in known:
            raise ArgumentError(f"the model has no tensor {name!r}{did_you_mean(name, known)}")
        if (value := known[name]) is None:
            raise ArgumentError(
                f"the program no longer has the tensor {name!r}: it was a sequence, was folded into a size, or a pass "
                "removed it. `pirkit extract` cuts the ONNX file itself"
            )
        found[name] = value
    return found


def used_symbols(op: Operation) -> set[SymDim]:
    """The sizes that an op needs to be told."""
    defined = {symbol for each in _with_inner_ops(op) for symbol in each.defines}
    return {symbol for dim in _dims_in(op) for symbol in dim.symbols} - defined


def _with_inner_ops(op: Operation) -> list[Operation]:
    return [op, *(inner for region in op.regions for inner in region.walk())]


def _symbolic(value: Value) -> set[SymDim]:
    return {dim for dim in value.shape if isinstance(dim, SymDim)}


def _dims_in(op: Operation) -> set[SymDim]:
    ops = _with_inner_ops(op)
    found = {dim for each in ops for x in (*each.operands, *each.results) for dim in _symbolic(x)}
    return found | {x for each in ops for x in nested_items(tuple(each.attributes.values())) if isinstance(x, SymDim)}


def _ops_between(prog: Program, given: set[Value], returned: Iterable[Value]) -> tuple[list[Operation], set[Value]]:
    """The ops that `returned` needs, for their results or the sizes that they find, and the values they use."""
    told = {symbol for x in given for symbol in x.type.symbols}
    reached, ops = set(returned), []
    sizes = {symbol for x in reached for symbol in x.type.symbols}
    for op in reversed(prog.entry.ops):
        is_needed = any(x in reached and x not in given for x in op.results) or (sizes - told).intersection(op.defines)
        if is_needed or (not given and not any(x.users for x in op.results) and holds_assumption(op)):
            if given.intersection(op.results):
                raise ArgumentError(f"cannot take one result of {op.name} as an input and compute another; give both")
            ops.append(op)
            reached.update(op.operands, op.captures())
            sizes |= used_symbols(op)
    return ops[::-1], reached


def _sizes_from(given: Mapping[str, Value]) -> tuple[dict[SymDim, Dim], dict[str, list[Dim]]]:
    """The program's symbols in terms of the new inputs' sizes, and those inputs' shapes.

    An input's dim must be a number or a symbol, so a formula such as (h + 1) // 2 gets a symbol, and is solved for h.
    """
    kept = {dim for x in given.values() for dim in _symbolic(x) if dim.name and not dims.is_fresh(dim)}
    sizes: dict[SymDim, Dim] = {}
    renamed: dict[Dim, Dim] = {}
    for name, x in given.items():
        for axis, dim in enumerate(x.shape):
            if isinstance(dim, SymDim) and dim not in kept and dim not in renamed:
                new = renamed[dim] = dims.symbol(f"{name.lstrip('%$')}_{axis}")
                unknown = sorted(dim.symbols - kept - sizes.keys(), key=str)
                sizes |= dict.fromkeys(unknown[1:], 1)
                if unknown:
                    sizes[unknown[0]] = _solved(dims.substitute(dim, sizes), unknown[0], new)
    return sizes, {name: [renamed.get(dim, dim) for dim in x.shape] for name, x in given.items()}


def _solved(dim: Dim, symbol: SymDim, size: SymDim) -> Dim:
    """A value of `symbol` at which `dim` is `size`, for the formulas that products and strides give."""
    factor, rest = dims.long_divide(dim, symbol)
    if symbol not in dims.symbols(factor) | dims.symbols(rest):
        return (size - rest) // factor if factor != 0 else size
    if dims.symbols(dim) != {symbol}:
        return size
    near, far = (dims.evaluate(dim, {symbol: n * _FAR}) for n in (1, 2))
    return _FAR + (size - near) * _FAR // (far - near) if far > near else size


def _follows(
    dim: SymDim, given: Mapping[str, Value], shapes: Mapping[str, Sequence[Dim]], sizes: Mapping[SymDim, Dim]
) -> bool:
    """Whether `dim` keeps its value when it is worked out from the inputs' shapes, at a sample of sizes."""
    told = {symbol for x in given.values() for symbol in x.type.symbols}
    if not dim.symbols <= told:
        return False
    if dim.symbols.isdisjoint(sizes):
        return True
    rng, rewritten = np.random.default_rng(0), dims.substitute(dim, sizes)
    for _ in range(_SAMPLES):
        old = {symbol: int(rng.integers(64, 1024)) for symbol in sorted(told, key=str)}
        pairs = (pair for name, x in given.items() for pair in zip(shapes[name], x.shape, strict=True))
        new = {declared: dims.evaluate(was, old) for declared, was in pairs if isinstance(declared, SymDim)}
        if dims.evaluate(rewritten, new) != dims.evaluate(dim, old):
            return False
    return True
