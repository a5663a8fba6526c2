"""Small ONNX models from text, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import pirkit as pk
from pirkit.formats.onnx_import import import_onnx


def model(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 3]>'
    parsed = onnx.parser.parse_model(f"{header} main {text}")
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    return parsed


def node_model(op_type, opset, inputs, fed_shapes, outputs, attributes):
    """A model of one node. Of its `inputs`, by name, those in `fed_shapes` are fed, and those that are None omitted."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(inputs[name].dtype), shape)
        for name, shape in fed_shapes.items()
    ]
    known = [onnx.numpy_helper.from_array(x, n) for n, x in inputs.items() if x is not None and n not in fed_shapes]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, ["" if x is None else name for name, x in inputs.items()], results, **attributes)
    graph = helper.make_graph([node], "g", declared, list(map(helper.make_empty_tensor_value_info, results)), known)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def read_onnx(source, **options):
    return import_onnx(source, **options).program


def session_of(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(source.SerializeToString(), options)


def assert_like_onnxruntime(source, *feeds, run=pk.interpret):
    """Import once, compare on each feed, and return the program."""
    session = session_of(source)
    prog = read_onnx(source)
    pk.verify(prog)
    for feed in feeds:
        feed = {name: np.asarray(data) for name, data in feed.items()}
        for got, want in zip(run(prog, feed).values(), session.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    return prog
