"""Building the GraphModule of a program, and those of its regions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Tracer
from torch.fx.proxy import GraphAppendingTracer
from torch.overrides import TorchFunctionMode

import pirkit.formats.torch_export.elementwise
import pirkit.formats.torch_export.tensors  # noqa: F401  (they fill the table)
from pir import Block, Operation, Program, Value, dims, dtypes
from pir.dims import Dim, SymDim
from pir.dtypes import Array, DType
from pir.errors import ShapeError, UnsupportedError
from pir.primitive import PRIMITIVE_TABLE, requirements
from pir.requirement import Requirement
from pir.types import shape_text
from pirkit.formats.torch_export import regions
from pirkit.formats.torch_export.names import argument_names, state_paths
from pirkit.formats.torch_export.preparation import prepared
from pirkit.formats.torch_export.sizes import open_sizes, size, sizes
from pirkit.formats.torch_export.table import CONVERTERS, HELD_AS_SIGNED, aten, converted, full, in_torch, open_tracer

_CONSTANTS, _REGIONS = "_constants", "_regions"
_ATEN = torch.ops.aten
_VIEWS = frozenset(
    {_ATEN.reshape.default, _ATEN.permute.default, _ATEN.slice.Tensor, _ATEN.detach.default, _ATEN.view.dtype}
)
_OVERLAPPING = frozenset({_ATEN.expand.default, _ATEN.unfold.default})
_OPTIONAL = frozenset({_ATEN.expand.default, _ATEN.full.default, _ATEN.sym_size.int})
"""What a converter may turn out not to need."""


class ReloadingTracer(Tracer):
    """Unpickling traces a GraphModule's code again. fx would make a constant of each op that no parameter feeds."""

    proxy_buffer_attributes = True

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        with _Recording(self):
            return super().trace(*args, **kwargs)


class _Recording(TorchFunctionMode):
    def __init__(self, tracer: Any) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(function, torch._ops.OpOverload):
            return self._tracer.create_proxy("call_function", function, args, kwargs or {})
        return function(*args, **(kwargs or {}))


