"""Models of transformers, compiled in strict mode, against eager PyTorch."""

import copy

import pytest
import torch

import pirkit as pk
from tests import pretrained

pytestmark = pytest.mark.models

MINILM, DISTILGPT2, T5 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"
RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
LOADERS = {
    MINILM: "AutoModel",
    DISTILGPT2: "AutoModelForCausalLM",
    T5: "AutoModelForSeq2SeqLM",
    RESNET: "AutoModelForImageClassification",
    VIT: "AutoModelForImageClassification",
}


def load(name, **settings):
    import transformers

    return getattr(transformers, LOADERS[name]).from_pretrained(name, **settings)


def inputs_of(name, batch=2, size=None):
    if name in (RESNET, VIT):
        arrays = pretrained.image_feed(batch, size or 224)
    else:
        arrays = pretrained.token_feed(batch, size or 11, ("input_ids", "attention_mask"))
    if name == T5:
        arrays["decoder_input_ids"] = pretrained.token_feed(batch, 5, seed=1)["input_ids"]
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def strictly(function, **settings):
    return torch.compile(function, backend="pirkit", options={"strict": True}, fullgraph=True, **settings)


def assert_within_scale(found, expected, scale=None):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(scale or expected.abs().max()))


def assert_same_gradients(twin, model):
    for key, theirs in model.named_parameters():
        # Softmax cancels the keys' bias, whose gradient is only rounding: it is held to the scale of its layer's.
        peer = model.get_parameter(key.replace("key.bias", "key.weight"))
        assert_within_scale(twin.get_parameter(key).grad, theirs.grad, peer.grad.abs().max())


@pytest.mark.parametrize("name", [MINILM, T5, RESNET, VIT])
@torch.no_grad()
def test_inference(name):
    model, inputs = load(name), inputs_of(name)
    assert_within_scale(strictly(model)(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize(
    ("name", "dtype", "size", "settings"),
    [
        (MINILM, torch.float32, 11, {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
        # In float32 some ReLUs flip, so that eager's own gradients are further than this from the exact ones.
        (RESNET, torch.float64, 64, {}),
    ],
    ids=["minilm", "resnet"],
)
def test_a_training_step(name, dtype, size, settings):
    model = load(name, dtype=dtype, **settings).train()
    twin = copy.deepcopy(model)
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs_of(name, 3, size).items()}
    for function in (model, strictly(twin)):
        torch.manual_seed(0)
        sum((y * torch.randn_like(y)).sum() for y in function(**inputs).values()).backward()
    assert_same_gradients(twin, model)
    torch.testing.assert_close(dict(twin.named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize(("name", "dtype", "size"), [(MINILM, torch.float32, 11), (RESNET, torch.float64, 32)])
def test_a_lowered_model_comes_back_as_a_module(name, dtype, size):
    model = load(name, dtype=dtype)
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs_of(name, 2, size).items()}
    prog = pk.from_torch(model, inputs)
    pk.to_prim(prog)
    module = pk.to_torch(prog)
    expected, found = list(model(**inputs).values()), module(*inputs.values())
    found = found if isinstance(found, tuple) else [found]
    for ours, theirs in zip(found, expected, strict=True):
        assert_within_scale(ours.detach(), theirs.detach())
    torch.autograd.backward([*found, *expected], [torch.randn_like(y) for y in expected] * 2)
    assert_same_gradients(module, model)


def test_generate_with_a_cache_gives_eagers_tokens_and_logits():
    model = load(DISTILGPT2)
    inputs = {key: x.flip(1) for key, x in inputs_of(DISTILGPT2, size=6).items()}  # padded on the left
    settings = {"max_new_tokens": 12, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    expected, lengths = model.generate(**inputs, **settings), []
    model.forward = strictly(model.forward)
    model.register_forward_pre_hook(lambda *call: lengths.append(call[2]["input_ids"].shape[1]), with_kwargs=True)
    found = model.generate(**inputs, **settings)
    assert torch.equal(found.sequences, expected.sequences)
    assert_within_scale(torch.stack(found.logits), torch.stack(expected.logits))
    assert lengths == [6] + [1] * 11


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
@torch.no_grad()
def test_from_torch_with_dynamic_sizes(name):
    model = load(name, **({"use_cache": False} if name in (DISTILGPT2, T5) else {}))
    example, other = inputs_of(name), inputs_of(name, 3, {RESNET: 75, VIT: 224}.get(name, 20))
    shapes = {key: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for key, x in example.items()}
    found = pk.compile(pk.from_torch(model, example, shapes))({key: x.numpy() for key, x in other.items()})
    for key, expected in model(**other).items():
        assert_within_scale(torch.from_numpy(found[key]), expected)
