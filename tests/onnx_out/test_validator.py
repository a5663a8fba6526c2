"""The validator that other tests lean on finds each kind of broken limit."""

import onnx
import onnx.parser
import pytest

from tests.onnx_out.validator import assert_within_limits, broken_limits

MODEL = """
<ir_version: 10, opset_import: ["": 18, "own": 1]>
g (float[n, 2, 4] x, float[2, 2, 1] w) => (float[n, 8] y) <int64[2] shape = {0, 8}> {
    c = Conv <dilations = [2]> (x, w)
    s = own.part (c)
    y = Reshape (s, shape)
}
<domain: "own", opset_import: ["": 18]>
part (a) => (b) { b = Softmax <axis = 1> (a) }
"""
OPS = 'ops = ["Conv", "Softmax", "Reshape"]\n'


@pytest.fixture
def files(tmp_path):
    def write(target):
        onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
        (tmp_path / "target.toml").write_text(target)
        return tmp_path / "model.onnx", tmp_path / "target.toml"

    return write


def test_a_model_within_the_limits(files):
    limits = "limits.Softmax.attributes.axis = [-2]\nlimits.Conv.attributes.kernel_shape = [1]"
    assert_within_limits(*files(OPS + 'dtypes = ["float32"]\nmax_rank = 3\n' + limits))


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ('ops = ["Conv", "Reshape"]', "(Softmax): the target lacks the op"),
        (OPS + 'dtypes = ["float16"]', "c is float32"),
        (OPS + "max_rank = 2", "s has rank 3"),
        (OPS + "static_shapes = true", "c has the shape [None, 2, 4]"),
        (OPS + "limits.Conv.ranks = [4]", "x has rank 3"),
        (OPS + 'limits.Softmax.dtypes = ["float16"]', "c is float32"),
        (OPS + "limits.Conv.constant = [1]", "input 1 is no constant"),
        (OPS + "limits.Conv.attributes.dilations = [1]", "dilations has 2"),
        (OPS + "limits.Conv.attributes.group = [2]", "group has 1"),
        (OPS + "limits.Softmax.attributes.axis = [-1]", "axis has 1"),
        (OPS + "limits.Reshape.attributes.shape = [0]", "shape has 8"),
    ],
)
def test_a_broken_limit(files, target, problem):
    assert problem in "\n".join(broken_limits(*files(target)))


def test_with_a_fallback_only_local_functions_count(files):
    assert broken_limits(*files('ops = ["Softmax"]'), fallback=True) == []
    assert len(broken_limits(*files('ops = ["Conv"]'), fallback=True)) == 1
