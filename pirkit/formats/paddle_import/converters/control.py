"""if and while. The outer variables that a region writes in place become more results of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, ops
from pirkit.formats.paddle_import.syntax import Region
from pirkit.formats.paddle_import.table import Node, converts
from pirkit.formats.source_node import Item


def _tensors(node: Node, items: Sequence[Item]) -> list[Tensor]:
    tensors = [item.copy() for item in items if isinstance(item, Tensor)]
    if len(tensors) != len(items):
        raise node.invalid("it can pass on tensors only")
    return tensors


def _as_ranked(x: Tensor, rank: int) -> Tensor:
    """Paddle lets one number be of shape [] on one path and [1] on another."""
    return x.reshape([1] * rank) if x.ndim != rank and x.size == 1 else x


def _results(node: Node, written: Sequence[int], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    count = len(node.op.results)
    node.frame.variables.update(zip(written, tensors[count:], strict=True))
    return tuple(tensors[:count])


@converts("if")
def _if(node: Node) -> tuple[Tensor, ...]:
    then, otherwise = node.op.regions
    written = sorted(then.written | otherwise.written)

    def branch(region: Region) -> list[Tensor]:
        frame = node.frame.inner({})
        results = zip(_tensors(node, frame.run(region)), node.op.declared, strict=True)
        return [_as_ranked(x, len(declared.shape)) for x, declared in results] + _tensors(node, frame.read(written))

    condition = node.scalar(0)
    if isinstance(condition, Tensor):
        return _results(node, written, ops.cond(condition, lambda: branch(then), lambda: branch(otherwise)))
    return _results(node, written, branch(then if condition else otherwise))


@converts("while")
def _while(node: Node) -> tuple[Tensor, ...]:
    (body,) = node.op.regions
    written = sorted(body.written)
    initial = _tensors(node, [*node.items, *node.frame.read(written)])

    def iteration(_: Tensor, *carried: Tensor) -> list[Any]:
        frame = node.frame.inner(dict(zip([*body.arguments, *written], carried, strict=True)))
        results = _tensors(node, [*frame.run(body), *frame.read(written)])
        return [_as_ranked(x, first.ndim) for x, first in zip(results, initial, strict=True)]

    return _results(node, written, ops.while_loop(lambda goes_on, *_: goes_on, iteration, initial)[1:])
