"""Exporting a program and running the file on runtimes that share no code with pirkit."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import pirkit as pk
from pir import dtypes
from pirkit.formats.onnx_export import write_onnx

onnxruntime.set_default_logger_severity(4)

EVERY_OP = frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)

_TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def program(function, *arrays, dynamic=False):
    """A program of `function`, and its feed. With `dynamic`, each size above 1 is a symbol."""
    feed = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    with pk.Program() as prog:
        shapes = [[f"n{size}" if dynamic and size > 1 else size for size in x.shape] for x in feed.values()]
        results = function(*(prog.input(name, s, x.dtype) for (name, x), s in zip(feed.items(), shapes, strict=True)))
        for i, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            prog.output(f"y{i}", result)
    return prog, feed


def exported(prog, **options):
    """The checked model, which uses only the target's ops."""
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(prog, Path(folder, "model.onnx"), **options)
        model = onnx.load(Path(folder, "model.onnx"))
    onnx.checker.check_model(model, full_check=True)
    if isinstance(options.get("target"), list | set | frozenset):
        assert op_types(model) <= {*options["target"], *options.get("keep", ())}
    return model


def op_types(model):
    def inside(graph):
        subgraphs = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        return {node.op_type for node in graph.node}.union(*map(inside, subgraphs))

    return inside(model.graph)


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def run(model, feed):
    """onnxruntime, or ONNX's reference evaluator for the floating-point dtypes and the opsets that that lacks."""
    kinds = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    if max(kinds) < onnx.TensorProto.BFLOAT16:  # it passes neither that nor the narrow dtypes to NumPy
        try:
            return run_onnxruntime(model, feed)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            if onnx.TensorProto.DOUBLE not in kinds:
                raise
    evaluator = ReferenceEvaluator(model)
    with np.errstate(all="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def assert_same(given, expected, tolerance=None):
    assert list(given)[: len(expected)] == list(expected)
    for name, wanted in expected.items():
        got = np.asarray(given[name])
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype in dtypes.NARROW:
            np.testing.assert_array_equal(got.astype(float), wanted.astype(float), err_msg=name)
        elif wanted.dtype in dtypes.FLOATS:
            limit = tolerance or _TOLERANCES[wanted.dtype.name]
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=limit, atol=limit, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def with_key(feed, model, prog):
    """The feed, with the key of the program's next run if the model draws from one."""
    takes_key = any(each.name == "random_key" for each in model.graph.input)
    return feed | {"random_key": prog.state.random_key()} if takes_key else feed


def assert_exports(prog, *feeds, tolerance=None, **options):
    """The exported model gives what the interpreter gives. Returns the model."""
    model = exported(prog, **options)
    for feed in feeds:
        assert_same(run(model, with_key(feed, model, prog)), pk.interpret(prog.clone(), feed), tolerance)
    return model
