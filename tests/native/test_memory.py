"""Masked accesses touch nothing that they should not, and a bad index is reported."""

import ctypes
import mmap

import numpy as np
import pytest


def at_end_of_memory(values):
    """A copy of `values` followed by a page that may not be touched."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), ctypes.c_size_t(page), 0) == 0
    copy = memory[page - values.nbytes : page].view(values.dtype)
    copy[:] = values
    return copy


@pytest.mark.parametrize("dtype", ["bool_", "int8", "float16", "float32", "uint64"])
def test_dead_lanes_touch_no_memory_and_load_zero(run_kernel, dtype):
    values = np.array([1, 0, 3, 4, 5]).astype(getattr(np, dtype))
    source, stored, scattered = (at_end_of_memory(x) for x in (values, values[::-1], values[::-1]))
    loaded = np.ones(18, values.dtype)
    body = f"""
        live = first_lanes(word(p4, 0), 8)
        dead = first_lanes(word(p4, 1), 8)
        v = load({dtype}, 8, p0, 0, live)
        store(p1, 0, v, live)
        scatter(p2, lane_ids(8), v, live)
        store(p3, 0, v)
        store(p3, 8, gather({dtype}, p0, cast(lane_ids(8), int32), live))
        store(p3, 16, load({dtype}, 1, p0, 5, dead))
        store(p3, 17, gather({dtype}, p0, const(int64, 4), live))
        store(p1, 5, load({dtype}, 8, p0, 5, end < 0), end < 0)
        scatter(p1, 5, const({dtype}, 1), dead)
        prefetch(p0, 64)
    """
    run_kernel(body, source, stored, scattered, loaded, np.array([5, 0]))
    np.testing.assert_array_equal([stored, scattered], [values, values])
    np.testing.assert_array_equal(loaded, [*values, 0, 0, 0] * 2 + [0, values[4]])


@pytest.mark.parametrize("lanes", [1, 16, 64])
def test_first_lanes(run_kernel, lanes):
    counts = np.array([-(2**63), -(2**32) + 3, -1, 0, 1, 15, 16, 63, 64, 65, 2**32, 2**63 - 1])
    masks = np.zeros((len(counts), lanes), bool)
    run_kernel(f"for i in range(12):\n    store(p1, i * {lanes}, first_lanes(word(p0, i), {lanes}))", counts, masks)
    np.testing.assert_array_equal(masks, np.arange(lanes) < counts[:, None])


def test_no_alignment_is_assumed_and_later_lanes_win(run_kernel):
    values = np.zeros(65, np.uint8)[1:].view(np.float32)
    values[:] = np.arange(16)
    out = np.zeros(2, np.float32)
    run_kernel("v = load(float32, 16, p0, 0)\nstore(p0, 0, -v)\nscatter(p1, lane_ids(16) % 2, v)", values, out)
    assert values.tolist() == [-i for i in range(16)]
    assert out.tolist() == [14, 15]


@pytest.mark.parametrize(
    ("wrap", "indices", "size", "outcome"),
    [
        (True, [0, -1, -5, 99], 5, [0, 4, 0, 0]),
        (True, [0, -6, 7, 0], 5, -6),
        (True, [0, 0, 5, 0], 5, 5),
        (True, [-(2**63), 0, 0, 0], 5, -(2**63)),
        (True, [0, 0, 0, 0], 0, 0),
        (False, [4, 3, 0, -1], 5, [4, 3, 0, 0]),
        (False, [4, -1, 0, 0], 5, -1),
    ],
)
def test_checked_index(run_kernel, wrap, indices, size, outcome):
    out = np.full(4, -7)
    body = f"store(p2, 0, checked_index(args, load(int64, 4, p0, 0), word(p1, 0), {wrap}, first_lanes(3, 4)))"
    fault = run_kernel(body, np.array(indices), np.array([size]), out)
    if isinstance(outcome, list):
        assert (fault, out.tolist()) == (None, outcome)
    else:
        assert (fault, out.tolist()) == ((0, outcome, size), [-7] * 4)
