"""Random programs, with gradients and updates, and random placements on some of their values."""

import numpy as np

import pirkit as pk
from pir import dtypes
from tests.sharding.random_programs import Generator


def random_case(seed, mesh):
    """A marked program, the same without marks, and a feed."""
    generator = Generator(seed, moves=7)
    prog, rng = generator.program, np.random.default_rng(seed)
    with prog:
        last = generator.tensors[-1]
        prog.output("last", last)
        if seed % 3 == 0:
            prog.output("dropped", pk.dropout(last, 0.5))
        if seed % 2 and "while" not in prog.op_counts():
            sources = {n: x for n, x in {**prog.inputs, **prog.parameters}.items() if x.dtype in dtypes.FLOATS}
            for (name, x), gradient in zip(sources.items(), pk.grad(last, sources), strict=True):
                if name in prog.parameters:
                    prog.update(x, pk.Tensor(x) - gradient)
                else:
                    prog.output(f"d{name}", gradient)
    plain = prog.clone()
    first = generator.tensors[0].value
    with prog:
        for argument in {**prog.inputs, **prog.parameters}.values():
            if argument is first or rng.random() < 0.4:
                pk.shard_tensor(argument, mesh, random_placements(rng, argument, mesh))
    for op in prog.walk():
        if op.operands and op.name != "custom_vjp" and rng.random() < 0.08:
            position = int(rng.integers(len(op.operands)))
            with pk.insert_before(op):
                x = op.operands[position]
                op.set_operand(position, pk.reshard(x, mesh, random_placements(rng, x, mesh)))
    return prog, plain, generator.feed


def random_placements(rng, x, mesh):
    options = [pk.Replicate(), pk.Partial(), *[pk.Shard(axis) for axis in range(x.ndim)] * 3]
    return [options[rng.integers(len(options))] for _ in mesh.shape]
