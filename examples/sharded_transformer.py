"""Train the transformer of train_transformer.py on several ranks. Only the marks are new.

mpiexec -n 2 python examples/sharded_transformer.py --data 2
mpiexec -n 4 python examples/sharded_transformer.py --data 2 --model 2
python examples/sharded_transformer.py --data 8 --model 4 --plan
"""

from __future__ import annotations

import argparse
import os

import numpy as np
from train_transformer import batch, training_step

import pirkit as pk

COLUMNS = (".q.weight", ".k.weight", ".v.weight", ".up.weight")
ROWS = (".out.weight", ".down.weight")


def sharded_step(data: int, model: int) -> pk.Program:
    """The batch is split `data` ways, and the heads and hidden units `model` ways. The rest follows from that."""
    mesh = pk.ProcessMesh(np.arange(data * model).reshape(data, model), ["data", "model"])
    with training_step() as prog:
        pk.shard_tensor(prog.inputs["tokens"], mesh, [pk.Shard(0), pk.Replicate()])
        for name, weight in prog.parameters.items():
            if name.endswith(COLUMNS + ROWS):
                pk.shard_tensor(weight, mesh, [pk.Replicate(), pk.Shard(1 if name.endswith(COLUMNS) else 0)])
    return prog


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=int, default=2, help="how many ranks share out the batch")
    parser.add_argument("--model", type=int, default=1, help="how many ranks share out each layer")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plan", action="store_true", help="print the plan, and train nothing")
    arguments = parser.parse_args()
    prog = sharded_step(arguments.data, arguments.model)
    if arguments.plan:
        print(pk.sharding_plan(prog, sizes={"batch": 32}))
        return
    step = pk.compile(prog)
    is_first_rank = os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")) == "0"
    for number in range(arguments.steps):
        loss = step(batch(number))["loss"]
        if is_first_rank and (number % 25 == 0 or number == arguments.steps - 1):
            print(f"step {number:4}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
