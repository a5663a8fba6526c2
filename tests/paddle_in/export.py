"""Exporting with Paddle. `python -m tests.paddle_in.export` rewrites the archive of cases that CI reads."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
import paddle
from paddle.static import InputSpec

from tests.paddle_in.cases import CASES, real
from tests.paddle_in.stored import ARCHIVE

SIZES = ({"n": 2, "t": 3, "s": 4, "h": 7, "w": 6}, {"n": 3, "t": 5, "s": 2, "h": 6, "w": 9})


class Wrapper(paddle.nn.Layer):
    def __init__(self, function, layers):
        super().__init__()
        self.function = function
        self.parts = paddle.nn.LayerDict({name: make() for name, make in layers.items()})
        self.by_name = dict(self.parts.items())

    def forward(self, x0, x1=None, x2=None, x3=None):  # Paddle cannot export a function of *inputs
        return self.function(*[x for x in (x0, x1, x2, x3) if x is not None], **self.by_name)


def draw(random, spec, sizes):
    shape = [sizes.get(size, size) for size in spec.shape]
    sample = random.uniform if spec.dtype.startswith("float") else random.integers
    return np.asarray(sample(spec.low, spec.high, shape), spec.dtype)


def export(layer, inputs, folder, all_sizes=SIZES):
    """Write the model, and io.npz with what Paddle computes from the saved model: x0_0, y0_0 and so on."""
    layer.eval()
    specs = [
        InputSpec([None if isinstance(size, str) else size for size in each.shape], each.dtype, f"x{position}")
        for position, each in enumerate(inputs)
    ]
    paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), str(folder / "model"))
    saved = paddle.jit.load(str(folder / "model"))
    saved.eval()
    random, arrays = np.random.default_rng(0), {}
    for run, sizes in enumerate(all_sizes):
        feed = [draw(random, each, sizes) for each in inputs]
        with paddle.no_grad():
            results = saved(*map(paddle.to_tensor, feed))
        results = results if isinstance(results, list | tuple) else [results]
        arrays |= {f"x{position}_{run}": x for position, x in enumerate(feed)}
        arrays |= {f"y{position}_{run}": y.numpy() for position, y in enumerate(results)}
    np.savez(folder / "io.npz", **arrays)


def export_case(name, folder):
    function, inputs, layers = CASES[name]
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        layer = Wrapper(function, layers)
        for parameter in layer.parameters():  # a weight of ones or a bias of zeros would hide a mix-up
            parameter.set_value(parameter + paddle.rand(parameter.shape) / 2)
        export(layer, inputs, folder)


def export_architecture(name, side, folder):
    paddle.seed(0)
    model = getattr(paddle.vision.models, name)(num_classes=10)
    export(model, [real("n", 1 if name == "LeNet" else 3, side, side)], folder, [{"n": 2}])


def write_archive():
    with tempfile.TemporaryDirectory() as temporary:
        for name in CASES:
            export_case(name, Path(temporary, name))
        with zipfile.ZipFile(ARCHIVE, "w") as archive:
            for path in sorted(Path(temporary).glob("*/*")):
                entry = zipfile.ZipInfo(path.relative_to(temporary).as_posix())
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    write_archive()
