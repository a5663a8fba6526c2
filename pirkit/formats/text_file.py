"""A program's text in a file."""

from __future__ import annotations

import json
from pathlib import Path

from pir import Program, parse
from pir.errors import FormatError, PirError
from pirkit.formats.file_errors import accessing


def read_text(path: Path) -> Program:
    with accessing(path, "read"):
        content = path.read_bytes()
    try:
        return parse(content.decode(json.detect_encoding(content)))  # UTF-8, or what a BOM says
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: byte {error.start} is not {error.encoding} text") from None
    except PirError as error:
        raise FormatError(f"{path}: {error}") from None
