"""Sums of products of bytes and table lookups, in whichever instructions this CPU has for them."""

import os
import platform

import numpy as np
import pytest

from pirkit.backend.native import host_cpu
from pirkit.backend.native.compiler import kernel_assembly

LANES = host_cpu().vector_bytes // 4
DOT = "store({2}, i, dot(load(int32, LANES, {0}, i), load(int8, 4 * LANES, {1}, 4 * i), load(int32, LANES, {2}, i)))"
DOT = DOT.replace("4 * LANES", str(4 * LANES)).replace("LANES", str(LANES))


def test_every_pair_of_bytes_multiplies_exactly(run_kernel):
    rng = np.random.default_rng(0)
    pairs = np.concatenate([np.arange(1 << 16), rng.permutation(1 << 16)]).astype(np.uint16)
    unsigned, signed = pairs.astype(np.uint8), (pairs >> 8).astype(np.int8)
    totals = rng.integers(-(2**31), 2**31, len(pairs) // 4, np.int32)
    expected = totals + (unsigned.astype(np.int32) * signed).reshape(-1, 4).sum(1, np.int32)
    run_kernel(f"for i in range(0, {len(totals)}, {LANES}): {DOT.format('p0', 'p1', 'p2')}", unsigned, signed, totals)
    np.testing.assert_array_equal(totals, expected)


@pytest.mark.parametrize("size", [2, 4, 8, 16, 32])
def test_an_index_wraps_around_its_table(run_kernel, size):
    table, found = np.random.default_rng(size).random(size, np.float32), np.zeros(64, np.float32)
    indices = np.arange(-32, 32, dtype=np.int32) * 0x01000301
    run_kernel(f"store(p2, 0, lookup(float32, {size}, p0, load(int32, 64, p1, 0)))", table, indices, found)
    np.testing.assert_array_equal(found, table[indices % size])


@pytest.mark.skipif(platform.machine() != "aarch64" or "QEMU_CPU" not in os.environ, reason="needs a known Arm CPU")
def test_an_arm_cpu_is_recognised_and_its_instruction_used():
    expected = {"cortex-a72": set(), "neoverse-n1": {"udot"}, "max": {"usdot"}}[os.environ["QEMU_CPU"].split(",")[0]]
    source = f"def kernel(args, i, weights, totals):\n    {DOT.format('args', 'weights', 'totals')}"
    assert {"udot", "usdot"} & set(kernel_assembly(source).split()) == expected
