"""Writing ONNX models in the ops that a target has.

`rows/` holds the forms in which each op can be written, `search` picks among them, and `translation` walks the program.
"""

from pirkit.formats.onnx_export import rows  # noqa: F401  (registers the forms)
from pirkit.formats.onnx_export.model import ExportReport, write_onnx

__all__ = ["ExportReport", "write_onnx"]
