"""Confirming a target's limits from an ONNX file alone, without pirkit's code or the file's own `value_info`."""

import math
import tomllib
from pathlib import Path

import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

_IN_A_PARTITION = "in a partition"
_SPELLINGS = {"float": "float32", "double": "float64"}
_DEFAULTS_IN_PROSE = {"strides": [1], "dilations": [1], "pads": [0], "output_padding": [0]}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Equal", "Less", "Greater", "And", "Or"}


def assert_within_limits(model_path, toml_path, fallback=False):
    """With `fallback`, only the nodes of the local functions are the target's."""
    problems = broken_limits(model_path, toml_path, fallback)
    assert not problems, "\n".join([f"{len(problems)} limits are broken:", *problems[:20]])


def broken_limits(model_path, toml_path, fallback=False):
    target = tomllib.loads(Path(toml_path).read_text(encoding="utf-8-sig"))
    model = onnx.load(model_path, load_external_data=False)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    fed = {value.name for value in model.graph.input}
    constants = {name: tensor for name, tensor in weights.items() if name not in fed}
    model = _inferred(model)
    opset = next(each.version for each in model.opset_import if not each.domain)
    types = {}
    for graph in _graphs(model.graph):
        types |= {x.name: (x.data_type, list(x.dims)) for x in graph.initializer}
        types |= {x.name: _type(x) for x in (*graph.input, *graph.value_info, *graph.output)}
    nodes = [node for graph in _graphs(model.graph) for node in graph.node]
    return [
        f"{node.name} ({node.op_type}): {problem}"
        for node in nodes
        if not fallback or node.doc_string == _IN_A_PARTITION
        for problem in _problems(node, target, types, constants, opset)
    ]


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _inferred(model):
    """Large weights become inputs, so that their data is not copied, and local functions are inlined.

    Only what inference cannot tell is taken from the file: the types that a Loop or an unknown op gives.
    """
    graph, fed = model.graph, {value.name for value in model.graph.input}
    small = [x for x in graph.initializer if math.prod(x.dims) <= 64 and x.data_location != TensorProto.EXTERNAL]
    declared = fed | {x.name for x in small}
    large = [
        helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer if x.name not in declared
    ]
    bare = helper.make_model(
        helper.make_graph(graph.node, graph.name, [*graph.input, *large], graph.output, small),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )
    for function in bare.functions:
        for node in (node for each in _graphs(function) for node in each.node):
            node.doc_string = _IN_A_PARTITION
    known = {"", *(function.domain for function in bare.functions)}
    bare.graph.value_info.extend(graph.value_info)
    for each in (each for outer in (bare.graph, *bare.functions) for each in _graphs(outer)):
        opaque = {x for node in each.node if node.op_type == "Loop" or node.domain not in known for x in node.output}
        kept = [value for value in each.value_info if value.name in opaque]
        each.ClearField("value_info")
        each.value_info.extend(kept)
    bare = onnx.inliner.inline_local_functions(bare) if bare.functions else bare
    return onnx.shape_inference.infer_shapes(bare, check_type=True, strict_mode=True, data_prop=True)


def _type(value):
    tensor = value.type.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    return tensor.elem_type, sizes if tensor.HasField("shape") else None


def _dtype(code):
    return helper.tensor_dtype_to_np_dtype(code).name


def _dtypes(table):
    return {_SPELLINGS.get(name.lower(), name.lower()) for name in table["dtypes"]}


def _problems(node, target, types, constants, opset):
    if node.op_type not in target["ops"]:
        yield "the target lacks the op"
        return
    tensors = [name for name in (*node.input, *node.output) if name]
    if unknown := [name for name in tensors if types.get(name, (0, None))[1] is None]:
        yield f"shape inference finds no rank for {unknown}"
        return
    for name in tensors:
        code, shape = types[name]
        is_shape_or_axes = name in constants and code == TensorProto.INT64 and len(shape) <= 1
        if "dtypes" in target and _dtype(code) not in _dtypes(target) and not is_shape_or_axes:
            yield f"{name} is {_dtype(code)}"
        if len(shape) > target.get("max_rank", math.inf):
            yield f"{name} has rank {len(shape)}"
        if target.get("static_shapes") and None in shape:
            yield f"{name} has the shape {shape}"
    limits = target.get("limits", {}).get(node.op_type, {})
    data = node.input[1] if node.op_type == "Where" else tensors[0]
    for name in (tensors[0], *node.output[: node.op_type in _ELEMENTWISE]):
        if "ranks" in limits and len(types[name][1]) not in limits["ranks"]:
            yield f"{name} has rank {len(types[name][1])}"
    if "dtypes" in limits and _dtype(types[data][0]) not in _dtypes(limits):
        yield f"{data} is {_dtype(types[data][0])}"
    for position, name in enumerate(node.input):
        if name and position in limits.get("constant", ()) and name not in constants:
            yield f"input {position} is no constant"
    rank = len(types[node.output[0] if node.op_type == "Unsqueeze" else tensors[0]][1])
    for name, allowed in limits.get("attributes", {}).items():
        for value in _attribute(node, name, types, constants, opset):
            spellings = [value, value - rank, value + rank] if name in ("axis", "axes") else [value]
            if not any(_are_equal(each, other) for each in spellings for other in allowed):
                yield f"{name} has {value}"


def _attribute(node, name, types, constants, opset):
    """Its elements, as an attribute, as an input or by default."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    inputs = {formal.name: given for formal, given in zip(schema.inputs, node.input, strict=False) if given}
    if name in inputs:
        return (
            numpy_helper.to_array(constants[inputs[name]]).ravel().tolist() if inputs[name] in constants else [math.nan]
        )
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given |= {each.name: each for each in node.attribute}
    if name == "pads" and "auto_pad" in given and given["auto_pad"].s.startswith(b"SAME"):
        return [math.nan]
    if name not in given:
        return types[node.input[1]][1][2:] if name == "kernel_shape" else _DEFAULTS_IN_PROSE.get(name, [])
    value = helper.get_attribute_value(given[name])
    return [
        each.decode() if isinstance(each, bytes) else each for each in (value if isinstance(value, list) else [value])
    ]


def _are_equal(value, other):
    return (
        value == other if isinstance(value, str) or isinstance(other, str) else math.isclose(value, other, rel_tol=1e-6)
    )
