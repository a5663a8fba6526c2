"""A whole model: from its file to a program."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from pir import Program, Tensor, scope, trees
from pir.dims import Dim
from pir.dtypes import Array
from pir.errors import FormatError, Location, PirError, UnsupportedError
from pir.feed import bind_sizes
from pir.state import State
from pir.variants import Reader, Variants, assumed_margins, sizes_that_break
from pirkit.formats.file_errors import PathLike, UnknownTypeError, naming
from pirkit.formats.onnx_import.containers import Lengths, output_names
from pirkit.formats.onnx_import.graph import Frame, Importer
from pirkit.formats.onnx_import.idioms import restore_log_softmax
from pirkit.formats.onnx_import.inputs import Bindings, add_inputs
from pirkit.formats.onnx_import.meanings import opsets_of
from pirkit.formats.onnx_import.opaque import has_opaque, opaque_arguments, refuse_lacking_types
from pirkit.formats.onnx_import.source_nodes import gather_nodes
from pirkit.formats.onnx_import.tensors import element_type, read_in
from pirkit.formats.onnx_import.weight_files import WeightFiles
from pirkit.formats.onnx_nodes import all_nodes, subgraphs
from pirkit.formats.source_node import Item


@dataclass(frozen=True)
class ImportedModel:
    program: Program
    specialised_on: frozenset[str]
    """The inputs that the program is right for only as they were in the example."""
    metadata: Mapping[str, str]
    built_in_defaults: frozenset[str]
    """The inputs whose default decides a shape, and which therefore cannot be fed."""
    op_counts: Counter[str]
    """Of the model's nodes."""
    opset: int | None
    margins: Sequence[Dim]
    """Sizes that are all at least 0 where the program means what the model does."""
    outputs: Mapping[str, Any]
    """The `output_names` of each of the model's outputs."""

    def holds_for(self, feed: Mapping[str, Array]) -> bool:
        """True of a feed that does not fit the inputs, which is for a run to report."""
        types = {name: x.type for name, x in self.program.inputs.items()}
        try:
            return not sizes_that_break(self.margins, bind_sizes(types, [feed[name].shape for name in types]))
        except (KeyError, PirError):
            return True


def import_onnx(
    source: PathLike | ModelProto,
    constants: Mapping[str, Any] | None = None,
    keep_unknown: bool = False,
    sizes: Mapping[str, int] | None = None,
    example: Mapping[str, Array] | None = None,
    exact_shapes: bool = False,
    also_return: Collection[str] = (),
    keep_nodes: bool = False,
    lengths: Lengths | None = None,
    keep_opaque: bool = False,
    ranks: Mapping[str, int] | None = None,
    but_nodes: Container[str] = (),
) -> ImportedModel:
    """Read an ONNX file or ModelProto.

    `constants` binds inputs to arrays, and `sizes` dynamic dims to numbers. With `keep_unknown`, an op that has
    no meaning but has declared types is kept, so that it can be written to ONNX again. A short input that decides a
    shape takes its value from the feed `example`; with `exact_shapes` every input takes its shape from there.
    The inner tensors of a file that `also_return` names become outputs, even those that only compute a size.
    With `keep_nodes`, each node is one op, which an export can write as it was; `but_nodes` label exceptions.
    With `lengths`, inputs and outputs may be sequences and optionals. With `keep_opaque` instead, a node that works
    on those, or on strings or another type that the IR lacks, is kept like an unknown op.
    `ranks` are for inputs that declare none.
    """
    bindings = Bindings(constants or {}, sizes or {}, example or {}, exact_shapes, lengths, ranks or {})
    if isinstance(source, ModelProto):
        return _import(source, None, bindings, keep_unknown, keep_nodes, keep_opaque, but_nodes=but_nodes)
    path = Path(source)
    with naming(path), closing(WeightFiles(path)) as files:
        model = files.open_model()
        inner = (name for node in model.graph.node for name in node.output if name in also_return)
        model.graph.output.extend(ValueInfoProto(name=name) for name in inner)
        return _import(model, files, bindings, keep_unknown, keep_nodes, keep_opaque, but_nodes=but_nodes)


