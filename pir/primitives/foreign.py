"""An op of a model format that pirkit has no meaning for: it has types, and can only be written back."""

from __future__ import annotations

from typing import Any, NoReturn

from pir import dtypes
from pir.dims import SymDim
from pir.errors import UnsupportedError
from pir.primitive import define
from pir.primitives.checks import expect, expect_fresh
from pir.types import TensorType, as_shape


def _foreign_type(
    *operands: TensorType,
    domain: str,
    op_type: str,
    version: int,
    attributes: tuple[str, ...],
    inputs: tuple[bool, ...],
    outputs: tuple[bool, ...],
    types: Any,
    defines: tuple[SymDim, ...],
    inner_ops: tuple[tuple[str, str, int], ...] = (),
    captures: tuple[str, ...] = (),
    opaque: tuple[bool, ...] = (),
) -> list[TensorType]:
    """`inputs` and `outputs` say which slots are filled; `types` has a dtype and a shape for each result.

    `inner_ops` has the domain, type and version of the ops in its attributes' subgraphs, which read the last
    operands by the names in `captures`. `opaque` says which operands and results only stand for what the IR lacks.
    """
    expect(sum(inputs) == len(operands) and sum(outputs) == len(types), "foreign", "its slots must be filled", op_type)
    expect_fresh("foreign", defines)
    return [TensorType(dtypes.as_dtype(dtype), as_shape(shape)) for dtype, shape in types]


def _refuse(*operands: Any, domain: str, op_type: str, **_: Any) -> NoReturn:
    raise UnsupportedError(
        f"the op {op_type} of the domain {domain or 'ai.onnx'} cannot be run or differentiated; "
        "register a composite under its name before loading the model"
    )


define("foreign", _foreign_type, _refuse, vjp=_refuse, execute=lambda op, *_: _refuse(**op.attributes), structural=True)
