"""A backend of your own in fifteen ops: describe it, let pirkit legalise a model for it, and run what comes out.

    pirkit lower model.onnx -o model.pir --keep softmax --shape batch_size=1,sequence_length=16
    python examples/own_backend.py model.pir

With no argument it builds a small transformer block. It never imports onnx.
"""

import sys

import numpy as np

import pirkit as pk


def softmax(x, **_):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


# The hardware. Each kernel takes an op's operands and attributes.
KERNELS = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "maximum": np.maximum,
    "matmul": np.matmul,
    "softmax": softmax,
    "cast": lambda x, dtype: x.astype(dtype),
    "reduce_sum": lambda x, axes: x.sum(axes),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "gather": lambda x, index, axes, **_: np.take(x, index, axes[0]),
    "slice": lambda x, starts, sizes, **_: x[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))],
}

# Its limits.
TARGET = pk.Target(
    dict.fromkeys(KERNELS, True)
    | {
        "matmul": lambda op: all(x.ndim == 3 for x in op.operands),
        "softmax": lambda op: op.attributes["axis"] in (-1, op.result.ndim - 1),
        "gather": lambda op: len(op.operands) == 2 and op.attributes["batch"] == 0,
        "slice": lambda op: set(op.attributes["steps"]) == {1},
    },
    dtypes=["float32", "int32"],
    max_rank=4,
    static_shapes=True,
)


def run(prog, feed):
    values = {value: feed[name] for name, value in prog.inputs.items()}
    for op in prog.walk():
        operands = [values[x] for x in op.operands]
        values[op.result] = (
            op.attributes["value"] if op.name == "constant" else KERNELS[op.name](*operands, **op.attributes)
        )
    return {name: values[value] for name, value in prog.outputs.items()}


def small_block(rng):
    with pk.Program() as prog:
        table = prog.parameter("table", rng.standard_normal((100, 16), "float32"))
        x = pk.layer_norm(table[prog.input("input_ids", [2, 8], "int64")], [16])
        heads = x.reshape(2, 8, 4, 4).transpose([0, 2, 1, 3])
        mixed = pk.softmax(heads @ heads.transpose([0, 1, 3, 2])) @ heads
        prog.output("y", pk.gelu(mixed.transpose([0, 2, 1, 3]).reshape(2, 8, 16) - x))
    return prog


def main(path=None):
    rng = np.random.default_rng(0)
    prog = pk.load(path) if path else small_block(rng)
    feed = {name: rng.integers(0, 100 if name == "input_ids" else 2, x.shape) for name, x in prog.inputs.items()}
    expected = pk.interpret(prog, feed)

    print(pk.legalize(prog, TARGET, allow_approximate=True, freeze=True))  # it has no erf
    for name, given in run(prog, {name: array.astype("int32") for name, array in feed.items()}).items():
        error = np.abs(given - expected[name]).max() / np.abs(expected[name]).max()
        print(f"{name}: relative error {error:.1e}")
        assert error < 1e-4
    assert "onnx" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
