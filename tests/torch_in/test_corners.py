"""Where eager PyTorch's result depends on more than an op's formula."""

import numpy as np
import pytest
import torch

import pirkit as pk
from tests.torch_in.function_module import Function
from tests.torch_in.recorded_calls import calls_of, through_table


@pytest.mark.parametrize(
    ("shape", "dtype", "channels_last"),
    [
        ((1, 4, 6, 14), "float32", False),
        ((1, 4, 6, 126), "float32", False),
        ((1, 4, 6, 126), "float32", True),
        ((1, 2, 6, 126), "float32", True),
        ((1, 4, 2, 3, 8), "float32", True),
        ((1, 1, 8), "float32", False),
        ((1, 1, 14), "float64", False),
    ],
)
def test_nearest_resizing_reads_eagers_pixels(shape, dtype, channels_last):
    x = torch.from_numpy(np.arange(np.prod(shape), dtype=dtype).reshape(shape))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    targets = [{"size": (*shape[2:-1], size)} for size in (46, 188)] + [{"scale_factor": s} for s in (1.1, 2.1)]

    def resized(x):
        modes = ("nearest", "nearest-exact")
        return [torch.nn.functional.interpolate(x, mode=mode, **target) for mode in modes for target in targets]

    results = pk.interpret(pk.from_torch(Function(resized), (x,)), {"x": x.numpy()})
    for y, wanted in zip(results.values(), resized(x), strict=True):
        np.testing.assert_array_equal(y, wanted.numpy(), strict=True)


def test_nearest_resizing_ignores_a_scale_that_doubles_a_small_image_when_compiled():
    def resized(x):
        return torch.nn.functional.interpolate(x, scale_factor=2.1)

    x = torch.arange(36.0).reshape(1, 1, 6, 6)
    assert torch.compile(resized, backend="pirkit", options={"strict": True})(x).equal(resized(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_beside_half_precision_is_rounded_only_where_eager_rounds_it(dtype):
    def function(x):
        quotients = [torch.div(x, by, rounding_mode=mode) for by in (0.1, x.flip(0)) for mode in ("floor", "trunc")]
        return *quotients, x // 0.1, x % 0.1, x.fmod(0.1), torch.threshold(x, 0.3, 5)

    calls = calls_of(function, (torch.arange(1, 99) / 10).to(dtype))
    assert len(calls) > 8
    for call in calls:
        for found, expected in through_table(call):
            assert found.equal(expected), str(call)


def test_a_lazily_negated_view_is_read_with_its_sign():
    x = torch.tensor([1 + 2j]).conj().imag
    assert x.is_neg() and x.is_contiguous()
    assert torch.compile(lambda x: x + 1, backend="pirkit", options={"strict": True})(x).tolist() == [-1]


def test_an_op_with_a_side_effect_is_named():
    with pytest.raises(pk.PirError, match="aten._print"):
        pk.from_torch(Function(lambda x: (torch.ops.aten._print("seen"), x + 1)[1]), (torch.eye(3),))
