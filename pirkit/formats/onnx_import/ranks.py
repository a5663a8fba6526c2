"""The ranks of inputs that declare none. A program needs them, so each comes from the nodes or the user."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence, Set

from onnx import GraphProto, NodeProto, TensorShapeProto, TypeProto, ValueInfoProto

from pir.errors import ArgumentError, UnsupportedError, did_you_mean
from pirkit.formats.limits import MAX_RANK

_FIXED = {
    op_type: rank
    for op_types, rank in {
        "Gemm Multinomial": 2,
        "GRU LSTM RNN NonMaxSuppression STFT": 3,
        "DepthToSpace SpaceToDepth LRN RoiAlign MaxRoiPool": 4,
    }.items()
    for op_type in op_types.split()
}
_WEIGHT_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "FusedConv": 1, "QLinearConv": 3}
_AS_THEIR_FIRST = {
    "Abs", "BatchNormalization", "Cast", "Clip", "DequantizeLinear", "Dropout", "DynamicQuantizeLinear", "Elu", "Erf",
    "Exp", "Gelu", "Identity", "ImageScaler", "InstanceNormalization", "LayerNormalization", "LeakyRelu", "Log",
    "LogSoftmax", "Neg", "Not", "Pad", "QuantizeLinear", "Relu", "Resize", "Sigmoid", "Slice", "Softmax", "Sqrt",
    "Tanh",
}  # fmt: skip
_BROADCASTING = {"Add", "Div", "MatMul", "Max", "Min", "Mul", "Pow", "Sub", "Sum", "Where"}


def tensor_type_in(declared: TypeProto) -> TypeProto.Tensor:
    """Its own, or that of what a sequence or an optional holds."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return tensor_type_in(getattr(declared, kind).elem_type)
    return declared.tensor_type


def input_ranks(graph: GraphProto, given: Mapping[str, int]) -> dict[str, int]:
    """Of the inputs that declare none, as far as they are given or implied."""
    inputs = {value.name: tensor_type_in(value.type) for value in graph.input}
    for name, rank in given.items():
        if name not in inputs:
            raise ArgumentError(f"a rank is given for {name!r}, which is no input{did_you_mean(name, inputs)}")
        if type(rank) is not int or not 0 <= rank <= MAX_RANK:
            raise ArgumentError(f"the rank of {name!r} must be a whole number from 0 to {MAX_RANK}, but is {rank!r}")
        if inputs[name].HasField("shape") and rank != len(inputs[name].shape.dim):
            raise ArgumentError(
                f"{name!r} is declared with rank {len(inputs[name].shape.dim)}, so it cannot have {rank}"
            )
    unranked = [name for name, each in inputs.items() if not each.HasField("shape")]
    ranks = {**(_implied(graph) if unranked else {}), **given}
    return {name: ranks[name] for name in unranked if name in ranks}


def with_rank(value: ValueInfoProto, rank: int | None) -> ValueInfoProto:
    if rank is None:
        return value
    ranked = copy.deepcopy(value)
    tensor_type_in(ranked.type).shape.CopyFrom(TensorShapeProto(dim=[TensorShapeProto.Dimension()] * rank))
    return ranked


def no_rank_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the input {name!r} has no declared rank, and its nodes imply none; "
        f"give it with ranks={{{name!r}: ...}} or --rank {name}=N"
    )


def _implied(graph: GraphProto) -> dict[str, int]:
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            ranks.setdefault(value.name, len(value.type.tensor_type.shape.dim))
    weights = {*(tensor.name for tensor in graph.initializer), *(x.output[0] for x in graph.node if _is_constant(x))}
    for node in (node for node in reversed(graph.node) if node.input and node.output):
        if (demanded := _demanded(node, ranks)) is not None:
            ranks[node.input[0]] = demanded
        elif node.output[0] in ranks:
            for name in _ranked_as_the_output(node, ranks, weights):
                ranks.setdefault(name, ranks[node.output[0]])
    return ranks


def _is_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and bool(node.output)


def _ranked_as_the_output(node: NodeProto, ranks: Mapping[str, int], weights: Set[str]) -> Sequence[str]:
    """Of operands that broadcast, any may be a scalar. So only one that meets nothing but weights counts."""
    if node.op_type not in _BROADCASTING:
        return node.input if node.op_type == "Concat" else node.input[: node.op_type in _AS_THEIR_FIRST]
    if node.op_type == "MatMul" and any(ranks.get(name) == 1 for name in node.input):  # a vector takes an axis away
        return ()
    varying = list({*node.input} - weights)
    return varying if len(varying) == 1 else ()


def _demanded(node: NodeProto, ranks: Mapping[str, int]) -> int | None:
    """The only rank that the node takes for its first input."""
    for attribute in node.attribute:
        if attribute.name in ("perm", "kernel_shape"):
            return len(attribute.ints) + (2 if attribute.name == "kernel_shape" else 0)
    if (position := _WEIGHT_AT.get(node.op_type, len(node.input))) < len(node.input):
        return ranks.get(node.input[position])
    return _FIXED.get(node.op_type)
