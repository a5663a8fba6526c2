"""PyTorch's structured control flow."""

from __future__ import annotations

from typing import Any

import torch

from pir import Tensor
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converts

_OPS = torch.ops.higher_order


@converts(_OPS.cond)
def cond(call: Call, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    inline = call.importer.inline
    return pk.cond(predicate, lambda: inline(if_true, operands), lambda: inline(if_false, operands))


@converts(_OPS.while_loop)
def while_loop(call: Call, condition: Any, body: Any, carried: Any, constants: Any) -> Any:
    inline = call.importer.inline
    return pk.while_loop(
        lambda *state: inline(condition, [*state, *constants])[0],
        lambda *state: [pk.constant(each) for each in inline(body, [*state, *constants])],
        [pk.constant(each) for each in carried],
    )


@converts(_OPS.scan)
def scan(call: Call, body: Any, first: list[Tensor], sequences: list[Tensor], constants: Any) -> list[Tensor]:
    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = call.importer.inline(body, [*state, *items, *constants])
        return results[: len(first)], results[len(first) :]

    last, stacked = pk.scan(step, first, sequences)
    return [*last, *stacked]


@converts(_OPS.map_impl)
def map_(call: Call, body: Any, sequences: list[Tensor], constants: Any) -> list[Tensor]:
    return scan(call, body, [], sequences, constants)
