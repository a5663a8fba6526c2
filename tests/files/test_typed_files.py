"""A text that people type or save reads the same however their editor writes it."""

import pytest

import pirkit as pk
from pirkit.formats.onnx_limits import op_types
from tests.ir.test_text import everything

SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "blank lines": lambda text: ("\n" * 5000 + text.replace("\n", "\n \n\n")).encode(),
    "stray spaces": lambda text: (" \t" + text.replace("\n", " \xa0\n\t ")).encode(),
    "comments": lambda text: ("# größe\n" + text.replace("\n", ' # a "note\n')).encode(),
    "no last line feed": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_programs_text(way, tmp_path):
    text = str(everything())
    (tmp_path / "model.txt").write_bytes(SAVED[way](text))
    assert str(pk.load(tmp_path / "model.txt")) == text


@pytest.mark.parametrize("way", SAVED)
def test_a_target_list(way, tmp_path):
    (tmp_path / "ops.txt").write_bytes(SAVED[way]("add\nMATMUL\nReduceSum\n"))
    assert op_types(tmp_path / "ops.txt") == {"Add", "MatMul", "ReduceSum"}
