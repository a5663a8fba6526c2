"""What eager PyTorch refuses, pirkit refuses too, by either way in."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pirkit as pk
from tests.torch_in.compiling import compiled
from tests.torch_in.function_module import Function

pytestmark = pytest.mark.usefixtures("interpreted")


def imported(function, example):
    prog = pk.from_torch(Function(function), example)
    return lambda x: torch.tensor(pk.interpret(prog, {"x": x.numpy()})["output"])


def as_compiled(function, example):
    return compiled(function)


def table():
    return torch.arange(6.0).view(3, 2)


@pytest.mark.parametrize("way_in", [pytest.param(imported, marks=pytest.mark.slow), as_compiled])
@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (torch.bernoulli, 1.0, 1.5),
        (lambda x: F.binary_cross_entropy(x, torch.ones(1)), 0.5, 1.5),
        (lambda q: torch.quantile(table(), q), 0.3, -0.01),
        (lambda q: torch.nanquantile(table()[0, :1], q), 1.0, 1.5),
        (lambda i: table().index_add(0, i, torch.ones(1, 2)), 2, -1),
        (lambda i: table().index_copy(0, i, torch.ones(1, 2)), 2, -1),
        (lambda i: F.max_unpool1d(torch.ones(2, 1), torch.stack([i, i * 0]), 2), 1, 2),
        (lambda i: torch.searchsorted(torch.ones(1), torch.ones(1), sorter=i), 0, 7),
    ],
)
def test_a_value_out_of_range(way_in, function, good, bad):
    good, bad = torch.tensor([good]), torch.tensor([bad])
    ours = way_in(function, good)
    assert_close(ours(good), function(good))
    with pytest.raises((RuntimeError, IndexError)):
        function(bad)
    with pytest.raises(pk.PirError):
        ours(bad)


@pytest.mark.parametrize(
    ("function", "dtype", "good", "bad"),
    [
        (torch.full_like, torch.uint8, -1, 300),
        (torch.full_like, torch.float32, float("inf"), 1e300),
        (lambda x, v: x.masked_fill(x > 1, v), torch.float16, -1e4, -1e9),
        (lambda x, v: x.clamp(max=v), torch.int8, 127, 128),
        (lambda x, v: torch.add(x, x, alpha=v), torch.uint8, 200, 300),
        (lambda x, v: torch.where(x > 1, x, v), torch.uint8, 255, 256),
        (lambda x, v: F.pad(x, (1, 1), value=v), torch.uint8, 255, 256),
        (lambda x, v: x.scatter(0, x[:1].long(), v), torch.uint8, 255, 256),
        (lambda x, v: torch.threshold(x, 1, v), torch.uint8, 255, 256),
        (torch.pow, torch.int64, 3, -1),
        (lambda x, v: x[:v].max(), torch.float32, 1, 0),
    ],
)
@pytest.mark.slow
def test_a_number_out_of_range(function, dtype, good, bad):
    x = torch.tensor([1, 2], dtype=dtype)
    assert_close(imported(lambda x: function(x, good), x)(x), function(x, good))
    with pytest.raises(RuntimeError):
        function(x, bad)
    with pytest.raises(pk.PirError):
        imported(lambda x: function(x, bad), x)(x)


@pytest.mark.filterwarnings("ignore:pirkit runs")
def test_a_compiled_overflow_raises_as_in_eager():
    x = torch.ones(2, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(lambda x: x.masked_fill(x > 0, -1e9), strict=False)(x)
    assert_close(compiled(lambda x: torch.where(x > 1, x, -1e9))(x), torch.where(x > 1, x, -1e9))
