"""The forms of every primitive, and of the composites that ONNX has an op for. Importing a file registers them."""

# Within one op, forms of one kind are tried in the order of registration, so widening comes last.
# ruff: noqa: F401, I001
from pirkit.formats.onnx_export.rows import trivial, sizes, edges, arithmetic, functions, logic, bits, movement
from pirkit.formats.onnx_export.rows import (
    indexing,
    windows,
    reductions,
    linear,
    activations,
    layers,
    sequences,
    tensors,
    widening,
)
