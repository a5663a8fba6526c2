"""Programs for the viewer's tests."""

import numpy as np
import onnx.parser

import pirkit as pk
from pir import scope
from pir.errors import Location

MARKUP = '</script><!--<img src=x onerror="window.injected=1"><b id=\'injected\'>&amp; \\" $data\\'


def layers(count):
    """`count` times matmul, relu and softmax; each op is located at its name and its layer's number."""
    with pk.Program() as prog:
        h = prog.input("x", ["batch", 8], "float32")
        for layer in range(count):
            w = prog.parameter(f"w{layer}", np.eye(8, dtype="float32"))
            for name, op in (("matmul", lambda x, w=w: x @ w), ("relu", pk.relu), ("softmax", pk.softmax)):
                with scope.at_location(Location(f"{name}_{layer}")):
                    h = op(h)
        prog.output("y", h)
    return prog


def with_regions():
    with pk.Program() as prog:
        x = prog.input("x", [4], "float32")
        _, grown = pk.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, pk.tanh(h) + x), [0, x])
        prog.output("y", pk.nonzero(pk.cond(x.sum() > 0, pk.exp, pk.sin, grown))[0])
    return prog


def named(name):
    """`name` wherever a file can put a text. It needs the fixture `scratch_rules`."""

    @pk.register_composite("labelled", override=True)
    def labelled(x, label):
        return pk.exp(x)

    with pk.Program() as prog, scope.at_location(Location(name, (name,))):
        x = prog.input(name, [name], "float32")
        prog.output(name, labelled(x + prog.parameter(f"{name}2", np.ones((), "float32")), name))
    prog.entry.ops[-1].name = name
    return prog


def with_a_gap(path, name="erf"):
    """An ONNX model whose node `name`, in the middle, is an Erf. Its input and that dim have the name too."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        main (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            [turn] t = Transpose(w)
            [product] a = MatMul(x, t)
            [erf] b = Erf(a)
            [difference] y = Sub(a, b)
        }""")
    graph = model.graph
    if name != "erf":
        graph.node[2].name = graph.input[0].name = graph.node[1].input[0] = name
        for value in (graph.input[0], graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, path)
    return str(path)
