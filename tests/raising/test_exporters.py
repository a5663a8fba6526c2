"""What PyTorch's two ONNX exporters and Paddle write."""

import warnings
import zipfile

import numpy as np
import pytest
import torch

import pirkit as pk
from tests.paddle_in.stored import ARCHIVE, assert_same, runs
from tests.raising.blocks import BLOCKS, WIDTH, Blocks
from tests.raising.raising import raised

NOT_BY_TORCHSCRIPT = {"rms_norm", "attention_grouped"}
FROM_OPSET_14 = {"attention", "attention_with_flags", "attention_causal", "attention_as_a_module"}
SAMPLE = ["rms_norm", "group_norm", "gelu_by_tanh", "rotary_embedding", "attention_causal", "attention_grouped"]


def export(path, names, opset, dynamo, is_dynamic):
    torch.manual_seed(0)
    module, example = Blocks(names).eval(), (torch.randn(2, 6, WIDTH), torch.arange(6) < torch.tensor([[6], [3]]))
    axes = {name: {0: "batch", 1: "length"} for name in ("x", "keep")} if is_dynamic else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            example,
            path,
            input_names=["x", "keep"],
            output_names=[f"y_{name}" for name in names],
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **{"dynamic_shapes" if dynamo else "dynamic_axes": axes},
        )
    return {"x": example[0].numpy(), "keep": example[1].numpy()}, [y.detach().numpy() for y in module(*example)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("opset", "dynamo", "is_dynamic", "names"),
    [
        (11, False, True, BLOCKS),
        (14, False, False, BLOCKS),
        (18, True, False, SAMPLE),
        *(slow(opset, False, is_dynamic, BLOCKS) for opset in range(11, 19) for is_dynamic in (False, True)),
        *(slow(18, True, is_dynamic, BLOCKS) for is_dynamic in (False, True)),
    ],
)
def test_each_block_is_one_op(opset, dynamo, is_dynamic, names, tmp_path):
    left_out = set() if dynamo else NOT_BY_TORCHSCRIPT | (FROM_OPSET_14 if opset < 14 else set())
    names = [name for name in names if name not in left_out]
    feed, expected = export(tmp_path / "blocks.onnx", names, opset, dynamo, is_dynamic)
    prog = pk.load(tmp_path / "blocks.onnx")
    raised(prog, feeds=[feed], tolerance=2e-3)
    results = pk.interpret(prog, feed)
    for name, wanted in zip(names, expected, strict=True):
        np.testing.assert_allclose(results[f"y_{name}"], wanted, atol=1e-4 * np.abs(wanted).max(), err_msg=name)
        ops = [op for op in pk.extract(prog, None, [f"y_{name}"]).walk() if op.name == BLOCKS[name]]
        assert len(ops) == 1, name
        assert ops[0].attributes.get("is_causal", False) == ("causal" in name), name
        assert "grouped" not in name or ops[0].operands[1].shape[1] == 2, name


def test_paddle(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith("spelt_out/")])
    prog = pk.load(tmp_path / "spelt_out" / "model.json")
    pk.to_composite(prog)
    assert [x.op.name for x in prog.outputs.values()] == (
        "layer_norm rms_norm gelu gelu silu swiglu hardswish mish softmax log_softmax rotary_embedding linear".split()  # noqa: SIM905
    )
    assert prog.op_counts()["attention"] == 1
    for feed, expected in runs(tmp_path / "spelt_out"):
        assert_same(pk.interpret(prog, feed), expected)
