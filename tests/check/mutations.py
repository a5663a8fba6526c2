"""Planting faults in ONNX models, and counting those that the check catches.

`python -m tests.check.mutations` prints the figures that docs/checking.md gives.
"""

import copy
import functools
import itertools
import sys
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np
import onnx.parser
from onnx import AttributeProto, numpy_helper
from onnx.shape_inference import InferenceError, infer_shapes

from pir import PirError
from pirkit.check.comparing import compare_models
from pirkit.check.model import Model
from pirkit.check.request import Request
from pirkit.check.session import Session
from tests.check import subjects

COUNTS = {"cnn": 130, "decoder": 130, "minilm": 60}

KIN = [
    "Add Sub Max",
    "Mul Div",
    "Relu Elu HardSwish Gelu Softplus Mish",
    "Sigmoid Tanh Erf Softsign",
    "Sqrt Abs",
    "Neg Identity",
    "Softmax LogSoftmax",
    "ReduceMean ReduceSum ReduceMax",
    "GlobalAveragePool GlobalMaxPool",
    "Less LessOrEqual",
    "Greater GreaterOrEqual",
    "And Or",
]
WORDS = {b"reflect": b"edge", b"linear": b"nearest", b"half_pixel": b"align_corners", b"tanh": b"none"}
UNSTABLE = {
    "Softmax": "e = Exp(X) a = Constant<value_ints = [-1]>() s = ReduceSum(e, a) Y = Div(e, s)",
    "Tanh": "d = Add(X, X) e = Exp(d) o = Constant<value_float = 1.0>() a = Sub(e, o) b = Add(e, o) Y = Div(a, b)",
    "Sigmoid": "e = Exp(X) o = Constant<value_float = 1.0>() b = Add(e, o) Y = Div(e, b)",
    "Softplus": "e = Exp(X) o = Constant<value_float = 1.0>() b = Add(e, o) Y = Log(b)",
    "MatMul": "m = MatMul(X, W) h = Cast<to = 10>(m) Y = Cast<to = 1>(h)",
}


class Fault(NamedTuple):
    kind: str
    what: str
    plant: object
    """A function that edits the node in a copy of the model, given the copy, the node and the node's graph."""


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def nodes(model):
    return [(node, graph) for graph in graphs(model.graph) for node in graph.node]


def faults_of(node, constants):
    def editing(kind, what, edit):
        return Fault(kind, what, lambda file, node, graph: edit(node))

    for kin in (each.split() for each in KIN):
        for op_type in kin if node.op_type in kin else ():
            if op_type != node.op_type:
                yield editing("op", op_type, lambda node, op_type=op_type: setattr(node, "op_type", op_type))
    if node.op_type in ("Sub", "Div", "Concat", "Where", "LessOrEqual"):
        yield editing("op", "operands swapped", lambda node: node.input.insert(-1, node.input.pop()))
    if node.op_type == "If":
        yield editing("branch", "swapped", _swap_branches)
    if node.op_type in UNSTABLE:
        yield Fault("formula", "unstable", _spell_out)
    for position, attribute in enumerate(node.attribute):
        kind = "axis" if attribute.name in ("axis", "axes", "perm") else "attribute"
        for value in _other_values(attribute):
            changed = onnx.helper.make_attribute(attribute.name, value)
            edit = functools.partial(lambda node, at, to: node.attribute[at].CopyFrom(to), at=position, to=changed)
            yield editing(kind, f"{attribute.name} = {value}", edit)
    for position, name in enumerate(node.input):
        is_axes = position and node.op_type.startswith(("Reduce", "Unsqueeze"))
        kind = "slice bound" if node.op_type == "Slice" else "axis" if is_axes else "constant"
        for what, change in _changes(constants[name]) if name in constants else ():
            plant = functools.partial(_change_operand, position=position, tensor=constants[name], change=change)
            yield Fault(kind, f"operand {position} {what}", plant)
            if node.op_type == "Slice":  # keys and values must be cut alike
                yield Fault(
                    kind, f"operand {position} {what}, in all slices", functools.partial(plant, everywhere=True)
                )


