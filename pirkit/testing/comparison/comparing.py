"""Running both models on the same inputs, and comparing their outputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pir import PirError, dtypes
from pir.dims import Sizes, SymDim
from pir.dtypes import Array
from pir.errors import ArgumentError, DTypeError
from pir.feed import bind_sizes, input_arrays
from pir.text.listing import readable
from pir.types import TensorType
from pirkit.formats.dynamic_dims import sizes_by_symbol
from pirkit.testing.comparison.divergence import first_divergence
from pirkit.testing.comparison.inputs import candidate_feeds
from pirkit.testing.comparison.model import INTERPRETER, Model
from pirkit.testing.comparison.report import Comparison, Difference, comparable, difference
from pirkit.testing.comparison.session import RunError
from pirkit.testing.comparison.sizes import sizes_to_try

_Arrays = dict[str, Array]


def compare_models(
    source: Model, other: Model, feed: Mapping[str, Array] | None, shape: Mapping[str, int], tolerance: float | None
) -> Comparison:
    """Run both models on `feed`, or on generated inputs whose dynamic dims are partly given by `shape`."""
    if missing := [name for name in other.inputs if name not in source.inputs and name not in source.constants]:
        raise ArgumentError(f"{other.path} has the input {missing[0]!r}, which {source.path} lacks")
    feed, expected = _generated_run(source, other, shape) if feed is None else _given_run(source, other, feed)
    if not expected:
        raise ArgumentError(f"{source.path} has no output of a type that pirkit can compare")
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
    notes = list(dict.fromkeys(source.notes + other.notes))
    blank = [name for name, array in expected.items() if _is_blank(array)]
    notes += [f"{readable(name)} has no finite value, so it shows little; try --input" for name in blank]
    notes += [f"only {other.path.name} has the output {readable(name)}" for name in given if name not in expected]
    divergence = None
    if given and not all(output.ok for output in outputs):
        divergence = first_divergence(source, feed, other, other_feed, tolerance)
        notes += [] if divergence else ["no inner value that the models are known to share differs"]
        if source.runner != INTERPRETER and (prog := source.readable_program()) and prog.random.argument:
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


def _given_run(source: Model, other: Model, given: Mapping[str, Array]) -> tuple[_Arrays, _Arrays]:
    """The given inputs, checked and in the source's dtypes, and its outputs."""
    if twice := [name for name in given if name in source.constants]:
        raise ArgumentError(f"{twice[0]!r} is given by both --input and --constants; leave it out of one")
    arrays = input_arrays(source.inputs, given)
    sizes = bind_sizes(source.inputs, [array.shape for array in arrays])
    _with_fixed_sizes(sizes, source.inputs, other.inputs)  # or a wrong input would look like a wrong model
    feed = dict(zip(source.inputs, arrays, strict=True))
    return feed, source.run(feed)


def _generated_run(source: Model, other: Model, shape: Mapping[str, int]) -> tuple[_Arrays, _Arrays]:
    """Inputs on which the source runs, with as few NaNs as possible, and its outputs."""
    prog = source.readable_program()
    inputs = {name: value.type for name, value in prog.inputs.items()} if prog else source.inputs
    fixed = _with_fixed_sizes(sizes_by_symbol(shape, inputs.values()), inputs, other.inputs)
    failure: PirError | None = None
    for sizes in sizes_to_try(prog, inputs, fixed):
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


def _with_fixed_sizes(given: Sizes, inputs: Mapping[str, TensorType], others: Mapping[str, TensorType]) -> Sizes:
    """The sizes that the user gave, and those that the second model has fixed. Raises if they conflict."""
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
