"""Importing the nodes of a functional ATen graph into the open program."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from passes.lowering import lower_with_rules
from pir import PirError, Tensor, dtypes, scope
from pir.dims import SymDim
from pir.errors import Location, UnsupportedError
from pir.ops import read_dim, with_shape
from pirkit import ops as pk
from pirkit.formats.torch_import.gradient_marks import UNKNOWN_GRADIENT, without_gradient
from pirkit.formats.torch_import.sizes import SizeTable
from pirkit.formats.torch_import.table import COMPLEX_CONVERTERS, CONVERTERS, Call
from pirkit.formats.torch_import.tensors import copied, is_complex, is_known, paired, part_dtype_of, unpaired
from prim_rules.complex_numbers import Complex

NUMBER_DTYPES = {torch.SymInt: dtypes.INT64, torch.SymFloat: dtypes.FLOAT64, torch.SymBool: dtypes.BOOL}
NUMBER_DTYPES |= {int: dtypes.INT64, float: dtypes.FLOAT64, bool: dtypes.BOOL}

# The result's example already says all that these keywords do.
_SEEN_IN_RESULT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_IN_PYTORCH = re.compile(rf"-packages[/\\]torch[/\\]|^{re.escape(os.path.dirname(torch.__file__) + os.sep)}")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


class GraphImporter:
    """`outside` gives the value of a node that this importer has not seen. `rules` is as for `to_prim`."""

    def __init__(
        self, sizes: SizeTable, outside: Callable[[Node], Any] | None = None, rules: Mapping[str, Any] | None = None
    ) -> None:
        self.sizes, self.rules = sizes, rules
        self.values: dict[Node, Any] = {}
        self._outside = outside

    def value(self, node: Node) -> Any:
        if node not in self.values:
            if node.op == "get_attr":
                held = attribute(node)
                return standing_for(held, pk.constant(copied(held))) if isinstance(held, torch.Tensor) else held
            assert self._outside is not None, f"{node} is used before it is defined"
            self.values[node] = self._outside(node)
        return self.values[node]

    def add(self, node: Node) -> None:
        """Import one call. If that fails, the program is as it was."""
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt) and (size := self.sizes.find(example)) is not None:
            self.values[node] = size
        elif node.target is operator.getitem:
            self.values[node] = self.value(node.args[0])[node.args[1]]
        else:
            with scope.at_location(location(node)), scope.all_or_nothing():
                self.values[node] = self.conformed(self.call(node.target, node.args, node.kwargs, example), example)

    def call(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any) -> Any:
        """Apply the converter of `target` to arguments as a graph has them."""
        table = COMPLEX_CONVERTERS if has_complex((args, kwargs, example)) else CONVERTERS
        if target not in table:
            kind = " for complex numbers" * (table is COMPLEX_CONVERTERS)
            raise UnsupportedError(f"it has no counterpart in pirkit{kind}")
        if isinstance(target, torch._ops.OpOverload):
            args, kwargs = _by_schema(target._schema, args, kwargs)
        for result in tree_leaves(example):
            if isinstance(result, torch.Tensor):
                part_dtype_of(result)
        values, keywords = torch.fx.node.map_arg((tuple(args), dict(kwargs)), self.value)
        plain = [list(value) if isinstance(value, list) else value for value in values]  # a graph's lists are frozen
        return table[target](Call(self, args, example), *plain, **keywords)

    @contextmanager
    def replacing_rules(self) -> Iterator[None]:
        """Around ops that are about to be differentiated, whose gradient has to follow `rules`."""
        with scope.all_or_nothing() as added:
            yield
        if self.rules:
            lower_with_rules(added.ops(), self.rules)

    def add_all(self, graph: Any) -> Any:
        """Import a graph whose placeholders have values, and give those of its results."""
        for node in graph.nodes:
            if node.op == "call_function" and node.target is not UNKNOWN_GRADIENT:
                try:
                    self.add(node)
                except PirError as error:
                    raise refusal(node, error) from error
            for mark in [user for user in node.users if user.target is UNKNOWN_GRADIENT and user.args[0] is node]:
                with scope.at_location(location(node)):
                    inputs = [paired(self.values[x]) for x in mark.args[1] if x in self.values]
                    marked = without_gradient(paired(self.value(node)), inputs, mark.args[2])
                    self.values[node] = standing_for(node.meta.get("val"), marked)
        return torch.fx.node.map_arg(graph.output_node().args[0], self.value)

    def inline(self, module: Any, operands: Sequence[Any]) -> list[Any]:
        """The results of a branch or of a loop's body."""
        inner = GraphImporter(SizeTable(self.sizes.known), rules=self.rules)
        for node, operand in zip(module.graph.find_nodes(op="placeholder"), operands, strict=True):
            inner.values[node] = inner.conformed(operand, node.meta.get("val"))
        results = inner.add_all(module.graph)
        return list(results) if isinstance(results, tuple | list) else [results]

    def conformed(self, value: Any, example: Any) -> Any:
        """A converter's result with the dtypes and sizes that PyTorch goes on with."""
        if value is None or example is None:
            return value
        if isinstance(example, tuple | list):
            return [self.conformed(*pair) for pair in zip(value, example, strict=True)]
        if isinstance(value, Complex):
            return value.map(lambda part: self.conformed(part, example))
        if isinstance(example, torch.Tensor):
            shape = [self.sizes.bind(*pair) for pair in zip(example.shape, value.shape, strict=False)]
            if example.ndim != value.ndim:
                raise UnsupportedError(f"the result must have rank {example.ndim}, but is {value.type}")
            return with_shape(pk.cast(value, part_dtype_of(example)), shape, "the result")
        if isinstance(example, torch.SymInt) and isinstance(value, SymDim):
            return self.sizes.bind(example, value)
        if not isinstance(value, Tensor):
            return value
        if isinstance(example, torch.SymInt) and is_known(example >= 0):
            size = self.sizes.find(example)
            return self.sizes.bind(example, read_dim(pk.cast(value, dtypes.INT64))) if size is None else size
        return pk.cast(value, NUMBER_DTYPES[type(example)])


