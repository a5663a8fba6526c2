"""A pass of your own: turn x * sigmoid(x), wherever it stands, into one silu op."""

import sys

import numpy as np

import pirkit as pk


def recognise_silu(prog):
    """Return how many products were replaced. The sigmoids that nothing else uses are left to `prune`."""
    replaced = 0
    for op in prog.walk():
        if op.name != "mul":
            continue
        for x, gate in (op.operands, op.operands[::-1]):
            if gate.op and gate.op.name == "sigmoid" and gate.op.operands[0] is x:
                with pk.insert_before(op):
                    op.replace_with(pk.silu(x))
                replaced += 1
                break
    return replaced


def main():
    with pk.Program() as prog:
        x = prog.input("x", ["batch", 4], "float32")
        prog.output("y", pk.cond(x.sum() > 0, lambda: x * pk.sigmoid(x), lambda: pk.sigmoid(x) * (x + 1)))

    feed = {"x": np.linspace(-1, 2, 8, dtype="float32").reshape(2, 4)}
    before = pk.interpret(prog, feed)["y"]
    replaced, _ = pk.PassManager([recognise_silu, pk.prune], print_to=sys.stdout).run(prog)
    np.testing.assert_allclose(pk.interpret(prog, feed)["y"], before, rtol=1e-6)
    print(f"replaced {replaced} product; the results are the same")


if __name__ == "__main__":
    main()
