"""A call of a rule in a PyTorch graph: the op `pirkit::rule_NAME(operands, call)`, and `vjp_NAME` for its gradient.

`call` spells the rule as it was traced. So a graph means the same in every process, and PyTorch's caches, which go by
a graph's text, never take one version of a rule for another.
"""

from __future__ import annotations

import base64
import functools
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from passes import grad
from pir import Program, Tensor, dims, parse, scope
from pir.copying import Copier
from pir.dims import Dim, SymDim
from pir.errors import FormatError, ShapeError
from pir.ops import cast, with_shape
from pir.silencing import silence
from pir.types import TensorType
from pirkit.formats.torch_export.sizes import evaluated
from pirkit.formats.torch_import.table import Call, converts
from pirkit.formats.torch_import.tensors import torch_dtype

OP_NAME = re.compile(r"(rule|vjp)_\w+", re.ASCII)


class Derivative(NamedTuple):
    wanted: tuple[int, ...]
    """The operands whose gradients it gives."""
    reached: tuple[int, ...]
    """The results whose cotangents it takes, after the operands."""


class TracedCall:
    """A function from tensors to tensors: a rule at some types and attributes, or a derivative of such a function."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self.name, packed, *listed = text.split(" ")
            self._source = zlib.decompress(base64.b64decode(packed, validate=True)).decode()
            parts = [each.split(":") for each in listed]
            self.derivatives = [Derivative(*(tuple(map(int, p.split(","))) for p in each)) for each in parts]
        except (ValueError, TypeError, zlib.error) as error:
            raise FormatError(f"the op of a rule holds no traced call: {error}") from None
        program = parse(self._source)
        self.operand_types = [value.type for value in program.inputs.values()]
        self.result_types = [value.type for value in program.outputs.values()]
        self.depends_on_data = any(op.defines for op in program.walk())
        for wanted, reached in self.derivatives:
            self.operand_types += [_as_operand(self.result_types[place]) for place in reached]
            self.result_types = [self.operand_types[place] for place in wanted]
        self.op = rule_op(f"{'vjp' if self.derivatives else 'rule'}_{self.name}")

    @staticmethod
    def of(rule_name: str, program: Program) -> TracedCall:
        packed = base64.b64encode(zlib.compress(str(program).encode())).decode()
        return traced_call(f"{op_identifier(rule_name)} {packed}")

    def vjp(self, wanted: Sequence[int], reached: Sequence[int]) -> TracedCall:
        return traced_call(f"{self.text} {','.join(map(str, wanted))}:{','.join(map(str, reached))}")

    def emit(
        self, operands: Sequence[Tensor], before_gradient: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> list[Tensor]:
        """Add the call to the open program. The ops that are differentiated are built within `before_gradient`."""
        if not self.derivatives:
            return inlined(parse(self._source), operands)  # parsed anew, for sizes of its own where data gives them
        wanted, reached = self.derivatives[-1]
        count = len(operands) - len(reached)
        # Values of their own, or the gradient of one operand would include what reaches it through another.
        primals = [_apart(x) if place in wanted else x for place, x in enumerate(operands[:count])]
        with scope.all_or_nothing() as again, before_gradient():
            results = traced_call(self.text.rpartition(" ")[0]).emit(primals, before_gradient)
        silence(again.ops())
        return grad([results[place] for place in reached], [primals[place] for place in wanted], operands[count:])


traced_call = functools.lru_cache(1024)(TracedCall)


def op_identifier(rule_name: str) -> str:
    """Rules that share one also share their ops, which go by the traced call alone."""
    return re.sub(r"[^A-Za-z0-9]", "_", rule_name)


def _apart(x: Tensor) -> Tensor:
    return Tensor(scope.append_primitive("identity", [x.value], {}).result)


def _as_operand(result: TensorType) -> TensorType:
    """The type of a result's cotangent, which gives the sizes that the result found in data."""
    return result.with_shape(
        dims.symbol(f"found {size}") if any(map(dims.is_fresh, dims.symbols(size))) else size for size in result.shape
    )


def inlined(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    """Copy the ops of a program without state into the open one, and give its outputs."""
    inputs = list(program.inputs.values())
    sizes: dict[SymDim, Dim] = _bound([x.type for x in inputs], operands)
    given = [
        with_shape(cast(x, own.dtype), [dims.substitute(size, sizes) for size in own.shape], "a rule's operand").value
        for own, x in zip(inputs, operands, strict=True)
    ]
    sizes = {own: size for own, size in sizes.items() if own != size}
    current, here = scope.current_scope(), scope.current_location()
    copier = Copier(dict(zip(inputs, given, strict=True)), sizes, lambda at: at._replace(source=here.source))
    for op in program.entry.ops:
        copier.op(op, current.block, current.before)
    return [Tensor(copier.values[result]) for result in program.outputs.values()]


def _bound(types: Sequence[TensorType], operands: Sequence[Any]) -> dict[SymDim, Any]:
    """The size that the operands give each symbol."""
    if [x.ndim for x in operands] != [each.ndim for each in types]:
        given = ", ".join(str(list(x.shape)) for x in operands)
        raise ShapeError(f"the rule was traced for {', '.join(map(str, types))}, but is given {given}")
    pairs = [pair for each, x in zip(types, operands, strict=True) for pair in zip(each.shape, x.shape, strict=True)]
    return {own: size for own, size in reversed(pairs) if isinstance(own, SymDim) and own.name is not None}


def _examples(operands: Sequence[Any], text: str) -> list[Any]:
    call = traced_call(text)
    sizes = _bound(call.operand_types, operands)
    for x, declared in zip(operands, call.operand_types, strict=True):
        for size, own in zip(x.shape, declared.shape, strict=True):
            torch._check(size == evaluated(own, sizes), lambda: f"rule {call.name!r} was traced for other sizes")
    for symbol in sorted({symbol for each in call.result_types for symbol in each.symbols} - sizes.keys(), key=str):
        sizes[symbol] = torch.library.get_ctx().new_dynamic_size()
    return [
        operands[0].new_empty([evaluated(size, sizes) for size in each.shape], dtype=torch_dtype(each.dtype))
        for each in call.result_types
    ]


def _convert(call: Call, operands: list[Tensor], text: str) -> list[Tensor]:
    return traced_call(text).emit(operands, call.importer.replacing_rules)


@functools.cache
def rule_op(name: str) -> Any:
    """An op that can be traced and imported. `pk.torch_op` gives it kernels."""
    torch.library.define(
        f"pirkit::{name}", "(Tensor[] operands, str call) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
    )
    op = getattr(torch.ops.pirkit, name).default
    torch.library.register_fake(op, _examples)
    converts(op)(_convert)
    return op


def calls_rule(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "pirkit" and bool(OP_NAME.fullmatch(node.target._opname))
