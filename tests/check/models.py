"""Small ONNX models from text, and their comparison."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import pirkit as pk


def write(path, text, opset=18, **weights):
    """Python's floats among the weights are float32."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]> m {text}')
    for name, x in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(x, "f" if type(x) is float else None), name))
    onnx.save(model, path)
    return path


def pair(folder, header, source, other, opset=18, **weights):
    """Two files with one signature and the same weights."""
    bodies = {"a.onnx": source, "b.onnx": other}
    return [write(folder / name, f"{header} {{ {body} }}", opset, **weights) for name, body in bodies.items()]


def lowered(path, **options):
    pk.save(pk.load(path), target := path.with_name("lowered.onnx"), **{"keep": []} | options)
    return target


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
