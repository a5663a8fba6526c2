"""Programs that grow in different directions, and every pass over them.

`python -m tests.faults.large_programs 25000 100000` prints the CPU time of each pass for each op, and the peak memory.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import pirkit as pk


def deep(prog, x, ops):
    for _ in range(ops // 6):
        x = pk.relu(pk.tanh(x) * x) + x.T.T
    return [x]


def many_weights(prog, x, ops):
    for number in range(ops // 3):
        weight = prog.parameter(f"w{number}", np.full((4, 4), number, "float32"))
        x = pk.tanh(x @ weight)
        prog.update(weight, -weight)
    return [x]


def many_outputs(prog, x, ops):
    return [x * float(number) for number in range(ops // 3)]


def many_operands(prog, x, ops):
    parts = [pk.relu(x * float(number % 3)) for number in range(ops // 4)]
    return [pk.concatenate(parts, 1), pk.add_n(parts)]


def many_results(prog, x, ops):
    return [sum(part * part for part in pk.split(pk.tile(x, [1, ops // 8]), ops // 8, 1))]


def many_regions(prog, x, ops):
    flag = x.sum() > 0
    for _ in range(ops // 6):
        x = pk.cond(flag, pk.tanh, pk.negative, x)
        x, _ = pk.scan(lambda carry, _: (pk.sin(carry), None), x, None, length=2)
    return [x]


def one_long_loop(prog, x, ops):
    weights = [prog.parameter(f"w{number}", np.full((4, 4), number, "float32")) for number in range(ops // 2)]

    def body(carry, _):
        for weight in weights:
            carry = pk.tanh(carry @ weight)
        return carry, None

    return [pk.scan(body, x, None, length=2)[0]]


def many_writes(prog, x, ops):
    table = x.sum(0) * pk.ones([6, 4])
    for number in range(ops // 4):
        table[number % 6] = pk.tanh(table[(number + 1) % 6])
    return [table]


def many_sizes(prog, x, ops):
    return [sum(x[x > float(number)].sum() for number in range(ops // 12))]


SHAPES = [deep, many_weights, many_outputs, many_operands, many_results, many_regions, one_long_loop, many_writes]
SHAPES += [many_sizes]


def stages(shape, ops, folder):
    """Does one stage after another, and yields its name and the program once it is done."""
    with pk.Program() as prog:
        x = prog.input("x", ["n", 4], "float32")
        ys = shape(prog, x, ops)
        for number, y in enumerate(ys):
            prog.output(f"y{number}", y)
        yield "build", prog
        for number, gradient in enumerate(pk.grad(ys, [x, *prog.parameters.values()])):
            prog.output(f"gradient{number}", gradient)
    yield "grad", prog
    prog = prog.clone()
    yield "clone", prog
    for edit in (pk.to_prim, pk.verify, pk.prune, pk.simplify):
        edit(prog)
        yield edit.__name__, prog
    text = str(prog)
    yield "print", prog
    pk.parse(text)
    yield "parse", prog
    pk.save(prog, Path(folder, "large.pir"))
    yield "save", prog
    pk.load(Path(folder, "large.pir"))
    yield "load", prog
    pk.interpret(prog, {"x": np.ones((2, 4), "float32")})
    yield "interpret", prog
    pk.save(prog, Path(folder, "large.onnx"))
    yield "export", prog


def _measure(shape, ops):
    with tempfile.TemporaryDirectory() as folder:
        # Gradients and lowering add ops, so a small trial tells what to ask for; a little more, to be sure.
        ops = ops * 250 // max(prog.op_counts().total() for _, prog in stages(shape, 240, folder))
        memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        seconds, largest = {}, 0
        for stage, prog in stages(shape, ops, folder):
            seconds[stage] = time.process_time() - start
            largest, start = max(largest, prog.op_counts().total()), time.process_time()
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / largest
    times = ", ".join(f"{stage} {spent / largest * 1e6:.0f}" for stage, spent in seconds.items())
    print(f"{shape.__name__}, up to {largest:,} ops. For each op {peak:.1f} KiB, and in µs: {times}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", type=int, nargs="+")
    parser.add_argument("--shapes", nargs="+", choices=[shape.__name__ for shape in SHAPES])
    arguments = parser.parse_args()
    for shape in SHAPES:
        for ops in arguments.ops * (not arguments.shapes or shape.__name__ in arguments.shapes):
            process = multiprocessing.get_context("fork").Process(target=_measure, args=(shape, ops))
            process.start()  # each has its own peak
            process.join()
