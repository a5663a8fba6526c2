"""The gradients of an imported model with respect to its weights, against PyTorch."""

import numpy as np
import pytest

import pirkit as pk
from tests import pretrained


def name_in(prog, tensor):
    """ONNX export renames and transposes the matrices, so each weight is found by its content."""
    for array in (tensor, tensor.T):
        for name in prog.parameters:
            if prog.state[name].shape == array.shape and np.array_equal(prog.state[name], array):
                return name, array is not tensor
    raise AssertionError(f"no parameter holds this {tensor.shape} weight")


@pytest.mark.models
def test_weight_gradients_match_pytorch():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    feed = pretrained.token_feed(2, 9)
    cotangent = np.random.default_rng(0).standard_normal((2, 9, 384), np.float32)
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    model.embeddings.word_embeddings.padding_idx = None  # it would zero that row of the true gradient
    hidden = model.eval()(**{name: torch.from_numpy(array) for name, array in feed.items()}).last_hidden_state
    hidden.backward(torch.from_numpy(cotangent))

    prog = pk.load(pretrained.minilm())
    with prog:
        gradients = pk.grad(prog.outputs["last_hidden_state"], prog.parameters.values(), cotangent)
        for name, gradient in zip(prog.parameters, gradients, strict=True):
            prog.output(f"d {name}", gradient)
    found = pk.compile(prog)(feed)

    weights = dict(model.named_parameters())
    assert len(weights) == 101
    for title, weight in weights.items():
        name, transposed = name_in(prog, weight.detach().numpy())
        # Softmax ignores a key's bias, so its gradient is rounding noise: judge it on the scale of the query's.
        scale = weights[title.replace("key.bias", "query.bias")].grad.abs().max().item()
        expected = weight.grad.numpy().T if transposed else weight.grad.numpy()
        assert np.abs(found[f"d {name}"] - expected).max() <= 1e-4 * scale, title
