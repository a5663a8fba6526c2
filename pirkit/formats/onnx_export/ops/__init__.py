"""The converters of the primitives, and of the composites that ONNX has an op for. Importing a file registers them."""

# ruff: noqa: F401
from pirkit.formats.onnx_export.ops import (
    activations,
    arithmetic,
    control,
    indexing,
    layers,
    movement,
    sequences,
    source,
    tensors,
)
