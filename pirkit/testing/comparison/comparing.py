"""Running both models, and finding the first value in which they differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pir import PirError, dtypes
from pir.dims import Sizes, SymDim
from pir.dtypes import Array
from pir.errors import ArgumentError, DTypeError
from pir.feed import bind_sizes, input_arrays
from pir.types import TensorType
from pirkit.formats.dynamic_dims import dynamic_dims, sizes_by_symbol
from pirkit.testing.comparison.inputs import candidate_feeds
from pirkit.testing.comparison.report import Comparison, Difference, Divergence, comparable, difference
from pirkit.testing.comparison.runners import INTERPRETER, Model, Probe, RunError
from pirkit.testing.comparison.sizes import sizes_to_try

_Arrays = dict[str, Array]


def compare_models(
    source: Model,
    other: Model,
    feed: Mapping[str, Any] | None = None,
    shape: Mapping[str, int] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run both models on `feed`, or on generated inputs whose dynamic dims are partly given by `shape`."""
    if source.constants:
        source.program  # noqa: B018  (reading it checks them)
    if missing := [name for name in other.inputs if name not in source.inputs and name not in source.constants]:
        raise ArgumentError(f"{other.path} has the input {missing[0]!r}, which {source.path} lacks")
    if feed is None:
        feed, expected = _generated_run(source, other, shape or {})
    else:
        feed = {name: array for name, array in feed.items() if name not in source.constants}
        feed = dict(zip(source.inputs, input_arrays(source.inputs, feed), strict=True))
        bind_sizes(source.inputs, [array.shape for array in feed.values()])
        expected = source.run(feed)
    other_feed = {
        name: _fitted({**feed, **source.constants}[name], name, wanted) for name, wanted in other.inputs.items()
    }
    try:
        given, absent = other.run(other_feed), f"{other.path.name} has no such output"
    except PirError as error:
        given, absent = {}, " ".join(str(error).split())
    outputs = [
        difference(name, array, given[name], tolerance) if name in given else Difference(name, False, problem=absent)
        for name, array in expected.items()
    ]
    if not outputs:
        raise ArgumentError(f"{source.path} has no tensor outputs to compare")
    notes = list(dict.fromkeys(source.notes + other.notes))
    notes += [
        f"{name} has no finite value, so it shows little; try --input" for name in expected if _is_blank(expected[name])
    ]
    divergence = None
    if given and not all(output.ok for output in outputs):
        divergence = _first_divergence(source, feed, other, other_feed, tolerance)
        notes += [] if divergence else ["no inner value that the models are known to share differs"]
        if source.program and source.program.random.argument and source.runner != INTERPRETER:
            notes.append("the source draws random numbers, which differ between runtimes, so it cannot be matched")
    inputs = {name: repr(TensorType(array.dtype, array.shape)) for name, array in feed.items()}
    return Comparison(source.runner, other.runner, inputs, outputs, divergence, notes)


def _is_blank(array: Array) -> bool:
    return not np.isfinite(array.astype(np.float64)).any()


def _fitted(array: Array, name: str, wanted: TensorType) -> Array:
    """The input as the second model takes it, which may have been narrowed."""
    converted = dtypes.convert(array, wanted.dtype)
    if not comparable(array, converted) or (array.dtype not in dtypes.FLOATS and (converted != array).any()):
        raise DTypeError(
            f"the input {name!r} is {array.dtype} in one model, and does not fit the other's {wanted.dtype}"
        )
    return converted


def _generated_run(source: Model, other: Model, shape: Mapping[str, int]) -> tuple[_Arrays, _Arrays]:
    """Inputs on which the source runs, with as few NaNs as possible, and its outputs."""
    prog = source.program
    inputs = {name: value.type for name, value in prog.inputs.items()} if prog else source.inputs
    symbols = list(dynamic_dims(inputs.values()).values())
    fixed = _fixed_sizes(inputs, other.inputs, shape)
    failure: PirError | None = None
    for sizes in sizes_to_try(prog, symbols, fixed):
        runs = []
        for feed in candidate_feeds(prog, inputs, sizes):
            try:
                outputs = source.run(feed)
            except NotImplementedError:
                raise
            except PirError as error:
                failure = failure or error
                continue
            nans = sum(int(np.count_nonzero(x != x)) for x in outputs.values())
            if not nans:
                return feed, outputs
            runs.append((nans, feed, outputs))
        if runs:
            return min(runs, key=lambda run: run[0])[1:]
    raise RunError(f"found no inputs on which {source.path} runs; give some with --input. {failure}")


def _fixed_sizes(inputs: Mapping[str, TensorType], others: Mapping[str, TensorType], shape: Mapping[str, int]) -> Sizes:
    """Those that the user gave, and those that the second model has fixed."""
    given = sizes_by_symbol(shape, inputs.values())
    pairs = (
        pair
        for name in others.keys() & inputs.keys()
        for pair in zip(inputs[name].shape, others[name].shape, strict=False)
    )
    fixed = {dim: size for dim, size in pairs if isinstance(dim, SymDim) and dim.name and isinstance(size, int)}
    for symbol, size in given.items():
        if fixed.get(symbol, size) != size:
            raise ArgumentError(f"{symbol.name} cannot be {size}: the second model has fixed it at {fixed[symbol]}")
    return fixed | given


def _first_divergence(
    source: Model, feed: _Arrays, other: Model, other_feed: _Arrays, tolerance: float | None
) -> Divergence | None:
    try:
        expected, given = source.probe(feed), other.probe(other_feed)
    except Exception:  # a runtime may refuse to return some inner value; the outputs' verdict stands
        return None
    by_key: defaultdict[str, list[Probe]] = defaultdict(list)
    for probe in given.probes:
        for key in filter(None, probe.keys):
            by_key[key].append(probe)
    for probe in expected.probes:
        twins = [twin for key in probe.keys for twin in by_key[key] if comparable(probe.array, twin.array)]
        differences = [difference("its value", probe.array, twin.array, tolerance) for twin in twins]
        if differences and not any(each.ok for each in differences):
            chains = given.rules.get(twins[-1].keys[0], [])
            chains = chains if any(chains) else expected.rules.get(probe.keys[0], [])
            return Divergence(probe.keys[0], _longest(chains) or _own_rules(source, probe.keys[0]), differences[-1])
    return None


def _longest(chains: list[tuple[str, ...]]) -> list[str]:
    """The distinct chains that no other one continues."""
    distinct = [chain for chain in dict.fromkeys(chains) if chain]
    ends = [a for a in distinct if not any(b != a and b[: len(a)] == a for b in distinct)]
    return [" > ".join(chain) for chain in ends]


def _own_rules(source: Model, node: str) -> list[str]:
    """The composites that a source node imports as."""
    ops = source.program.walk() if source.program else ()
    return list({op.name: None for op in ops if op.body and op.location.source == node})
