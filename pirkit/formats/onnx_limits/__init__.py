"""What a user says that a backend takes, in ONNX's terms: reading a target, and holding a node against its limits."""

from pirkit.formats.onnx_limits.op_limits import Limits, default_attributes
from pirkit.formats.onnx_limits.target_file import Description, OpList, described, op_type_of, op_types

__all__ = ["Description", "Limits", "OpList", "described", "op_type_of", "op_types", "default_attributes"]
