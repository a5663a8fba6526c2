"""Seeded random programs, with dynamic sizes down to 0, in random targets and opsets."""

import numpy as np
import pytest

import pirkit as pk
from pirkit.formats.onnx_export.gaps import TargetError
from tests.onnx_out.exporting import assert_exports

CORE = ["Add", "Mul", "Div", "Cast", "Shape", "Reshape", "Concat", "Gather", "Less", "Exp"]
OPTIONAL = [
    "Sub", "Neg", "Max", "Min", "Abs", "Relu", "Clip", "Where", "Equal", "Greater", "Not", "And", "Or", "Tanh",
    "Sigmoid", "Transpose", "Slice", "Pad", "Expand", "Tile", "ConstantOfShape", "Range", "Squeeze", "Unsqueeze",
    "MatMul", "CumSum", "ReduceSum", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND", "GatherElements",
    "Mod", "Identity",
]  # fmt: skip


def written(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def steps(rng):
    bound = int(rng.integers(-3, 4))
    window = slice(*(rng.choice([None, -2, 1, 3]) for _ in range(2)), int(rng.choice([1, 1, 2, -1, -2])))
    return [
        lambda x: x + x.sum(-1, keepdim=True).astype(x.dtype),
        lambda x: pk.maximum(x, bound) - abs(x),
        lambda x: pk.where(x >= x[..., ::-1], x, bound),
        lambda x: x.astype("int32") // 2 % 3,
        lambda x: (x > bound).astype("float32") * 3 - 1,
        lambda x: x.T,
        lambda x: x[window],
        lambda x: x[..., window, None],
        lambda x: written(x, window, bound),
        lambda x: written(x, (..., window), x[..., window] * 2),
        lambda x: pk.concatenate([x, x * 2], -1),
        lambda x: x.reshape([x.size]),
        lambda x: pk.broadcast_to(x[None], [2, *x.shape]),
        lambda x: pk.pad(x, [1, 2] * x.ndim, value=bound),
        lambda x: pk.cumsum(x, 0),
        lambda x: x + pk.arange(x.shape[-1]).astype(x.dtype),
        lambda x: pk.maximum(x.max(0, keepdim=True), -9),
        lambda x: x.reshape([1, x.size]) @ pk.ones([x.size, 2], x.dtype),
        lambda x: pk.grad((x[window] * x[window]).sum(), [x])[0] if x.dtype.kind == "f" else x,
    ]


def check(seed):
    """False if the target that the seed picks is too small for its program."""
    rng = np.random.default_rng(seed)
    with pk.Program() as prog:
        x = prog.input("x", ["n", "m"] if seed % 4 else [3, 4], "float32")
        for position in range(4):
            choices = steps(rng)
            x = choices[rng.integers(len(choices))](x)
            prog.output(f"y{position}", x)
    shapes = [(3, 4), (1, 1), (5, 2), (0, 3), (2, 0)] if seed % 4 else [(3, 4)]
    target = CORE + [op_type for op_type in OPTIONAL if rng.random() < 0.7] if seed % 2 else None
    feeds = [{"x": rng.integers(-4, 5, shape).astype(np.float32)} for shape in shapes]
    try:
        assert_exports(prog, *feeds, target=target, opset=int(rng.choice([14, 18, 21])))
    except TargetError:
        assert target is not None
        return False
    return True


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 2000), marks=pytest.mark.slow)], ids=str)
def test_the_export_agrees_with_the_interpreter(seeds):
    assert np.mean([check(seed) for seed in seeds]) > 0.8
