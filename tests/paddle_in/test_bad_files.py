"""A truncated, mismatched or absurd file gets a PirError that names it."""

import json
import shutil

import numpy as np
import pytest

import pirkit as pk
from tests.paddle_in.building import Builder, record, tensor_type
from tests.paddle_in.stored import MODELS


@pytest.fixture
def model(tmp_path):
    shutil.copytree(MODELS / "cond_while", tmp_path, dirs_exist_ok=True)
    return tmp_path / "model.json"


def refused(path, cause):
    with pytest.raises(pk.PirError, match=cause) as caught:
        pk.load(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_every_truncation_of_the_weights(model):
    weights = model.with_suffix(".pdiparams")
    whole = weights.read_bytes()
    for length in range(len(whole)):
        weights.write_bytes(whole[:length])
        refused(model, r"model\.pdiparams is truncated")


def test_truncations_of_the_program(model):
    whole = model.read_bytes()
    for length in range(1, len(whole), 211):
        model.write_bytes(whole[:length])
        refused(model, "truncated")


def test_weights_that_are_missing_too_long_or_of_another_model(model):
    weights = model.with_suffix(".pdiparams")
    weights.write_bytes(weights.read_bytes() + b"\0")
    refused(model, "1 bytes follow its 2 parameters")
    shutil.copy(MODELS / "lenet" / "model.pdiparams", weights)
    refused(model, r"'linear_15.b_0' must be float32\[4\], but is float32\[6\]")
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    refused(model, "no .pdiparams file")
    weights.unlink()
    refused(model, r"cannot read .*model\.pdiparams")


def test_each_byte_of_a_records_header_is_checked(model):
    weights = model.with_suffix(".pdiparams")
    whole = weights.read_bytes()
    for place in range(24):
        weights.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        refused(model, r"model\.pdiparams")


def test_a_huge_parameter_allocates_nothing(tmp_path):
    builder = Builder()
    path = builder.save(tmp_path, builder.parameter("w", [2**35]))
    path.with_suffix(".pdiparams").write_bytes(bytes(16) + b"\x09\0\0\0\x08\x05\x10\x80\x80\x80\x80\x80\x01")
    refused(path, "truncated")


def test_weights_beside_a_model_that_has_none(tmp_path):
    builder = Builder()
    path = builder.save(tmp_path, builder.input("x", [1]))
    path.with_suffix(".pdiparams").write_bytes(record(np.ones(1)))
    refused(path, "does not match")


def test_other_files_of_paddles(model):
    refused(model.with_suffix(".pdiparams"), "load the .json beside it")
    for name in ("model.pdmodel", "__model__"):
        (model.parent / name).write_bytes(bytes.fromhex("0abd26080010ffffffffffffffffff011a1c"))
        assert "translate_to_pir" in refused(model.parent / name, "old .pdmodel format.*\n.*paddle.jit.save")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"architectures": ["BertModel"]}', "not a model that paddle.jit.save wrote"),
        ('{"base_code": {"magic": "pir", "version": 5}}', "version 5; the newest known is 4"),
        ('{"base_code": {"magic": "pir", "version": 4}}', "lacks the field 'program'"),
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
        ('{"a": ' + "9" * 100_000 + "}", "not valid JSON"),
    ],
    ids=["other", "newer", "bare", "nested", "number"],
)
def test_json_that_is_no_model(text, cause, model):
    model.write_text(text)
    refused(model, cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_reads_the_same(encoding, model):
    before = str(pk.load(model))
    model.write_text("\n" + json.dumps(json.loads(model.read_text()), indent=2), encoding, newline="\r\n")
    assert str(pk.load(model)) == before


def test_all_unsupported_ops_are_listed_at_once(tmp_path):
    builder = Builder()
    x = builder.op("yolo_box", builder.op("yolo_box", builder.input("x", [1])))
    branches = [builder.region(lambda name=name: [builder.op(name, x)]) for name in ("erfinv_", "7.fused")]
    path = builder.save(tmp_path, builder.op("if", x, regions=branches))
    refused(path, r"not supported: 7\.fused \(1\), erfinv \(1\), yolo_box \(2\)")


def nested_ifs(builder, x, depth=40):
    branches = [lambda: [nested_ifs(builder, x, depth - 1) if depth else x], lambda: [x]]
    return builder.op("if", x, regions=[builder.region(branch) for branch in branches])


def growing_loops(builder, x, depth=30):
    def body():
        pair = builder.op("0.combine", -depth, growing_loops(builder, x, depth - 1) if depth > 1 else x)
        return [x, builder.op("concat", pair, builder.ints(0))]

    return builder.op("while", x, x, regions=[builder.region(body, [-depth])])


def from_a_closed_region(builder, x):
    inner = []
    branches = [builder.region(lambda: inner.append(builder.op("exp", x)) or [x]) for _ in range(2)]
    builder.op("if", x, regions=branches)
    return inner[0]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda b, x: b.op("exp", x + 1), "reads %2, which nothing before it defines"),
        (from_a_closed_region, "nothing before it defines"),
        (lambda b, x: b.op("full", shape=[10**6, 10**6], value=0.0, dtype="float32"), "limit is .* elements"),
        (lambda b, x: b.input("big", [10**12]), "limit is .* elements"),
        (lambda b, x: b.op("tile", x, b.ints(10**12)), "limit is .* elements"),
        (lambda b, x: b.op("split_with_num", x, b.ints(0), num=10**12), "asks for 1000000000000 parts"),
        (lambda b, x: b.op("unbind", b.op("tile", x, b.ints(10**9)), axis=0), "must have shape"),
        (lambda b, x: b.input("z", [1], "c64"), "element type '0.t_c64'"),
        (lambda b, x: b.input("x", [1]), "two inputs of one name"),
        (lambda b, x: b.op("softmax", x), "attribute 'axis' is missing"),
        (lambda b, x: b.op("relu", x, types=[tensor_type([])] * 2)[1], "by-product"),
        (lambda b, x: b.op("meshgrid", b.op("0.combine", *[x] * 3000)), "3000 axes"),
        (nested_ifs, "nested more than 32 deep"),
        (growing_loops, "too many loops"),
    ],
)
def test_an_absurd_program(build, cause, tmp_path):
    builder = Builder()
    refused(builder.save(tmp_path, build(builder, builder.input("x", [1]))), cause)


def test_an_attribute_must_be_what_its_tag_says(model):
    model.write_text(model.read_text().replace('"0.a_str"', '"0.a_bool"', 1))
    refused(model, "expected bool, found str")
