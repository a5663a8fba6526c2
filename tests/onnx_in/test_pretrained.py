"""Real models, compiled, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest

import pirkit as pk
from pirkit.backend import native
from tests import pretrained

pytestmark = pytest.mark.models


def test_minilm_is_lowered_saved_and_compiled_once(tmp_path):
    prog = pk.load(pretrained.minilm())
    assert prog.outputs["last_hidden_state"].shape == ("batch_size", "sequence_length", 384)
    pk.to_prim(prog)
    pk.prune(prog)
    assert set(prog.op_counts()) <= pk.PRIMITIVES - {"read_dim"}
    pk.save(prog, tmp_path / "minilm.pir")
    executable, session = (
        pk.compile(pk.load(tmp_path / "minilm.pir")),
        onnxruntime.InferenceSession(pretrained.minilm()),
    )
    kernels = []
    for batch, length in [(1, 7), (1, 128), (8, 128)]:
        feed = pretrained.token_feed(batch, length)
        (expected,) = session.run(None, feed)
        np.testing.assert_allclose(executable(feed)["last_hidden_state"], expected, rtol=0, atol=1e-4, strict=True)
        kernels.append(native.compiled_count())
    assert len(set(kernels)) == 1


@pytest.mark.parametrize(
    ("path", "feeds"),
    [
        (
            pretrained.distilgpt2,
            [pretrained.token_feed(*size, ("input_ids", "attention_mask")) for size in [(1, 7), (3, 20)]],
        ),
        (pretrained.resnet50, [pretrained.image_feed(1, 224), pretrained.image_feed(2, 75)]),
    ],
    ids=["distilgpt2", "resnet50"],
)
def test_a_model_exported_from_pytorch(path, feeds):
    executable, session = pk.compile(pk.load(path())), onnxruntime.InferenceSession(path())
    for feed in feeds:
        (expected,) = session.run(None, feed)
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(executable(feed)["logits"], expected, rtol=0, atol=tolerance, strict=True)
