"""ONNX's nodes as ops of the IR, and the converters that make them of pirkit's ops.

A converter is a rewrite. Besides pirkit's own ops, which are legalised in turn, it may call `node` for one ONNX op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from pir import Block, Operation, Tensor, dtypes
from pir.dims import Shape
from pir.ops import broadcast_to, constant
from pir.ops.stretching import joint_size, stretched_to
from pir.rewrite.folding import constant_value
from pir.rule_arguments import call_arguments
from pir.types import TensorType
from pirkit.formats.exporting import Converters, emitted
from pirkit.formats.onnx_functions import Call
from pirkit.formats.onnx_schemas import ELEMENTWISE, current_schema
from prim_rules.rewrites.axes import with_rank
from prim_rules.rewrites.registry import destination, replaced_op, result_type

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.target import OnnxTarget

_Function = TypeVar("_Function", bound=Callable[..., Any])

PREFIX = "onnx."
NODE = "onnx.node"
"""The attribute that holds an op's `Node`. Its others are ONNX's, but for `defines`."""


class Node(NamedTuple):
    op_type: str
    inputs: tuple[int, ...]
    """The place of each operand among the node's inputs."""
    outputs: tuple[int, ...]
    identity: Hashable = None
    """Keeps it apart from a node that looks the same."""
    is_source: bool = False
    """Whether it is a node of the source model, as it was."""
    foreign: Mapping[str, Any] | None = None
    """For an op that pirkit has no rule for, the attributes of its `foreign` op."""
    only_if_named: bool = False
    call: Call | None = None


CONVERTERS = Converters()
converts = CONVERTERS.register
WHOLE_AS: dict[str, list[str]] = {}
"""For each composite that has any, the ONNX op types that it can stay whole as."""


def target() -> OnnxTarget:
    return cast("OnnxTarget", destination.get())


def node_of(op: Operation) -> Node | None:
    return cast(Node | None, op.attributes.get(NODE))


def whole(op_type: str, *names: str, by_name: bool = False, shared: bool = False) -> Callable[[_Function], _Function]:
    """A composite as one ONNX op, where its arguments fit that op.

    `by_name` passes all of them as keywords. A function that is `shared` by several ops takes the op type before them.
    """

    def register(function: _Function) -> _Function:
        @converts(*names)
        @functools.wraps(function)
        def if_it_may(*args: Any, **kwargs: Any) -> Any:
            op, goal = replaced_op(), target()
            floats = {x.dtype for x in (*op.operands, *op.results)} & dtypes.FLOATS
            # Unless the op is named, only in the dtypes that every runtime has.
            is_usual = floats <= {dtypes.FLOAT16, dtypes.FLOAT32} or goal.names(op_type)
            is_empty = any(0 in x.shape for x in (*op.operands, *op.results))
            fits = goal.keeps(op_type) and len(floats) <= 1 and is_usual and not is_empty
            if fits and by_name:
                args, kwargs = (), call_arguments(op, [Tensor(x) for x in op.operands])
            result = function(*[op_type] * shared, *args, **kwargs) if fits else None
            if result is not None and goal.names(op_type):
                goal.wish_for(op_type)
            return result

        for name in names:
            WHOLE_AS[name] = list(dict.fromkeys([*WHOLE_AS.get(name, ()), op_type]))
        return function

    return register


def nodes(
    op_type: str,
    /,
    *inputs: Tensor | None,
    gives: Sequence[TensorType],
    regions: Sequence[Block] = (),
    like: Node | None = None,
    **named: Any,
) -> list[Tensor]:
    """One ONNX node. Each of `named` is an attribute or an input, whichever the opset makes it; None leaves it out."""
    schema = current_schema(op_type, target().opset)
    formals = [formal.name for formal in schema.inputs] if schema else []
    slots, attributes = {position: x for position, x in enumerate(inputs) if x is not None}, {}
    for name, value in named.items():
        if value is not None and name in formals:
            slots[formals.index(name)] = value if isinstance(value, Tensor) else constant(np.array(value, dtypes.INT64))
        elif isinstance(value, Tensor):
            content = constant_value(value.value, depth=4) if not value.type.symbols else None
            shape: Any = value.shape
            attributes[name] = value.type if content is None else np.broadcast_to(content, shape).tolist()
        elif value is not None:
            attributes[name] = value
    absorbs = op_type in ELEMENTWISE and (target().opset > 7 or op_type not in ("Max", "Min", "Sum"))
    wanted = gives[0]
    if absorbs:
        slots = {position: _unbroadcast(x, op_type) for position, x in slots.items()}
        gives = [wanted.with_shape(_joint_shape([x.shape for x in slots.values()]))]
    elif op_type == "MatMul":
        sources = {position: _unbroadcast(x, op_type) for position, x in slots.items()}
        are_whole = all(sources[position].shape[-2:] == x.shape[-2:] and x.ndim > 1 for position, x in slots.items())
        is_spanned = _joint_shape([x.shape[:-2] for x in sources.values()]) == wanted.shape[:-2]
        slots = sources if are_whole and is_spanned else slots
    made = (like or Node(op_type, (), tuple(range(len(gives)))))._replace(inputs=tuple(sorted(slots)))
    results = emitted(PREFIX + op_type, [slots[i] for i in made.inputs], gives, *regions, **attributes, **{NODE: made})
    if (op := results[0].value.op) and op.defines:  # a gradient may need the size from far below
        target().prelude.definers.update(dict.fromkeys(op.defines, op))
    if gives[0] != wanted:
        return [broadcast_to(stretched_to(results[0], wanted.shape), wanted.shape)]
    return results


def node(op_type: str, /, *inputs: Tensor | None, gives: TensorType | None = None, **named: Any) -> Tensor:
    """`nodes` for one result, by default of the type that the converter must give."""
    return nodes(op_type, *inputs, gives=[gives or result_type()], **named)[0]


def _unbroadcast(x: Tensor, op_type: str) -> Tensor:
    """ONNX's op does the broadcast itself. One that takes only some ranks gets each operand at the full one."""
    source = x
    while (op := source.value.op) and op.name in ("broadcast", "stretch"):
        source = Tensor(op.operands[0])
    limits = target().limits.get(op_type)
    return with_rank(source, x.ndim) if limits and limits.ranks else source


def _joint_shape(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    axes = range(-max(map(len, shapes)), 0)
    return tuple(joint_size(shape[axis] for shape in shapes if len(shape) >= -axis) for axis in axes)
