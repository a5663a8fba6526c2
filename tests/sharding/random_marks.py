"""The fuzzer's programs, with random placements on some of their values."""

import random

import pirkit as pk
from tests.fuzz.checks import Case
from tests.fuzz.moves import NAMES
from tests.fuzz.recipes import random_recipe

# Gradients are what brings unsummed values, and writes to parts of a shard.
_MOVES = NAMES + ["gradient"] * 12


def random_case(seed, mesh):
    """A case of the fuzzer, and a marked copy of its program."""
    case, rng = Case(random_recipe(seed, _MOVES)._replace(exact=True)), random.Random(seed)
    with case.program.clone() as prog:
        arguments = [*prog.inputs.values(), *prog.parameters.values(), *prog.buffers.values()]
        surely = rng.choice([x for x in arguments if x.users] or arguments)
        for x in arguments:
            if x is surely or rng.random() < 0.5:
                pk.shard_tensor(x, mesh, _random_placements(rng, x, mesh))
    for op in prog.walk():
        if op.operands and op.name != "custom_vjp" and rng.random() < 0.08:
            position = rng.randrange(len(op.operands))
            with pk.insert_before(op):
                x = op.operands[position]
                op.set_operand(position, pk.reshard(x, mesh, _random_placements(rng, x, mesh)))
    return case, prog


def _random_placements(rng, x, mesh):
    options = [pk.Replicate(), pk.Partial(), *[pk.Shard(axis) for axis in range(x.ndim)] * 3]
    return rng.choices(options, k=mesh.ndim)
