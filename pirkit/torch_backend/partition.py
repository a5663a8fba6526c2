"""A run of a graph's nodes that becomes one program."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from passes import prune, to_prim
from pir import Operation, Program, Tensor, Value, dims, dtypes
from pir.dims import Dim, SymDim
from pir.errors import UnsupportedError
from pir.ops.movement import inverse_permutation, transposed
from pir.types import TensorType
from pirkit import ops as pk
from pirkit.formats.torch_import.graph import NUMBER_DTYPES, GraphImporter, has_complex
from pirkit.formats.torch_import.keys import KeyedRandom, drawing_from
from pirkit.formats.torch_import.sizes import SizeTable
from pirkit.formats.torch_import.table import FASTER_IN_PYTORCH
from pirkit.formats.torch_import.tensors import dtype_of, is_dense, is_known, memory_order
from pirkit.torch_backend import ports
from pirkit.torch_backend.runner import ProgramRunner

Source = tuple[Node, int | None]
"""A node, or the size of one axis of it."""


class Partition:
    """Takes nodes one by one. What they use from before the partition becomes an input when it is first needed."""

    def __init__(
        self, given_sizes: dict[Any, Source], frozen: Collection[Node], rules: Mapping[str, Any] | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self.has_checks = False
        self._program, self._frozen = Program(), frozen
        sizes = SizeTable({symbol: dims.symbol(symbol.name) for symbol in given_sizes})
        self._size_sources = {sizes.known[symbol]: source for symbol, source in given_sizes.items()}
        self._importer = GraphImporter(sizes, self._declare, rules)
        self._inputs: dict[str, tuple[Source, ports.Reader]] = {}
        self._key: Value | None = None
        self._random = KeyedRandom(self._declared_key)

    def add(self, node: Node) -> None:
        """Raises a PirError, and takes nothing, if the node cannot be imported."""
        if node.target in FASTER_IN_PYTORCH or has_complex((node.args, node.kwargs, node)):
            reason = (
                "torch.compile leaves complex numbers and matrix factorisations to PyTorch; pk.from_torch takes them"
            )
            raise UnsupportedError(reason)
        with self._program, drawing_from(self._random):
            for used in node.all_input_nodes:  # first, so that a failure leaves no value whose op is gone
                if used.op != "get_attr":
                    self._importer.value(used)
            self._importer.add(node)
        self.nodes.append(node)
        self.has_checks |= self._importer.values[node] is None

    def ops(self) -> list[Operation]:
        return list(self._program.entry.ops)

    def finish(self, results: Sequence[Node]) -> tuple[ProgramRunner, list[Source]]:
        """What computes `results`, and what it has to be called with."""
        program = self._program
        with program:
            writers = {node.name: self._output(node) for node in results}
            layouts = {node.name: name for node in results if (name := self._layout_output(node))}
        if self._importer.rules:
            to_prim(program, rules=self._importer.rules)
        prune(program)
        arguments = {**program.inputs, **program.parameters}
        unused = [name for name in self._inputs if not arguments[name].users and not arguments[name].type.symbols]
        program.remove_arguments(unused)
        for name in unused:
            del self._inputs[name]
        self._bind_remaining_sizes()
        readers = {name: reader for name, (_, reader) in self._inputs.items()}
        return ProgramRunner(program, readers, writers, layouts), [source for source, _ in self._inputs.values()]

    def _declared_key(self) -> Value:
        self._key = self._key or self._program.input(ports.KEY, [], dtypes.UINT64).value
        return self._key

    def _declare(self, node: Node) -> Any:
        example, sizes = node.meta.get("val"), self._importer.sizes
        if isinstance(example, torch.Tensor):
            return self._declare_tensor(node, example)
        if isinstance(example, int | float):
            return example
        if type(example) not in NUMBER_DTYPES:
            raise UnsupportedError(f"pirkit cannot take a {type(example).__name__} as an operand")
        if isinstance(example, torch.SymInt) and (sizes.find(example) is not None or is_known(example >= 0)):
            return self._size(example, (node, None))
        dtype = NUMBER_DTYPES[type(example)]
        self._inputs[node.name] = (node, None), ports.number_reader(dtype)
        return self._program.input(node.name, [], dtype)

    def _size(self, size: Any, source: Source) -> Dim:
        if (found := self._importer.sizes.find(size)) is not None:
            return found
        symbol = dims.symbol(f"{source[0].name}_{source[1]}")
        self._size_sources[symbol] = source
        return self._importer.sizes.bind(size, symbol)

    def _declare_tensor(self, node: Node, example: Any) -> Tensor:
        """The input is the tensor's memory as it lies: transposed, and without the copies that `expand` implies."""
        dtype, order = dtype_of(example), memory_order(example)
        shape = [self._size(size, (node, axis)) for axis, size in enumerate(example.shape)]
        repeated = [axis for axis, size in enumerate(shape) if is_known(example.stride(axis) == 0) and size != 1]
        repeated = [axis for axis in repeated if is_known(example.size(axis) > 0)]
        stored = TensorType(dtype, tuple(1 if axis in repeated else shape[axis] for axis in order))
        role: Any = "parameter" if node in self._frozen and not stored.symbols else "input"
        read = ports.tensor_reader(order, repeated)
        self._inputs[node.name] = (node, None), ports.resolving_sign(read) if example.is_neg() else read
        x = transposed(self._program.declare(role, node.name, stored), inverse_permutation(order))
        return pk.broadcast_to(x, shape).copy()

    def _output(self, node: Node) -> ports.Writer:
        example, value = node.meta["val"], self._importer.values[node]
        if isinstance(value, SymDim) and dims.is_nonnegative(value):
            self._program.output(node.name, pk.zeros([value, 0], dtypes.BOOL))  # a size needs no kernel
            return len
        if not isinstance(example, torch.Tensor):
            self._program.output(node.name, pk.constant(value, NUMBER_DTYPES[type(example)]))
            return ports.write_number
        order = memory_order(example)
        self._program.output(node.name, transposed(value, order))
        return ports.tensor_writer(order)

    def _layout_output(self, node: Node) -> str | None:
        """For a result that does not fill its memory: the name of a new output with its offset and strides."""
        example = node.meta["val"]
        if not isinstance(example, torch.Tensor) or is_dense(example):
            return None
        layout = [self._importer.sizes.find(size) for size in (example.storage_offset(), *example.stride())]
        if None in layout or 0 in layout[1:]:
            return None
        name = f"layout of {node.name}"
        self._program.output(name, pk.stack([pk.constant(size, dtypes.INT64) for size in layout]))
        return name

    def _bind_remaining_sizes(self) -> None:
        """A symbol that is no input's size comes in as the length of an array without elements."""
        program = self._program
        types = [value.type for value in program.inputs.values()]
        mentioned = {symbol for op in program.walk() for symbol in op.mentioned_symbols()}
        mentioned |= {symbol for each in types for symbol in each.symbols}
        for symbol in sorted(mentioned - {size for each in types for size in each.shape}, key=str):
            if symbol in self._size_sources:
                self._inputs[f"size {symbol}"] = self._size_sources[symbol], ports.read_size
                program.input(f"size {symbol}", [symbol, 0], dtypes.BOOL)
