import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import pirkit as pk

SAMPLE = (Path(__file__).parents[1] / "data" / "format-1.pir").read_bytes()
HEADER_END = 8 + int.from_bytes(SAMPLE[:8], "little")


@pytest.fixture
def refusal(tmp_path):
    """The message with which a file of this content is refused. It must name the file."""

    def message(content):
        (tmp_path / "bad.pir").write_bytes(content)
        with pytest.raises(pk.PirError, match="bad.pir") as caught:
            pk.load(tmp_path / "bad.pir")
        return str(caught.value)

    return message


def edited(edit, data=SAMPLE[HEADER_END:]):
    header = json.loads(SAMPLE[8:HEADER_END])
    edit(header)
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def with_metadata(**entries):
    return edited(lambda header: header["__metadata__"].update(entries))


def with_text(change):
    """The sample with another text, and the checksum to match."""
    metadata = json.loads(SAMPLE[8:HEADER_END])["__metadata__"]
    text = change(metadata["program"])
    assert text != metadata["program"]
    checksum = zlib.crc32(f"{metadata['random_step']}\n{text}".encode())
    return with_metadata(program=text, checksums=json.dumps(json.loads(metadata["checksums"]) | {"program": checksum}))


def test_a_file_cut_anywhere_is_refused(refusal):
    for length in [*range(9, len(SAMPLE), 97), HEADER_END, len(SAMPLE) - 1]:
        assert "truncated" in refusal(SAMPLE[:length])
    for length in range(9):
        refusal(SAMPLE[:length])
    refusal(SAMPLE + b"\0")


def test_no_flipped_bit_goes_unseen(refusal):
    rng = np.random.default_rng(0)
    for position in [*range(12), *rng.integers(len(SAMPLE), size=400)]:
        damaged = bytearray(SAMPLE)
        damaged[position] ^= 1 << rng.integers(8)
        refusal(damaged)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"format_version": "3"}, "version 3, newer.*upgrade pirkit"),
        ({"format_version": "9" * 5000}, "newer"),
        ({"format_version": "one"}, "corrupt.*'one'"),
        ({"random_step": "5"}, "checksum"),
        ({"random_step": "9" * 5000}, "malformed"),
        ({"checksums": "[" * 100_000}, "malformed"),
        ({"checksums": '{"program": 0, "tensors": 3}'}, "malformed"),
        ({"program": "program {\n}\n"}, "checksum"),
    ],
)
def test_bad_metadata(tmp_path, metadata, cause):
    (tmp_path / "bad.pir").write_bytes(with_metadata(**metadata))
    with pytest.raises(pk.PirError, match=f"bad.pir: .*{cause}"):
        pk.load(tmp_path / "bad.pir")


def test_absurd_sizes_allocate_nothing(refusal):
    assert "corrupt" in refusal((2**31).to_bytes(8, "little") + SAMPLE[8:])
    assert "corrupt" in refusal(edited(lambda header: header["w"].update(shape=[10**6, 10**6])))
    huge = with_text(lambda text: text.replace("bfloat16[2]", "bfloat16[1000000000000]"))
    assert "declares 'unused' as bfloat16[1000000000000], but the file holds bfloat16[2]" in refusal(huge)


def test_tensors_must_be_what_the_program_declares(refusal):
    assert "holds int32[4, 3]" in refusal(edited(lambda header: header["w"].update(dtype="I32")))
    assert "holds float32[3, 4]" in refusal(edited(lambda header: header["w"].update(shape=[3, 4])))
    assert "F8_E5M2" in refusal(edited(lambda header: header["w"].update(dtype="F8_E5M2", shape=[48])))
    assert "missing" in refusal(edited(lambda header: header.update(v=header.pop("w"))))
    assert "no data" in refusal(with_text(lambda text: text.replace('"unused"', '"other"')))
    assert "constant is missing" in refusal(with_text(lambda text: text.replace("pir.constant.0", "pir.constant.9")))


def test_a_bad_text_with_a_good_checksum(refusal):
    assert "line " in refusal(with_text(lambda text: text.replace("matmul(", "matmull(")))
    nested = "program {\n%0 = constant() {value=" + "[" * 100_000
    assert "nested" in refusal(with_text(lambda text: nested))


def test_plain_safetensors_is_not_a_model(refusal, tmp_path):
    save_file({"w": np.ones(3)}, tmp_path / "weights.safetensors")
    assert "no program" in refusal((tmp_path / "weights.safetensors").read_bytes())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04" + bytes(30), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>Not found</html>", "not a .pir file"),
        (b"\x80\x04\x95" + bytes(30), "not a .pir file"),
        (b"program {\n\xff", "byte 10"),
        (b"program {\n  nonsense\n}\n", "line 2"),
        (b"\x08\x07\x3a\xff\xff", "ONNX"),
    ],
)
def test_files_that_are_no_model(refusal, content, cause):
    assert cause in refusal(content)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "model.onnx")
    with pytest.raises(pk.PirError, match="a pipe can be read only once"):
        pk.load(tmp_path / "model.onnx")
