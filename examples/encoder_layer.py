"""Write a transformer's encoder layer, with random weights, as model.onnx: a model to try the commands on."""

import numpy as np

import pirkit as pk

rng = np.random.default_rng(0)

with pk.Program() as prog:

    def dense(x, name, width):
        weight = rng.standard_normal((x.shape[-1], width), "float32") / x.shape[-1] ** 0.5
        return x @ prog.parameter(name, weight)

    def norm(x, name):
        return pk.layer_norm(x, [16], prog.parameter(name, rng.uniform(0.5, 1.5, 16).astype("float32")))

    x = prog.input("x", ["batch", 8, 16], "float32")
    scores = dense(x, "query", 16) @ dense(x, "key", 16).swapaxes(1, 2) / 4
    h = norm(x + pk.softmax(scores) @ dense(x, "value", 16), "gain_1")
    prog.output("y", norm(h + dense(pk.gelu(dense(h, "up", 64)), "down", 16), "gain_2"))

pk.save(prog, "model.onnx", opset=20)
