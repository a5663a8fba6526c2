"""The iterables of a `for` statement whose length Python does not have, as loops over a counter."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dtypes, ops
from pir.dims import SymDim
from pir.errors import DTypeError
from pir.ops.operands import located
from pirkit.capture.runtime.frame import CountedLoop, Private
from pirkit.capture.runtime.numbers import Number, as_number
from pirkit.capture.runtime.session import Capture


def counted_range(capture: Capture, args: Sequence[Any]) -> CountedLoop | None:
    """`range(*args)`, if a bound has no value yet."""
    start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    traced = [bound for bound in (start, stop) if isinstance(bound, Tensor | SymDim)]
    if all(isinstance(bound, SymDim) and capture.can_fix(bound) for bound in traced):
        return None
    return CountedLoop(_bound(start), _bound(stop), range(0, 0, capture.real(step, "the step of a range")).step)


def counted_call(capture: Capture, function: Any, args: Sequence[Any]) -> CountedLoop | None:
    """`zip`, `enumerate` or `reversed` of tensors and ranges, if one of them has no length yet."""
    sources, first = (args[:1], args[1:]) if function is enumerate else (args, ())
    is_countable = (isinstance(x, CountedLoop | range) or (isinstance(x, Tensor) and x.ndim) for x in sources)
    if not all(is_countable) or not any(_is_open(capture, x) for x in sources):
        return None
    loops = [_from_zero(source) for source in sources]
    length, item = loops[0].stop, loops[0].item
    if function is zip:
        length = Number(functools.reduce(ops.minimum, (loop.stop for loop in loops)).value)
        return CountedLoop(0, length, 1, lambda position: tuple(loop.item(position) for loop in loops))
    if function is enumerate and [type(each) for each in first] in ([], [int]):
        return CountedLoop(0, length, 1, lambda position: (position + sum(first), item(position)))
    return CountedLoop(length - 1, -1, -1, item) if function is reversed and len(args) == 1 else None


def as_iterable(capture: Capture, loop: CountedLoop) -> Private:
    """The items for Python to take, at the cost of a graph break."""
    start, stop = capture.real((loop.start, loop.stop), "a loop")
    return Private(map(loop.item, range(start, stop, loop.step)))


def _bound(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value if isinstance(value, SymDim) else operator.index(value)
    if value.ndim or value.dtype in dtypes.FLOATS:
        raise located(DTypeError(f"a bound of a range must be an integer scalar, but is {value.type}"))
    return Number(value.astype(dtypes.INT64).value)


def _is_open(capture: Capture, source: Any) -> bool:
    if isinstance(source, Tensor):
        return isinstance(source.shape[0], SymDim) and not capture.can_fix(source.shape[0])
    return isinstance(source, CountedLoop)


def _from_zero(source: Tensor | range | CountedLoop) -> CountedLoop:
    """The same items, counted from 0 in steps of 1. The length is a Number, and negative if there are none."""
    if isinstance(source, Tensor):
        return CountedLoop(0, as_number(source.shape[0]), 1, source.__getitem__)
    start, stop, step, item = CountedLoop(source.start, source.stop, source.step) if type(source) is range else source
    start = as_number(start) if isinstance(start, SymDim) else start
    length = -((start - as_number(stop)) // step)
    return CountedLoop(0, length, 1, lambda position: item(start + position * step))
