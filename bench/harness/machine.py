"""This machine's limits, measured without pirkit's kernels: the peak FMA rate and the memory bandwidth."""

from __future__ import annotations

import ctypes
import functools
import platform
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

from bench.harness.libraries import threads
from pirkit.backend.native.cpu import host_cpu, target_machine

_TRIES = 5
_FMA_TRIES = 100  # every share rests on this one figure, so it must outlast a busy spell
_CHAINS = 12  # enough to hide an FMA's latency, and few enough for 16 registers
_FMA_ITERATIONS = 10_000_000
_BYTES_A_TRY = 1 << 28


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.machine()}, {8 * host_cpu().vector_bytes}-bit vectors"


def least_time(flops: int, bytes_moved: int) -> tuple[float, str]:
    """The seconds that this work takes at the machine's limit, and which limit that is."""
    return max((flops / peak_flops(), "FMA"), (bytes_moved and bytes_moved / bandwidth(bytes_moved), "memory"))


@functools.cache
def peak_flops() -> float:
    """Float32 operations a second, on all threads, from a loop of nothing but multiply-adds."""
    cpu = host_cpu()
    lanes = cpu.vector_bytes // 4
    machine = target_machine(cpu.triple, cpu.name, cpu.features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_fma_loop(lanes)), machine)
    engine.finalize_object()
    spin = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(engine.get_function_address("spin"))
    cells = [np.zeros(lanes, np.float32) for _ in range(threads())]
    seconds = _best_time([functools.partial(spin, _FMA_ITERATIONS, cell.ctypes.data) for cell in cells], _FMA_TRIES)
    return 2 * lanes * _CHAINS * _FMA_ITERATIONS * threads() / seconds


def _fma_loop(lanes: int) -> str:
    vector = f"<{lanes} x float>"
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    chains = range(_CHAINS)
    # Volatile accesses keep LLVM from merging the chains or dropping them.
    lines = [
        f"declare {fma}({vector}, {vector}, {vector})",
        "define void @spin(i64 %count, ptr %cell) {",
        "entry:",
        *(f"%{name} = load volatile {vector}, ptr %cell, align 4" for name in ("x", *(f"start{i}" for i in chains))),
        "br label %loop",
        "loop:",
        "%left = phi i64 [%count, %entry], [%fewer, %loop]",
        *(f"%old{i} = phi {vector} [%start{i}, %entry], [%new{i}, %loop]" for i in chains),
        *(f"%new{i} = call {fma}({vector} %x, {vector} %x, {vector} %old{i})" for i in chains),
        "%fewer = sub i64 %left, 1",
        "%done = icmp eq i64 %fewer, 0",
        "br i1 %done, label %exit, label %loop",
        "exit:",
        *(f"store volatile {vector} %new{i}, ptr %cell, align 4" for i in chains),
        "ret void",
        "}",
    ]
    return "\n".join(lines)


@functools.cache
def bandwidth(working_set: int) -> float:
    """Bytes a second, on all threads, over this many bytes: a small case is held to the speed of the CPU's caches."""
    parts = [np.ones((2, max(working_set // threads() // 16, 1)), np.int64) for _ in range(threads())]
    moved = sum(part.nbytes for part in parts)
    passes = max(1, _BYTES_A_TRY // moved)
    seconds = min(_best_time([functools.partial(loop, *part, passes) for part in parts]) for loop in (_read, _copy))
    return moved * passes / seconds


@numba.njit(nogil=True)
def _read(first: np.ndarray, second: np.ndarray, passes: int) -> int:
    total = 0
    for salt in range(passes):
        for i in range(first.size):
            total += first[i] ^ second[i] ^ salt
    return total


@numba.njit(nogil=True)
def _copy(source: np.ndarray, destination: np.ndarray, passes: int) -> None:
    for salt in range(passes):
        for i in range(source.size):
            destination[i] = source[i] ^ salt


def _best_time(jobs: Sequence[Callable[[], Any]], tries: int = _TRIES) -> float:
    """The least time for all jobs to run at once, each on a thread of its own."""
    times = []
    with ThreadPoolExecutor(len(jobs)) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            for running in [pool.submit(job) for job in jobs]:
                running.result()
            times.append(time.perf_counter() - start)
    return min(times)