class _Builder:
    """The graph of one block."""

    def __init__(self) -> None:
        self.graph = Graph(tracer_cls=ReloadingTracer)
        self.module = GraphModule(torch.nn.Module(), Graph(tracer_cls=ReloadingTracer))
        self.values: dict[Value, Any] = {}
        self.sizes: dict[SymDim, Any] = {}
        self._tracer = GraphAppendingTracer(self.graph)
        self._checked: set[tuple[Dim, ...]] = set()
        self._numbers = itertools.count()

    @contextmanager
    def opened(self) -> Iterator[None]:
        tokens = open_tracer.set(self._tracer), open_sizes.set(self.sizes)
        try:
            yield
        finally:
            open_tracer.reset(tokens[0])
            open_sizes.reset(tokens[1])

    def node(self, kind: str, target: str, *arguments: Any) -> Any:
        return self._tracer.create_proxy(kind, target, arguments, {})

    def holder(self, path: Sequence[str]) -> Any:
        module = self.module
        for name in path:
            if name not in module._modules:
                module.add_module(name, torch.nn.Module())
            module = module._modules[name]
        return module

    def constant(self, array: Array) -> Any:
        name = f"c{next(self._numbers)}"
        self.holder([_CONSTANTS]).register_buffer(name, _tensor(array), persistent=False)
        return _entering(self.node("get_attr", f"{_CONSTANTS}.{name}"), array.dtype)

    def bind(self, value: Value, proxy: Any) -> None:
        self.values[value] = proxy
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, SymDim) and dim.name is not None and dim not in self.sizes:
                self.sizes[dim] = aten("sym_size.int", proxy, axis)

    def add(self, block: Block) -> list[Any]:
        for op in block.ops:
            for requirement in requirements(op):
                self._check(requirement)
            results = self._with_regions(op) if op.regions else [self._converted(op)] if op.name != "require" else []
            for value, proxy in zip(op.results, results, strict=True):
                self.bind(value, proxy)
        return [self.values[result] for result in block.results]

    def finish(self, results: Any) -> Any:
        self.graph.output(self._tracer.create_arg(results))
        for node in reversed(self.graph.nodes):
            if not node.users and node.target in _OPTIONAL:
                self.graph.erase_node(node)
        self.module.graph = self.graph
        return self.module

    def _check(self, requirement: Requirement) -> None:
        if (margins := requirement.margins) not in self._checked:
            self._checked.add(margins)
            if requirement.relation == "==":
                conditions = [operator.eq(size(requirement.left), size(requirement.right))]
            else:
                conditions = [size(margin) >= 0 for margin in margins if not dims.is_nonnegative(margin)]
            for condition in conditions:
                aten("_assert_scalar", condition, requirement.message)

    def _converted(self, op: Operation) -> Any:
        if op.name == "constant":
            array = op.attributes["value"]
            return full(array.shape, array.reshape(()), array.dtype) if array.size == 1 else self.constant(array)
        if op.name not in CONVERTERS:
            what = f"the op {op.attributes['op_type']}" if op.name == "foreign" else op.name
            raise UnsupportedError(f"to_torch: PyTorch has nothing for {what}").at(op.location)
        operands = list(op.operands)
        if PRIMITIVE_TABLE[op.name].scalar and op.name != "pow":
            small = [
                x.op.operands[0] if x.op and x.op.name == "broadcast" and x.op.block is op.block else x
                for x in operands
            ]
            operands = small if any(x.shape == op.result.shape for x in small) else operands
        return CONVERTERS[op.name](op, *(self.values[x] for x in operands), **op.attributes)

    def _with_regions(self, op: Operation) -> list[Any]:
        captures = op.captures()
        inside = [each for region in op.regions for each in region.walk()]
        used = {symbol for each in inside for symbol in each.mentioned_symbols()}
        used |= {symbol for each in inside for x in each.operands for symbol in x.type.symbols}
        symbols = sorted(used & self.sizes.keys(), key=str)
        parts = [_region_module(region, captures, symbols) for region in op.regions]
        operands = [self.values[x] for x in op.operands]
        module: Any
        match op.name:
            case "cond":
                module = regions.Cond(*parts)
            case "while":
                module = regions.While(parts[0], parts[1], len(operands), op.attributes["max_iterations"])
            case "scan":
                module = regions.Scan(parts[0], op.attributes["carried"], op.attributes["reverse"])
                stacks = [full([0, *sizes(y.shape[1:])], 0, y.dtype) for y in op.results[module.carried :]]
                operands = [aten("arange", size(op.attributes["length"])), operands, stacks]
            case _:
                module = regions.CustomGradient(parts[0], len(op.results), op.attributes.get("refusal", ""))
                operands = [operands]
        name = f"{op.name}_{next(self._numbers)}"
        self.holder([_REGIONS]).add_module(name, module)
        outer = [*(self.values[x] for x in captures), *sizes(symbols)]
        results = self.node("call_module", f"{_REGIONS}.{name}", *operands, *outer)
        return [results[place] for place in range(len(op.results))]


def _region_module(region: Block, captures: Sequence[Value], symbols: Sequence[SymDim]) -> Any:
    builder, values = _Builder(), [*region.arguments, *captures]
    with builder.opened():
        given = [builder.node("placeholder", f"x{place}") for place in range(len(values) + len(symbols))]
        builder.sizes.update(zip(symbols, given[len(values) :], strict=True))
        for value, proxy in zip(values, given, strict=False):
            builder.bind(value, proxy)
        return builder.finish(tuple(builder.add(region)))


