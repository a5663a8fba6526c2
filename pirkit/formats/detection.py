"""Telling a model file's format from its content."""

from __future__ import annotations

import re
import zipfile
from json import detect_encoding as text_encoding
from pathlib import Path
from typing import Literal

from pir.errors import FormatError
from pirkit.formats.file_errors import accessing

Format = Literal["pir", "text", "onnx", "paddle", "pt2"]

_HEAD_BYTES = 4096
_TEXT_START = re.compile(r"\s*(#|(program|rule)\b|\Z)")
_JSON_START = re.compile(r'\s*\{\s*("|\Z)')
_PDMODEL_START = re.compile(rb"\x0a[\x80-\xff]*[\x00-\x7f]\x08\x00\x10\xff")  # a first block: number 0, parent -1
_ONNX_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"  # the fields with which a ModelProto can begin
_ZIP_START = b"PK\x03\x04"
_LOOK_ALIKES = {
    _ZIP_START: "a zip archive, but no whole .pt2 file of torch.export.save",
    b"\x93NUMPY": "a NumPy array",
    bytes(16): "perhaps a Paddle model's .pdiparams: load the .json beside it",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer: fetch the model with `git lfs pull`",
}


def detect_format(path: Path) -> Format:
    with accessing(path, "read"):
        if path.is_fifo():
            raise FormatError(f"{path}: a pipe can be read only once; save the model to a file first")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    if not head:
        raise FormatError(f"{path}: the file is empty")
    if head[4:9] == b"\0\0\0\0{":  # the high half of a safetensors header's length, then its JSON
        return "pir"
    if head.startswith(_ZIP_START) and _is_pt2(path):
        return "pt2"
    text = head.decode(text_encoding(head), errors="replace")
    if _JSON_START.match(text):
        return "paddle"
    if _PDMODEL_START.match(head) or path.suffix == ".pdmodel":
        raise _old_paddle_format(path)
    if _TEXT_START.match(text):
        return "text"
    if head.startswith(b'"builtin.module"'):
        raise FormatError(f"{path}: pirkit writes MLIR, but does not read it; to check a file, use `lower --check`")
    if head[0] in _ONNX_TAGS:
        return "onnx"
    found = next((f"; it is {what}" for start, what in _LOOK_ALIKES.items() if head.startswith(start)), "")
    raise FormatError(f"{path}: not a .pir file, a program's text, or an ONNX or Paddle model{found}")


def _is_pt2(path: Path) -> bool:
    try:
        with accessing(path, "read"), zipfile.ZipFile(path) as archive:
            entries = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
    if entries.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        return False
    if path.suffix.lower() != ".pt2":  # only that name tells the user that loading can run code
        raise FormatError(f"{path}: this is a PyTorch archive, which can run code; if you trust it, name it .pt2")
    return True


def _old_paddle_format(path: Path) -> FormatError:
    return FormatError(
        f"{path}: this is Paddle's old .pdmodel format, and pirkit reads the .json of Paddle 3.\n"
        "  Export the model again with paddle.jit.save in paddlepaddle 3, or convert it and keep its .pdiparams:\n"
        "    import paddle\n"
        "    with paddle.pir_utils.OldIrGuard():\n"
        f"        old = paddle.static.deserialize_program(open({str(path)!r}, 'rb').read())\n"
        "    new = paddle.pir.translate_to_pir(old.desc)\n"
        f"    paddle.base.core.serialize_pir_program(new, {str(path.with_suffix('.json'))!r})"
    )
