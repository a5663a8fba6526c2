"""`lower --check` agrees on right lowerings: of ONNX's own node cases, and of real models that are hard to judge."""

import zlib

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit.cli import main
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs
from tests import pretrained
from tests.onnx_in.suite import all_cases


def lowered_and_checked(case, folder, output="lowered.onnx", *flags):
    """The exit status, or None if the case cannot be lowered. An input that decides a shape is bound to its data."""
    model = onnx.ModelProto.FromString(case.model)
    feed = dict(zip((value.name for value in fed_inputs(model)), case.data_sets[0][0], strict=True))
    try:
        bound = import_onnx(model, example=feed).specialised_on
    except pk.PirError:
        return None
    source, output, constants = folder / "case.onnx", folder / output, folder / "constants.npz"
    source.write_bytes(case.model), output.unlink(missing_ok=True)
    np.savez(constants, **{name: feed[name] for name in bound})
    status = main(["lower", str(source), "-o", str(output), "--constants", str(constants), "--check", *flags])
    return status if output.exists() else None


def suite_cases():
    return [case for case in all_cases() if case.in_scope and "expanded" not in case.name]


@pytest.mark.parametrize("share", [40, pytest.param(1, marks=pytest.mark.slow)], ids=["a sample", "all"])
def test_the_onnx_suite(tmp_path, share):
    cases = [case for case in suite_cases() if zlib.crc32(case.name.encode()) % share == 0]
    statuses = {case.name: lowered_and_checked(case, tmp_path) for case in cases}
    assert not [name for name, status in statuses.items() if status not in (0, None)]
    assert list(statuses.values()).count(0) > 0.9 * len(cases)


def float16_minilm(folder):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(
        convert_float_to_float16(onnx.load(pretrained.minilm()), keep_io_types=True), path := folder / "half.onnx"
    )
    return path


def qdq_resnet(folder):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Images(CalibrationDataReader):
        feeds = iter([pretrained.image_feed(2, 64)])

        def get_next(self):
            return next(self.feeds, None)

    quantize_static(pretrained.resnet50(), path := folder / "qdq.onnx", Images(), per_channel=True)
    return path


MODELS = [
    pytest.param(lambda folder: pretrained.int8_minilm(), id="int8 MiniLM"),
    pytest.param(float16_minilm, id="float16 MiniLM"),
    pytest.param(qdq_resnet, id="QDQ ResNet", marks=pytest.mark.slow),
    pytest.param(lambda folder: pretrained.piper(), id="piper", marks=pytest.mark.slow),
    pytest.param(lambda folder: pretrained.kokoro(), id="Kokoro", marks=pytest.mark.slow),
]


@pytest.mark.models
@pytest.mark.parametrize("source", MODELS)
def test_a_real_model(pirkit, tmp_path, source):
    report = pirkit(f"lower {source(tmp_path)} -o lowered.onnx --check --json")
    assert report["verdict"] == "agree" and report["nodes"]["count"] > 100
