"""Telling a model file's format from its content."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

from pir.errors import FormatError
from pirkit.formats.file_errors import accessing

Format = Literal["pir", "text", "onnx"]

_HEAD_BYTES = 4096
_TEXT_START = re.compile(r"\s*(#|(program|rule)\b|\Z)")
_ONNX_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"  # the fields with which a ModelProto can begin
_LOOK_ALIKES = {
    b"PK\x03\x04": "a zip archive",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer: fetch the model with `git lfs pull`",
}


def detect_format(path: Path) -> Format:
    with accessing(path, "read"), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise FormatError(f"{path}: the file is empty")
    if head[4:9] == b"\0\0\0\0{":  # the high half of a safetensors header's length, then its JSON
        return "pir"
    if _TEXT_START.match(head.decode(text_encoding(head), errors="replace")):
        return "text"
    if head[0] in _ONNX_TAGS:
        return "onnx"
    found = next((f"; it is {what}" for start, what in _LOOK_ALIKES.items() if head.startswith(start)), "")
    raise FormatError(f"{path}: not a .pir file, a program's text or an ONNX model{found}")


def text_encoding(content: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16, as Windows PowerShell's redirection writes."""
    return "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
