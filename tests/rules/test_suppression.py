"""Non-maximum suppression beside onnxruntime's, with more boxes than are settled together."""

import numpy as np
import onnxruntime
import pytest

import pirkit as pk
from tests.onnx_in.models import model, read_onnx

MODEL = model(
    "(float[i, n, 4] boxes, float[i, c, n] scores, int64[1] limit, float[1] overlap, float[1] least) => (int64[k, 3] y)"
    "{ y = NonMaxSuppression(boxes, scores, limit, overlap, least) }"
)


def scattered(rng, images, count, spread):
    corners = rng.uniform(0, spread, (images, count, 2))
    return np.concatenate([corners, corners + rng.uniform(-20, 20, corners.shape)], -1)


def feeds():
    rng = np.random.default_rng(0)
    chain = np.arange(300)[None, :, None] * [0, 1, 0, 1] + [0, 0, 1, 2]  # each overlaps only its neighbours
    cases = [
        (scattered(rng, 2, 700, 300), rng.random((2, 3, 700)), 10**12, 0.1, -1),
        (scattered(rng, 2, 700, 20), rng.random((2, 3, 700)), 150, 0.3, 0.2),
        (scattered(rng, 1, 400, 999), rng.integers(0, 4, (1, 2, 400)), 129, 0.5, 0),
        (scattered(rng, 1, 5, 9), rng.random((1, 2, 5)), 3, 0, 2),
        (scattered(rng, 1, 0, 9), rng.random((1, 2, 0)), 3, 0, 0),
        (chain, -np.arange(300).reshape(1, 1, -1), 999, 0.2, -999),
    ]
    for boxes, scores, limit, overlap, least in cases:
        given = {"boxes": boxes, "scores": scores, "overlap": [overlap], "least": [least]}
        yield {name: np.array(array, "float32") for name, array in given.items()} | {"limit": np.array([limit])}


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_it_agrees_with_onnxruntime(way, tmp_path):
    reference = onnxruntime.InferenceSession(MODEL.SerializeToString())
    prog = read_onnx(MODEL)
    if way == "compiled":
        run = pk.compile(prog)
    else:
        pk.to_prim(prog)
        pk.save(prog, tmp_path / "lowered.onnx")
        lowered = onnxruntime.InferenceSession(tmp_path / "lowered.onnx")
    for feed in feeds():
        actual = run(feed)["y"] if way == "compiled" else lowered.run(None, feed)[0]
        np.testing.assert_array_equal(actual, reference.run(None, feed)[0])
