"""Writing ONNX models: a Target whose legal ops are ONNX's nodes, the converters to those in `ops/`, and a writer."""

from pirkit.formats.onnx_export.model import ExportReport, write_onnx, write_simplified

__all__ = ["ExportReport", "write_onnx", "write_simplified"]