def _tensor(array: Array) -> Any:
    """A copy, in memory of PyTorch's own."""
    dtype = dtypes.widened(array.dtype)
    bits = np.array(array, dtype, order="C").view(f"i{dtype.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, dtype.name)).clone()


def _entering(x: Any, dtype: DType) -> Any:
    if dtype in HELD_AS_SIGNED:
        return aten("view.dtype", x, in_torch(dtype))
    return converted(x, in_torch(dtype)) if dtype in dtypes.NARROW else x


def _leaving(x: Any, dtype: DType) -> Any:
    return aten("view.dtype", x, getattr(torch, dtype.name)) if dtype in HELD_AS_SIGNED else x


def _owning(x: Any, taken: set[Any]) -> Any:
    """The caller may write to a result without changing another, an argument or the state."""
    node = x.node
    while node.target in _VIEWS:
        node = node.args[0]
    is_shared = node in taken or node.op != "call_function" or node.target in (*_OVERLAPPING, operator.getitem)
    taken.add(node)
    return aten("clone", x, memory_format=torch.contiguous_format) if is_shared else x


def _declare_inputs(prog: Program, builder: _Builder) -> None:
    """Their shapes are checked, since PyTorch's ops would broadcast what does not fit."""
    given = [builder.node("placeholder", name) for name in argument_names(prog.inputs)]
    found = []
    for (name, value), x in zip(prog.inputs.items(), given, strict=True):
        x = aten("permute", x, list(range(value.ndim)))  # which fails at any other rank
        builder.values[value] = _entering(x, value.dtype)
        found += [(name, value, want, aten("sym_size.int", x, axis)) for axis, want in enumerate(value.shape)]
    builder.sizes |= {want: have for *_, want, have in reversed(found) if isinstance(want, SymDim) and want.name}
    for name, value, want, have in found:
        if unknown := dims.symbols(want) - builder.sizes.keys():
            raise ShapeError(f"to_torch: no input gives the size {min(unknown, key=str)} of input {name!r}")
        if size(want) is not have:
            aten("_assert_scalar", have == size(want), f"input {name!r} must have shape {shape_text(value.shape)}")


def _declare_state(prog: Program, builder: _Builder) -> dict[str, Any]:
    state = {**prog.parameters, **prog.buffers}
    paths = state_paths(state, {*dir(builder.module), _CONSTANTS, _REGIONS}, set(dir(torch.nn.Module())))
    attributes, updated = {}, prog.updates
    for name, value in state.items():
        *path, last = paths[name].split(".")
        tensor = _tensor(prog.state[name])
        if name in prog.parameters:
            is_trained = value.dtype in dtypes.FLOATS and name not in prog.frozen
            builder.holder(path).register_parameter(last, torch.nn.Parameter(tensor, is_trained))
        else:
            builder.holder(path).register_buffer(last, tensor)
        if value.users or name in updated:
            x = attributes[name] = builder.node("get_attr", paths[name])
            # Autograd may save what it reads, and the update must not change that.
            builder.values[value] = _entering(aten("clone", x) if name in updated else x, value.dtype)
    return attributes


def module_of(source: Program) -> Any:
    prog, builder = prepared(source), _Builder()
    with builder.opened(), prog.state.lock, torch.inference_mode(False):
        _declare_inputs(prog, builder)
        attributes = _declare_state(prog, builder)
        if (key := prog.random.argument) and key.users:
            builder.values[key] = aten("randint_like", builder.constant(np.zeros((), dtypes.INT64)), 2**53)
        builder.add(prog.entry)
        taken: set[Any] = set()
        results = [_owning(_leaving(builder.values[y], y.dtype), taken) for y in prog.outputs.values()]
        updates = {name: _owning(_leaving(builder.values[y], y.dtype), set()) for name, y in prog.updates.items()}
        for name, new in updates.items():
            target = attributes[name]
            aten("copy_", aten("detach", target) if name in prog.parameters else target, aten("detach", new))
        return builder.finish(results[0] if len(results) == 1 else tuple(results))