def _other_values(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.FLOAT:
            return [value * 10, value * 1.05]
        case AttributeProto.INT:
            return [value + 1, value - 1]
        case AttributeProto.INTS:
            swapped = [*value[:-2], *value[-2:][::-1]]
            return [swapped, [*value[:-1], value[-1] + 1], [value[0] - 1, *value[1:]], [value[0] + 1, *value[1:]]]
        case AttributeProto.STRING if value in WORDS:
            return [WORDS[value]]
    return []


def _changes(tensor):
    def setting(index, function):
        def change(x):
            x[index] = function(x[index])
            return x

        return change

    shape = tuple(tensor.dims)
    if tensor.data_type == onnx.TensorProto.INT64:
        last = (-1,) * len(shape)
        yield from ((f"{step:+}", setting(last, lambda x, step=step: x + step)) for step in (1, -1, 3))
        yield from ((f"at most {most}", lambda x, most=most: np.minimum(x, most)) for most in (8, 30, 100))
    elif np.prod(shape) == 1:
        yield from ((f"times {factor}", lambda x, factor=factor: x * factor) for factor in (1.01, 10, 0))
        yield "plus 0.01", lambda x: x + np.float32(0.01)
    else:
        yield "last row zeroed", setting(-1, np.zeros_like)
        yield "zeroed from row 4 on", setting(slice(4, None), np.zeros_like)
        yield "one element changed", setting(tuple(size // 2 for size in shape), lambda x: x + 0.1)
        yield "rounded to float16", lambda x: x.astype(np.float16).astype(np.float32)


def _change_operand(file, node, graph, position, tensor, change, everywhere=False):
    array = np.asarray(change(np.array(file.array(tensor))))
    file.model.graph.initializer.append(numpy_helper.from_array(array, "planted"))
    name = node.input[position]
    for each in graph.node if everywhere else [node]:
        if each.op_type == node.op_type and each.input[position : position + 1] == [name]:
            each.input[position] = "planted"


def _swap_branches(node):
    first, second = node.attribute
    first.name, second.name = second.name, first.name


def _spell_out(file, node, graph):
    names = {"X": node.input[0], "W": node.input[-1], "Y": node.output[0]}
    position = list(graph.node).index(node)
    spelt = onnx.parser.parse_graph(f"g () => () {{ {UNSTABLE[node.op_type]} }}").node
    del graph.node[position]
    for each in reversed(spelt):
        for field in (each.input, each.output):
            field[:] = [names.get(name, f"planted_{name}") for name in field]
        graph.node.insert(position, each)


def planned_faults(file):
    """For each kind, the faults with the numbers of their nodes, in a seeded order."""
    constants = {tensor.name: tensor for tensor in file.model.graph.initializer}
    constants |= {x.output[0]: x.attribute[0].t for x in file.nodes() if x.op_type == "Constant"}
    by_kind = defaultdict(list)
    for number, (node, graph) in enumerate(nodes(file.model)):
        for fault in faults_of(node, constants):
            by_kind[fault.kind if graph.name == file.model.graph.name else "branch"].append((number, fault))
    for faults in by_kind.values():
        np.random.default_rng(0).shuffle(faults)
    return by_kind


def changes_a_result(mutant, feeds, results):
    """Whether onnxruntime shows it, by 1e-4 of the largest number in a column. A model that cannot run is no test."""
    try:
        infer_shapes(mutant.model, strict_mode=True)  # onnxruntime aborts on some ill-formed models
        session = Session(mutant)
        for feed, expected in zip(feeds, results, strict=True):
            for name, given in session.run(feed).items():
                if given.shape != expected[name].shape:
                    return True
                rows = np.abs(expected[name]).reshape(-1, given.shape[-1])
                scale = rows.max(0, initial=0) + np.median(rows) + 1e-6
                if not (np.abs(given - expected[name]) <= 1e-4 * scale).all():
                    return True
    except (PirError, InferenceError):
        pass
    return False


def verdicts(subject, count):
    """The kind, the description and the check's verdict, for the first `count` faults that change some result.

    The kinds take turns.
    """
    file, feeds = getattr(subjects, subject)()
    source = Model(file)
    results = [source.run(feed) for feed in feeds]

    def planted(kind, faults):
        for number, fault in faults:
            mutant = file.edited(copy.deepcopy(file.model))
            node, graph = nodes(mutant.model)[number]
            what = f"{node.name or node.output[0]} ({node.op_type}): {fault.what}"
            fault.plant(mutant, node, graph)
            if changes_a_result(mutant, feeds, results):
                yield kind, what, compare_models(source, Model(mutant), Request(), locates=False).verdict

    kinds = deque(itertools.starmap(planted, planned_faults(file).items()))
    while kinds and count:
        if verdict := next(kinds[0], None):
            yield verdict
            count -= 1
            kinds.rotate(-1)
        else:
            kinds.popleft()


def main(names):
    planted, caught = Counter(), Counter()
    for subject in names or COUNTS:
        for kind, what, verdict in verdicts(subject, COUNTS[subject]):
            planted.update([subject, kind, "all"])
            caught.update([subject, kind, "all"] * (verdict == "differ"))
            if verdict != "differ":
                print(f"missed in {subject}: {what}: {verdict}", flush=True)
    print(*(f"{name}: {caught[name]} of {count}" for name, count in planted.items()), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
