"""What recomputing saves and costs in the training step of a 12-layer encoder.

`python -m bench.recompute` prints the planned peak of each variant beside its process's measured one.
"""

from __future__ import annotations

import argparse
import functools
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import normal, threads
from bench.harness.turns import median_seconds
from bench.harness.worker import process_memory

LAYERS, WIDTH, HEADS, LENGTH, BATCH = 12, 256, 4, 128, 16
MOST_MEMORY, MOST_TIME = 0.35, 1.4

_GROUP = "Recompute"
_PLAIN, _RECOMPUTE, _BUDGET = "plain", "pk.recompute", "memory_budget"


def training_step(recompute: bool) -> Any:
    import pirkit as pk

    def parameter(array: np.ndarray) -> pk.Tensor:
        return prog.parameter(f"p{len(prog.parameters)}", array.astype("float32"))

    def linear(x: pk.Tensor, width: int) -> pk.Tensor:
        weight = normal([int(x.shape[-1]), width], seed=len(prog.parameters)) * 0.02
        return pk.linear(x, parameter(weight), parameter(np.zeros(width)))

    def add_and_norm(x: pk.Tensor, branch: pk.Tensor) -> pk.Tensor:
        weight, bias = parameter(np.ones(WIDTH)), parameter(np.zeros(WIDTH))
        return pk.layer_norm(x + pk.dropout(branch, 0.1), [WIDTH], weight, bias)

    def layer(x: pk.Tensor) -> pk.Tensor:
        heads = [*x.shape[:2], HEADS, WIDTH // HEADS]
        q, k, v = (linear(x, WIDTH).reshape(heads).transpose(0, 2, 1, 3) for _ in range(3))
        mixed = pk.softmax(q @ k.transpose(0, 1, 3, 2) * (WIDTH // HEADS) ** -0.5) @ v
        x = add_and_norm(x, linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape), WIDTH))
        return add_and_norm(x, linear(pk.gelu(linear(x, 4 * WIDTH)), WIDTH))

    with pk.Program() as prog:
        x = hidden = prog.input("x", ["batch", LENGTH, WIDTH], "float32")
        for _ in range(LAYERS):
            hidden = pk.recompute(layer, hidden) if recompute else layer(hidden)
        loss = pk.mean((hidden - x) ** 2)
        pk.sgd(loss, prog.parameters, lr=1e-3)
        prog.output("loss", loss)
    return prog


def _feed(batch: int) -> dict[str, np.ndarray]:
    return {"x": normal([batch, LENGTH, WIDTH], seed=0)}


def _compiled(variant: str, batch: int) -> Any:
    import pirkit as pk

    prog = training_step(recompute=variant == _RECOMPUTE)
    executable = pk.compile(prog, threads=threads())
    if variant == _BUDGET:
        budget = int(MOST_MEMORY * executable.peak_bytes(_feed(batch)))
        executable = pk.compile(prog, threads=threads(), memory_budget=budget)
        executable.peak_bytes(_feed(batch))  # makes the choice
    return executable


def _setup(variant: str, batch: int = BATCH) -> Call:
    step, feed = _compiled(variant, batch), _feed(batch)
    return lambda: step(feed).values()


def _first_step(variant: str, batch: int) -> tuple[int, int, int]:
    """The planned peak, the part of it that grows with the batch, and the process's measured growth."""
    step, feed = _compiled(variant, batch), _feed(batch)
    planned = step.peak_bytes(feed)
    before = process_memory("VmRSS")
    step(feed)
    return planned, planned - step.peak_bytes(_feed(0)), process_memory("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", default=os.environ.get("OMP_NUM_THREADS", "2"))
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = arguments.threads
    variants = [_PLAIN, _RECOMPUTE, _BUDGET]
    # Timing goes first: it fills the kernel cache, so the compiler's own memory is not measured below.
    seconds = median_seconds({variant: _setup(variant, arguments.batch) for variant in variants}, arguments.rounds)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        memory = {variant: pool.submit(_first_step, variant, arguments.batch).result() for variant in variants}
    print(f"{LAYERS} layers of width {WIDTH}, {arguments.batch} x {LENGTH} tokens, {arguments.threads} threads")
    print("| step | planned peak | measured peak | activations | of plain | time | of plain |")
    print("| --- |" + " ---: |" * 6)
    for variant in variants:
        planned, activations, measured = (f"{size / 2**20:.0f} MiB" for size in memory[variant])
        share, slowdown = memory[variant][1] / memory[_PLAIN][1], seconds[variant] / seconds[_PLAIN]
        cells = [planned, measured, activations, f"{share:.0%}", f"{seconds[variant]:.3f} s", f"{slowdown:.2f}x"]
        print(f"| {variant} | {' | '.join(cells)} |")


_SETUPS = {"pirkit": functools.partial(_setup, _RECOMPUTE), "no recompute": functools.partial(_setup, _PLAIN)}

CASES = [
    Case("12-layer encoder step under recompute, time", _GROUP, _SETUPS, must_reach=1 / MOST_TIME),
    Case(
        "12-layer encoder step under recompute, peak memory",
        _GROUP,
        _SETUPS,
        must_reach=1 / MOST_MEMORY,
        measure="peak memory",
        primed=True,
    ),
]

if __name__ == "__main__":
    main()
