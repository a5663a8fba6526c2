"""What the forward pass saves after a conv keeps its channels last, as both passes compute it."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Node

from pirkit.formats.torch_import.graph import viewed_node
from pirkit.formats.torch_import.tensors import is_dense, memory_order

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    """PyTorch's own, with a copy on either side of each such activation. Within a program the copies are free."""
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    output, images = forward.graph.output_node(), _images_after_convs(forward.graph)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    results = list(output.args[0])
    for place, node in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if node in images and results.count(node) == 1 and (argument := received.get(node.name)):
            with forward.graph.inserting_before(output):
                results[place] = _copy(node, _CHANNELS_LAST[node.meta["val"].ndim])
            argument.meta = {**argument.meta, "val": results[place].meta["val"]}
            with backward.graph.inserting_before(next(n for n in backward.graph.nodes if n.op != "placeholder")):
                plain = _copy(argument, torch.contiguous_format)
            argument.replace_all_uses_with(plain, lambda user, plain=plain: user is not plain)
    output.args = (type(output.args[0])(results),)
    for module in (forward, backward):
        module.recompile()
    return forward, backward


def _images_after_convs(graph: Any) -> set[Node]:
    """The contiguous results of convs, and of the ops after them that keep the rank."""
    images: set[Node] = set()
    following: set[Node] = set()
    for node in graph.nodes:
        example = node.meta.get("val")
        if node.target is not torch.ops.aten.convolution.default and following.isdisjoint(node.all_input_nodes):
            continue
        if isinstance(example, tuple | list):
            following.add(node)
        elif isinstance(example, torch.Tensor) and example.ndim in _CHANNELS_LAST and not viewed_node(node):
            following.add(node)
            if is_dense(example) and list(memory_order(example)) == list(range(example.ndim)):
                images.add(node)
    return images


def _copy(node: Node, memory_format: Any) -> Node:
    copy, example = node.graph.call_function(torch.ops.aten.clone.default, (node,)), node.meta["val"]
    copy.kwargs = {"memory_format": memory_format}
    with example.fake_mode:
        copy.meta["val"] = example.clone(memory_format=memory_format)
    return copy
