"""At sizes for which a traced graph does not hold, a program fails, and so does a file that is written from it."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

import pirkit as pk
from tests.torch_in.function_module import Function


def runners(prog, folder):
    pk.save(prog, folder / "m.pir")
    pk.save(prog, folder / "m.onnx")
    loaded, session = pk.load(folder / "m.pir"), onnxruntime.InferenceSession(folder / "m.onnx")
    return [lambda feed: pk.interpret(loaded, feed)["output"], lambda feed: session.run(None, feed)[0]]


def assert_right_or_refused(prog, module, feeds, refused, folder):
    for run in runners(prog, folder):
        for key, feed in feeds.items():
            if key in refused:
                with pytest.raises(Exception, match="exported for|traced for|ONNXRuntimeError"):
                    run(feed)
            else:
                expected = module(*map(torch.from_numpy, feed.values())).numpy()
                np.testing.assert_allclose(run(feed), expected, rtol=1e-5, strict=True)


def rows(count):
    return np.arange(1, 1 + 3 * count, dtype="float32").reshape(count, 3)


def asks_in_vain(x, mask="given"):
    return x * 2 if x.shape[0] > 1 and mask is None else -x


def expands_unless_alone(x):
    row = x.sum(0, keepdim=True)
    return row.expand(x.shape[0], -1) + x if x.shape[0] != 1 else row + x


def causal_unless_alone(x):
    return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[0] > 1))


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x * 2 if x.shape[0] > 4 else -x, {0, 1, 3}),
        (lambda x: x.squeeze().sum(0), {1}),
        (lambda x: x.squeeze(0).softmax(0), {1}),
        (lambda x: x.squeeze().reshape(-1, 3) + x.squeeze(1), {}),
        (lambda x: (x[:, 0] > 0).nonzero().squeeze().sum(0, keepdim=True), {1}),
        (lambda x: x[:2].mean(0), {0, 1}),
        (lambda x: x[x.shape[0] - 2 :].mean(0), {0, 1}),
        (lambda x: x.sum() + max(x.shape[0], 1), {0}),
        (lambda x: x * 2 if x.shape[0] == 1 else -x, {1}),
        (lambda x: x.sum() + (1 if x.numel() else 5), {0}),
        (lambda x: x * 2 if (x.shape[0] == 1) | (x.shape[0] == 3) else -x, {1, 3}),
        (lambda x: x * 2 if x.shape[0] / 2 > 0.6 else -x, {0, 1}),
        (asks_in_vain, {}),
        (expands_unless_alone, {}),
        (causal_unless_alone, {0}),
    ],
)
def test_only_the_sizes_that_the_trace_misses_are_refused(function, refused, tmp_path):
    prog = pk.from_torch(Function(function), rows(6), [{0: Dim.AUTO}])
    assert_right_or_refused(prog, function, {n: {"x": rows(n)} for n in (0, 1, 3, 5)}, refused, tmp_path)


def test_the_bounds_of_a_dim(tmp_path):
    prog = pk.from_torch(Function(torch.neg), rows(4), [{0: Dim("n", min=3, max=5)}])
    assert_right_or_refused(prog, torch.neg, {n: {"x": rows(n)} for n in (2, 3, 5, 6)}, {2, 6}, tmp_path)


def test_a_branch_that_takes_two_small_sizes(tmp_path):
    class Both(nn.Module):
        def forward(self, x, y):
            return x.sum() * y.sum() if x.shape[0] == 1 and y.shape[0] == 1 else x.sum() - y.sum()

    prog = pk.from_torch(Both(), (rows(2), rows(3)), [{0: Dim("n")}, {0: Dim("m")}])
    feeds = {(n, m): {"x": rows(n), "y": rows(m)} for n in (1, 2) for m in (1, 4)}
    assert_right_or_refused(prog, Both(), feeds, {(1, 1)}, tmp_path)


@pytest.mark.slow
def test_a_model_of_transformers_runs_at_batch_1_and_length_1():
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
    model = transformers.LlamaModel(config).eval()
    prog = pk.from_torch(model, {"input_ids": torch.randint(50, (2, 7))}, {"input_ids": [Dim.AUTO, Dim.AUTO]})
    for ids in (torch.randint(50, shape) for shape in ((1, 5), (3, 1), (1, 1))):
        found = pk.interpret(prog, {"input_ids": ids.numpy()})["last_hidden_state"]
        np.testing.assert_allclose(found, model(ids)[0].detach(), atol=1e-5)


def test_a_file_squeezes_as_it_was_traced(tmp_path):
    module = Function(lambda x: x.squeeze().sum(0))
    torch.export.save(
        torch.export.export(module, (torch.ones(4, 3),), dynamic_shapes=[{0: Dim("n")}]), tmp_path / "m.pt2"
    )
    assert_right_or_refused(pk.load(tmp_path / "m.pt2"), module, {n: {"x": rows(n)} for n in (1, 2)}, {1}, tmp_path)