def _import(
    model: ModelProto,
    files: WeightFiles | None,
    bindings: Bindings,
    keep_unknown: bool = False,
    keep_nodes: bool = False,
    keep_opaque: bool = False,
    stored: Mapping[str, Array] | None = None,
    but_nodes: Container[str] = (),
) -> ImportedModel:
    graph = model.graph
    if not graph.output:
        raise FormatError("the model has no graph with outputs")
    if model.ir_version > onnx.IR_VERSION:
        raise UnsupportedError(f"the model has IR version {model.ir_version}; the newest known is {onnx.IR_VERSION}")
    importer = Importer(model, files, stored or {})
    importer.keeps_nodes, importer.but_nodes, importer.keeps_opaque = keep_nodes, but_nodes, keep_opaque
    importer.has_opaque = keep_opaque and has_opaque(model)
    frame = Frame(importer, opsets_of(model.opset_import))
    importer.meanings.check_all_known(model, frame.opsets, keep_unknown)
    if not keep_opaque:
        refuse_lacking_types(model)
    program = importer.program
    with program, scope.at_location(Location()):
        add_inputs(frame, model, bindings)
        # Before IR version 4 every initializer had to be listed among the inputs, and none could be fed.
        feedable = {value.name for value in graph.input} if model.ir_version >= 4 else set()
        frame.add_initializers(graph, bindings.constants, feedable)
        outputs = {}
        for declared, item in zip(graph.output, frame.run_graph(graph), strict=True):
            is_opaque = isinstance(item, Tensor) and item.value in importer.opaque
            if not is_opaque and (bindings.lengths is None or declared.type.HasField("tensor_type")):
                _check_output(declared, item)
            if declared.name not in outputs:
                outputs[declared.name] = output_names(declared.name, item)
                for name, result in zip(trees.leaves(outputs[declared.name]), trees.leaves(item), strict=True):
                    program.output(name, result)
    program.source_edges = _opaque_edges(graph, importer)
    computed = {name: frame.names[name] for node in graph.node for name in node.output if name}
    if keep_nodes:  # some initializers become constants, and a node that stays reads them by these names
        computed |= {each.name: frame.names[each.name] for each in graph.initializer}
    program.tensor_names = {name: x.value if isinstance(x, Tensor) else None for name, x in computed.items()}
    importer.static.fold(program.entry)
    restore_log_softmax(program)
    relied_on = importer.static.relied_on
    built_in = frozenset(program.feedable)
    program.build_in(relied_on)
    program.initializers = set(program.state)
    if keep_nodes:
        gather_nodes(program.entry, importer.static)
    specialised_on = frozenset(name for name, x in program.inputs.items() if x in relied_on)
    nodes = Counter(node.op_type for node in all_nodes(model))
    metadata = {each.key: each.value for each in model.metadata_props}
    margins = assumed_margins(program.walk(), importer.margins)
    if margins and not (bindings.example or keep_nodes):
        program.variants = Variants(program, margins, _reader(model, importer, bindings))
    opset = opsets_of(model.opset_import).get("")
    built_in -= program.feedable
    return ImportedModel(program, specialised_on, metadata, built_in, nodes, opset, margins, outputs)


def _opaque_edges(graph: GraphProto, importer: Importer) -> bytes:
    """For `restore_edges`."""
    if not importer.opaque:
        return b""
    inputs, tensors = opaque_arguments(graph)
    edges = GraphProto(input=inputs, initializer=tensors)
    for tensor in edges.initializer:
        read_in(tensor, importer.files)
    for value in graph.output:
        (edges.output if importer.program.outputs[value.name] in importer.opaque else edges.value_info).append(value)
    return edges.SerializeToString()


def _reader(model: ModelProto, importer: Importer, bindings: Bindings) -> Reader:
    """It needs no file, and holds no second copy of the main graph's weights: those come from the state."""
    in_state = importer.program.state.keys() & {tensor.name for tensor in model.graph.initializer}
    if importer.files:
        for tensor in chain((x for x in model.graph.initializer if x.name not in in_state), _inner_tensors(model)):
            if tensor.data_location == TensorProto.EXTERNAL:
                with suppress(PirError):  # it is of a branch that nothing has needed so far
                    read_in(tensor, importer.files)
    others = {name: importer.stored[name] for name in importer.program.state if name not in in_state}
    bindings = bindings._replace(constants=copy.deepcopy(dict(bindings.constants)))

    def read(sizes: Mapping[str, int], state: State) -> Program:
        stored = others | {name: state.share(name) for name in in_state}
        return _import(model, None, bindings._replace(sizes={**bindings.sizes, **sizes}), stored=stored).program

    return read


def _inner_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for node in all_nodes(model):
        yield from (tensor for each in node.attribute for tensor in (each.t, *each.tensors))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _check_output(declared: ValueInfoProto, item: Item) -> None:
    what = f"the output {declared.name!r}"
    if not isinstance(item, Tensor) or declared.type.WhichOneof("value") not in (None, "tensor_type"):
        raise UnknownTypeError(f"{what} is a sequence or an optional, where a tensor is needed")
    if (code := declared.type.tensor_type.elem_type) and (dtype := element_type(code, what)) != item.dtype:
        raise FormatError(f"{what} is declared as {dtype}, but its node gives {item.dtype}")
