"""The routine behind sorting and top-k: it lists the positions of a row's least keys, in order and in linear time.

When few are wanted, a bound leaves few *candidates*. These are ranked by counting, or by a radix sort if they are many.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from pir import dtypes
from pir.dtypes import DType
from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.codegen.writer import routine_head
from pirkit.backend.loops.ir import Select
from pirkit.backend.native import Cpu

_DIGITS = Select.DIGITS
_COUNTED_VECTORS = 8  # of candidates: counting takes quadratic time


class Arguments(NamedTuple):
    """The routine overwrites the keys. It fills `result` with `count` positions."""

    keys: Any
    length: Any
    count: Any
    result: Any
    room: Any


@cache
def routine_source(dtype: DType, cpu: Cpu) -> str:
    lanes = cpu.vector_bytes // dtype.itemsize
    return f"""{routine_head(Arguments._fields)}
    count = min(count, length)
    if count < 1:
        return
    places = room + {8 * _DIGITS}
    other_places = places + 8 * length
    other_keys = other_places + 8 * length
    nothing = splat(const({dtype_name(dtype)}, 0), {lanes})
    groups = (2 * count + {lanes - 1}) // {lanes} * {lanes}
    found = length
    if length > {_COUNTED_VECTORS * lanes} and 2 * groups <= length:
{_bound(dtype, lanes)}
{_candidates(dtype, lanes)}
    else:
        for i in range(0, length, {lanes}):
            store(places, i, lane_ids({lanes}) + i, first_lanes(length - i, {lanes}))
    if found <= {_COUNTED_VECTORS * lanes}:
{_ranks_by_counting(dtype, lanes)}
    else:
{_radix_sort(dtype)}
    for i in range(0, count, {lanes}):
        live = first_lanes(count - i, {lanes})
        store(result, i, load(int64, {lanes}, places, i, live), live)
"""


def _bound(dtype: DType, lanes: int) -> str:
    """Deal the keys into groups. At least `count` keys do not exceed the count-th least of the groups' minima.

    That one is found bit by bit, from the sign down.
    """
    name, bits = dtype_name(dtype), 8 * dtype.itemsize
    return f"""\
        for i in range(0, groups, {lanes}):
            store(other_keys, i, load({name}, {lanes}, keys, i))
        for first in range(groups, length - groups + 1, groups):
            for i in range(0, groups, {lanes}):
                least = min(load({name}, {lanes}, other_keys, i), load({name}, {lanes}, keys, first + i))
                store(other_keys, i, least)
        bound = const({name}, {dtypes.lowest(dtype) + 1}) - const({name}, 1)
        for bit in range({bits - 1}, -1, -1):
            trial = bound + const({name}, 1 << bit)
            below = nothing
            for i in range(0, groups, {lanes}):
                below += cast(load({name}, {lanes}, other_keys, i) < trial, {name})
            bound = select(integer(reduce_add(below)) < count, trial, bound)"""


def _candidates(dtype: DType, lanes: int) -> str:
    """They move to the front of the row. Once there are enough, a key that ties with the bound comes too late."""
    name = dtype_name(dtype)
    return f"""\
        found = 0
        for i in range(0, length, {lanes}):
            if i + {lanes} <= length:
                some = load({name}, {lanes}, keys, i)
                chosen = lane_bits(some <= bound)
            else:
                live = first_lanes(length - i, {lanes})
                some = load({name}, {lanes}, keys, i, live)
                chosen = lane_bits((some <= bound) & live)
            if chosen:
                if found >= count:
                    chosen &= lane_bits(some < bound)
                while chosen:
                    place = i + trailing_zeros(chosen)
                    store(keys, found, load({name}, 1, keys, place))
                    set_word(places, found, place)
                    found += 1
                    chosen &= chosen - 1"""


def _ranks_by_counting(dtype: DType, lanes: int) -> str:
    """A key's rank is the number of keys that are less, or equal and earlier."""
    name = dtype_name(dtype)
    return f"""\
        for i in range(0, found, {lanes}):
            live = first_lanes(found - i, {lanes})
            some = load({name}, {lanes}, keys, i, live)
            stop = min(i + {lanes}, found)
            ranks = nothing
            for j in range(i):
                ranks += cast(load({name}, 1, keys, j) <= some, {name})
            later = cast(lane_ids({lanes}), {name})
            for j in range(i, stop):
                key = load({name}, 1, keys, j)
                ranks += cast((key < some) | ((key == some) & (later > nothing)), {name})
                later -= const({name}, 1)
            for j in range(stop, found):
                ranks += cast(load({name}, 1, keys, j) < some, {name})
            store(other_keys, i, ranks, live)
        for i in range(found):
            set_word(other_places, integer(load({name}, 1, other_keys, i)), word(places, i))
        places = other_places"""


def _radix_sort(dtype: DType) -> str:
    """A byte at a time, from the least. One in which all keys agree takes no pass."""
    name, bits = dtype_name(dtype), 8 * dtype.itemsize
    return f"""\
        differing = 0
        for i in range(found):
            differing |= integer(load({name}, 1, keys, i) ^ load({name}, 1, keys, 0))
        for byte in range({dtype.itemsize}):
            if differing >> 8 * byte & {_DIGITS - 1}:
                sign = {_DIGITS // 2} if byte == {bits // 8 - 1} else 0
                for digit in range(0, {_DIGITS}, 8):
                    store(room, digit, splat(const(int64, 0), 8))
                for i in range(found):
                    digit = integer(load(uint8, 1, keys, i * {dtype.itemsize} + byte))
                    set_word(room, digit, word(room, digit) + 1)
                start = 0
                for digit in range({_DIGITS}):
                    size = word(room, digit ^ sign)
                    set_word(room, digit ^ sign, start)
                    start += size
                for i in range(found):
                    digit = integer(load(uint8, 1, keys, i * {dtype.itemsize} + byte))
                    place = word(room, digit)
                    set_word(room, digit, place + 1)
                    store(other_keys, place, load({name}, 1, keys, i))
                    set_word(other_places, place, word(places, i))
                spare = keys
                keys = other_keys
                other_keys = spare
                spare = places
                places = other_places
                other_places = spare"""
