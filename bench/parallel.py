"""The training step of a 12-layer encoder on two one-thread ranks, against one.

`python -m bench.parallel` prints the time of each way to shard it, and the parameter memory that a rank holds.
With `--planned` it computes the bytes of a step on larger meshes instead, and starts no ranks.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.case import Case
from bench.harness.libraries import normal
from bench.harness.turns import median_seconds
from bench.recompute import BATCH, LAYERS, LENGTH, WIDTH, training_step

LEAST_SPEEDUP, MOST_MEMORY = 1.6, 0.6

_ONE, _DATA, _TENSOR = "one rank", "data parallel", "tensor parallel"
_GRIDS = {_ONE: (1, 1), _DATA: (2, 1), _TENSOR: (1, 2)}
_PLANNED_GRIDS = [(8, 1), (2, 4), (64, 1), (16, 4)]
_SHARDED_AXES = (1, 1, 1, 0, 1, 0)
"""Of a layer's matrices: queries, keys, values, attention's output, up and down."""


def sharded_step(data: int, model: int) -> Any:
    import pirkit as pk

    mesh = pk.ProcessMesh(np.arange(data * model).reshape(data, model), ["data", "model"])
    with training_step(recompute=False) as prog:
        pk.shard_tensor(prog.inputs["x"], mesh, [pk.Shard(0), pk.Replicate()])
        matrices = [weight for weight in prog.parameters.values() if weight.ndim == 2]
        for matrix, axis in zip(matrices, itertools.cycle(_SHARDED_AXES)):
            pk.shard_tensor(matrix, mesh, [pk.Replicate(), pk.Shard(axis)])
    return prog


class Ranks:
    """A job that takes a step when it is called. In between its ranks sleep, and they exit when this is dropped."""

    def __init__(self, variant: str, batch: int) -> None:
        count = int(np.prod(_GRIDS[variant]))
        mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        if mpiexec is None:
            raise SystemExit("mpiexec is missing; the bench extra installs it")
        self._connections: list[Connection] = []
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/ranks")
            listener.listen(count)
            listener.settimeout(1)
            rank = [sys.executable, "-m", "bench.parallel", "--batch", str(batch), "--serve", variant, address]
            self._job = subprocess.Popen(
                [mpiexec, "-n", str(count), *rank], cwd=Path(__file__).parents[1], stdin=subprocess.DEVNULL
            )
            while len(self._connections) < count:
                if self._job.poll() is not None:
                    raise RuntimeError(f"mpiexec ended with status {self._job.returncode}")
                with suppress(TimeoutError):
                    self._connections.append(Connection(listener.accept()[0].detach()))
        self.parameter_bytes = max(connection.recv() for connection in self._connections)

    def __call__(self) -> list[np.ndarray]:
        for connection in self._connections:
            connection.send(None)
        return [connection.recv() for connection in self._connections][:1]

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self._job.wait()


def _serve(variant: str, address: str, batch: int) -> None:
    import pirkit as pk

    prog = sharded_step(*_GRIDS[variant])
    step, feed = pk.compile(prog, threads=1), {"x": normal([batch, LENGTH, WIDTH], seed=0)}
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        connection = Connection(line.detach())
    connection.send(sum(prog.state.local(name).nbytes for name in prog.parameters))
    with suppress(EOFError, ConnectionError):
        while connection.recv() is None:
            connection.send(step(feed)["loss"])


def _print_measured(batch: int, rounds: int) -> None:
    jobs = {variant: Ranks(variant, batch) for variant in _GRIDS}
    losses: dict[str, list[Any]] = {variant: [] for variant in jobs}

    def step(variant: str) -> list[Any]:
        losses[variant] += jobs[variant]()
        return losses[variant]

    medians = median_seconds({variant: functools.partial(step, variant) for variant in jobs}, rounds)
    for of_variant in losses.values():
        np.testing.assert_allclose(of_variant, losses[_ONE], rtol=1e-5)
    print(f"{LAYERS} layers of width {WIDTH}, {batch} x {LENGTH} tokens, one thread a rank")
    print("| step | time | speed-up | parameters on a rank | of one rank's | target |")
    print("| --- |" + " ---: |" * 4 + " --- |")
    for variant, job in jobs.items():
        job.close()
        speedup, share = medians[_ONE] / medians[variant], job.parameter_bytes / jobs[_ONE].parameter_bytes
        target = {
            _DATA: f"speed-up of {LEAST_SPEEDUP}: {'met' if speedup >= LEAST_SPEEDUP else 'missed'}",
            _TENSOR: f"{MOST_MEMORY} of the memory: {'met' if share <= MOST_MEMORY else 'missed'}",
        }.get(variant, "")
        cells = [f"{medians[variant]:.3f} s", f"{speedup:.2f}x", _mib(job.parameter_bytes), f"{share:.2f}x", target]
        print(f"| {variant} | {' | '.join(cells)} |")


def _print_planned(batch: int) -> None:
    import pirkit as pk

    print(
        "| ranks | data × model | sequences | all-reduces | reduced along data | along model | sent by a rank | state |"
    )
    print("|" + " ---: |" * 8)
    for data, model in _PLANNED_GRIDS:
        plan = pk.sharding_plan(sharded_step(data, model), sizes={"batch": batch * data})
        along = [sum(c.nbytes for c in plan.collectives if name in c.dim_names) for name in ("data", "model")]
        sizes = map(_mib, [*along, sum(each.sent for each in plan.collectives), plan.state_bytes])
        cells = [data * model, f"{data} × {model}", batch * data, len(plan.collectives), *sizes]
        print(f"| {' | '.join(map(str, cells))} |")


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--planned", action="store_true", help="the batch is then that of each data-parallel group")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        _serve(*arguments.serve, arguments.batch)
    elif arguments.planned:
        _print_planned(arguments.batch)
    else:
        _print_measured(arguments.batch, arguments.rounds)


_SETUPS = {"pirkit": functools.partial(Ranks, _DATA, BATCH), _ONE: functools.partial(Ranks, _ONE, BATCH)}

CASES = [Case("12-layer encoder step on two one-thread ranks", "Sharding", _SETUPS, must_reach=LEAST_SPEEDUP)]

if __name__ == "__main__":
    main()
