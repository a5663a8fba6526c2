"""Reading ONNX models. `converters/` says what each op means; the rest walks the graph."""

from pirkit.formats.onnx_import.model import ImportedModel, import_onnx

__all__ = ["ImportedModel", "import_onnx"]
