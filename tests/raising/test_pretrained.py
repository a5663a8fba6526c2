"""Published models, lowered to a target that has their large ops."""

import json
from pathlib import Path

import pytest

from pirkit.cli import main
from tests import pretrained

pytestmark = pytest.mark.models

TARGET = Path(__file__).parents[2] / "examples" / "transformer_target.txt"
LARGE = ("LayerNormalization", "RMSNormalization", "Gelu", "Swish", "Relu", "Attention", "RotaryEmbedding")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("minilm", {"LayerNormalization": 13, "Gelu": 6, "Attention": 6}),
        slow("distilgpt2", {"LayerNormalization": 13, "Gelu": 6, "Attention": 6}),
        slow("t5", {"RMSNormalization": 32, "Relu": 12, "Attention": 18}),
        slow("vit", {"LayerNormalization": 25, "Gelu": 12, "Attention": 12}),
        slow("smollm", {"RMSNormalization": 61, "Swish": 30, "Attention": 30, "RotaryEmbedding": 60}),
    ],
)
def test_each_large_op_is_one_node(name, expected, tmp_path, capsys):
    source, output = getattr(pretrained, name)(), tmp_path / "raised.onnx"
    status = main(["lower", str(source), "-o", str(output), "--target", str(TARGET), "--check", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report.get("verdict")) == (0, "agree"), report
    assert {op_type: count for op_type, count in report["op_counts"].items() if op_type in LARGE} == expected
    output.unlink()