def has_complex(arguments: Any) -> bool:
    """Whether a complex number is among these examples, or those of these nodes."""
    examples = [each.meta.get("val") if isinstance(each, Node) else each for each in tree_leaves(arguments)]
    return any(map(is_complex, tree_leaves(examples)))


def standing_for(example: Any, x: Tensor) -> Tensor | Complex:
    """The value of a node, from a tensor at the Program's edge."""
    return unpaired(x) if is_complex(example) else x


def _by_schema(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = [], {}
    for position, parameter in enumerate(schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if parameter.N and isinstance(value, int):
            value = [value] * parameter.N
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _SEEN_IN_RESULT:
            keywords[parameter.name] = value
    return positional, keywords


def attribute(node: Node) -> Any:
    """The constant tensor or the subgraph that a get_attr node names."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


def op_name(node: Node) -> str:
    """Of the op that a node calls, or that it wraps, as `auto_functionalized` does a custom op."""
    ops = (each for each in (node.target, *node.args[:2]) if isinstance(each, torch._ops.OpOverload))
    return str(next(ops, None) or getattr(node.target, "__name__", node.target))


def location(node: Node) -> Location:
    """The node, and the innermost line of the model that is not PyTorch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    lines = [f"{os.path.basename(file)}:{line}" for file, line in frames if not _IN_PYTORCH.search(file)]
    return Location(f"{lines[-1] if lines else node.name} ({op_name(node)})")


def refusal(node: Node, error: PirError) -> UnsupportedError:
    return UnsupportedError(f"pirkit cannot take {op_name(node)}: {error.args[0]}").at(location(node))


def viewed_node(node: Node) -> Node | None:
    """The node whose memory this one's result shares in PyTorch."""
    if node.target is operator.getitem:
        return node.args[0] if viewed_node(node.args[0]) else None
    is_view = getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default
    return node.args[0] if is_view else None
