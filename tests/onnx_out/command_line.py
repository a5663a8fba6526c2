"""Lowering a small ONNX model as a user would, and holding the file against its source in onnxruntime."""

import contextlib
import io
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from pirkit.cli import main
from tests.onnx_out.exporting import assert_same
from tests.onnx_out.validator import assert_within_limits


def model(text, opset=18, **weights):
    """A weight is an array, or the shape of a random float32 one."""
    built = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    built.opset_import.extend(helper.make_opsetid(name, 1) for name in {x.domain for x in built.graph.node} - {""})
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.standard_normal(given, np.float32) if isinstance(given, tuple) else given
        built.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for node in built.graph.node:
        node.name = node.name or f"/node/{node.output[0]}"
    return built


def feed_for(source, size=3):
    rng, feed = np.random.default_rng(size), {}
    for value in source.graph.input:
        tensor = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [dim.dim_value if dim.HasField("dim_value") else size for dim in tensor.shape.dim]
        numbers = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2 + (dtype.kind != "b"), shape)
        feed[value.name] = np.asarray(numbers).astype(dtype)
    return feed


def outputs(file, feed):
    """The feed takes the file's dtypes, which a target may have changed."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file.SerializeToString(), options)
    kinds = {x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in file.graph.input}
    results = session.run(None, {name: x.astype(kinds[name]) for name, x in feed.items()})
    return dict(zip((x.name for x in file.graph.output), results, strict=True))


class Lowered(NamedTuple):
    file: onnx.ModelProto
    report: dict

    @property
    def nodes(self):
        return list(self.file.graph.node)

    @property
    def ops(self):
        return [node.op_type for node in self.nodes]

    @property
    def counts(self):
        return Counter(self.report["op_counts"])

    @property
    def types(self):
        graph = self.file.graph
        return [value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)]


def pirkit(line):
    """The exit status, and all that was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(line.split())
    return status, out.getvalue() + err.getvalue() * ("--json" not in line)


def _line(source, target, flags, command):
    """A target is the text of a TOML file, or op types with commas, or "own" for the source's."""
    onnx.save(source, "in.onnx")
    if "=" in target:
        Path("target.toml").write_text(target)
        target = "target.toml"
    elif target == "own":
        target = ",".join({node.op_type for node in source.graph.node})
    return f"{command} in.onnx -o out.onnx --json {flags}" + f" --target {target}" * bool(target)


def lower(source, target="", flags="", feeds=None, tolerance=None, command="lower"):
    """In the current folder. The file is valid, within the target's limits, and gives what the source gives."""
    status, printed = pirkit(_line(source, target, flags, command))
    report = json.loads(printed)
    assert status == 0, report.get("error", report)
    file = onnx.load("out.onnx")
    onnx.checker.check_model(file, full_check=True)
    if "=" in target:
        assert_within_limits("out.onnx", "target.toml", "--fallback" in flags)
    for feed in [feed_for(source)] if feeds is None else feeds:
        expected, given = outputs(source, feed), outputs(file, feed)
        if "dtypes" in target or "--narrow" in flags:
            given = {name: x.astype(expected[name].dtype) for name, x in given.items()}
        assert_same(given, expected, tolerance)
    return Lowered(file, report)


def simplify(source, flags="", feeds=None):
    return lower(source, flags=flags, feeds=feeds, command="simplify")


def refusal(source, target="", flags=""):
    """The report of a lowering that writes nothing."""
    Path("out.onnx").unlink(missing_ok=True)
    status, printed = pirkit(_line(source, target, flags, "lower"))
    assert status != 0 and not Path("out.onnx").exists()
    return json.loads(printed)


def described(nodes):
    """What must not change in a node that stays."""
    return [
        (x.name, x.op_type, list(x.input), list(x.output), {a.name: helper.get_attribute_value(a) for a in x.attribute})
        for x in nodes
    ]


def toml(ops, *lines):
    return "\n".join([f"ops = {ops.split()}", *lines])
