"""A written file keeps the source's names for the tensors that it still has, and gives them to no others."""

import re

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.tensor_names import numbered_values
from tests.onnx_in.models import floats, model, read_onnx, session_of

SOURCE = """(float[n, 4] x) => (float[n, 4] y) {
    size = Shape(x)
    exp_1 = Identity(size)
    sub_0 = Identity(size)
    active = Softplus(x)
    scores = Softmax(active)
    same = Reshape(scores, size)
    y = Mul(same, active)
}"""


def every_tensor(proto, feed):
    returned = {output.name for output in proto.graph.output}
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in returned)
    return dict(zip(names, session_of(proto).run(names, feed), strict=True))


@pytest.mark.parametrize("lowered_first", [False, True])
def test_a_shared_name_is_the_same_tensor(tmp_path, lowered_first):
    prog, feed = read_onnx(model(SOURCE)), {"x": floats(3, 4)}
    if lowered_first:
        pk.to_prim(prog), pk.simplify(prog), pk.prune(prog)
    pk.save(prog.clone(), tmp_path / "out.onnx", keep=[])
    source, written = every_tensor(model(SOURCE), feed), every_tensor(onnx.load(tmp_path / "out.onnx"), feed)
    assert source.keys() & written.keys() == {"active", "scores", "y"}
    for name in ("active", "scores", "y"):
        np.testing.assert_allclose(written[name], source[name], rtol=1e-5)


def test_values_have_the_numbers_of_the_text():
    with pk.Program() as prog:
        w, x = prog.parameter("w", floats(4)), prog.input("x", [4], "float32")
        total = pk.while_loop(lambda y: y.sum() < 9, lambda y: [y * y + 2], [x + pk.rand([4])])[0]
        prog.output("y", pk.tanh(total * w))
    lines = str(prog).partition("program seed")[2]
    printed = {int(number): op for number, op in re.findall(r"^  %(\d+) = (\w+)", lines, re.MULTILINE)}
    assert {"while", "tanh"} <= set(printed.values())
    assert printed == {number: x.op.name for number, x in numbered_values(prog).items() if x.op}
