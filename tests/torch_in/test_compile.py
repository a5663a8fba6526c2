import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pirkit as pk
from pirkit.torch_backend import runner
from tests.torch_in.compiling import assert_same_step, compiled


@pytest.fixture
def programs(monkeypatch):
    """The programs that the backend builds, before they are lowered."""
    built, lower = [], runner.lowered_copy
    monkeypatch.setattr(runner, "lowered_copy", lambda prog: built.append(prog) or lower(prog))
    return built


def test_a_training_step_has_eagers_gradients_and_running_statistics():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten())
    assert_same_step(model, torch.randn(3, 2, 6, 6))


def test_high_level_ops_arrive_whole_and_attention_saves_no_scores(programs, interpreted):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu", batch_first=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        y = compiled(lambda x: layer(x).softmax(-1))(torch.randn(3, 7, 8))
    y.sum().backward()
    assert {"attention", "layer_norm", "gelu", "dropout", "softmax"} <= set(programs[0].op_counts())
    assert saved and not any(shape[-2:] == (7, 7) for shape in saved)


def test_one_graph_trains_on_all_shapes(programs, interpreted):
    model = nn.Sequential(nn.Embedding(9, 8, 0), nn.TransformerEncoderLayer(8, 2, 16, 0.0), nn.RMSNorm(8))
    twin = copy.deepcopy(model)
    ours = compiled(twin, dynamic=True)
    for shape in ((5, 3), (4, 6)):
        assert_same_step(model, torch.randint(9, shape), twin=twin, ours=ours)
    assert len(programs) == 2


def test_sizes_and_python_numbers_may_change(interpreted):
    def function(x, count, shift, scale):
        y = F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear")[0, 0, :count].roll(shift, 0)
        return y / x.shape[0] ** 0.5 * scale + torch.arange(y.shape[1]), x.flatten()[1::2] + shift, x.shape[0] * 2

    ours = compiled(function, dynamic=True)
    for rows, *numbers in ((5, 3, -2, 0.5), (7, 4, -3, 0.25), (6, 20, 2, 2.0)):
        x = torch.randn(rows, rows + 3)
        assert_close(ours(x, *numbers), function(x, *numbers))


def test_an_int_that_changes_may_be_negative(interpreted):
    def function(x, k):
        return x.roll(k, 0), x.tril(k), F.pad(x, (k, 1)), x[k]

    ours, x = compiled(function, dynamic=True), torch.randn(5, 6)
    for k in (-2, -3):
        assert_close(ours(x, k), function(x, k))


def test_a_size_that_is_rounded_to_digits_is_left_to_python(interpreted):
    ours = compiled(lambda x: x * round(x.shape[0] / 3, 1), dynamic=True, strict=False)
    with pytest.warns(UserWarning, match="round"):
        assert_close(ours(torch.ones(7)), torch.full([7], 2.3))


def test_a_draw_may_be_bounded_by_a_size(interpreted):
    ours = compiled(lambda x: torch.randint(-1, x.shape[0], (200,)), dynamic=True)
    assert [ours(torch.ones(size)).unique().tolist() for size in (2, 3)] == [[-1, 0, 1], [-1, 0, 1, 2]]


def test_sizes_that_depend_on_data(interpreted):
    def function(x):
        count = (x > 0).sum().item()
        return x[x > 0] * 2, x.new_ones(count), x * x.max().item()

    ours = compiled(function)
    for x in (torch.randn(8), -torch.rand(8)):
        assert_close(ours(x), function(x))


def test_writes_views_and_strides_are_eagers():
    def function(x, state):
        state[1:].add_(x[0, 1:])
        y = x.t() * 2
        y[0].zero_()
        return y, y[1:, ::2], x.view(-1), y.clone(), (x + 1).expand(2, 3, 4), y.as_strided((2, 2), (1, 2), 1) + 1

    x, states = torch.randn(3, 4), [torch.ones(4), torch.ones(4)]
    ours, eager = compiled(function)(x, states[0]), function(x, states[1])
    assert_close(ours, eager, check_stride=True)
    assert_close(*states)
    memories = [[y.untyped_storage().data_ptr() for y in (x, *results)] for results in (ours, eager)]
    assert [memories[0].index(each) for each in memories[0]] == [memories[1].index(each) for each in memories[1]]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_with_gaps_has_eagers_strides(dynamic, interpreted):
    def function(x):
        return torch.empty_strided(x.shape, (2 * x.shape[1], 2)).copy_(x)

    ours = compiled(function, dynamic)
    for x in (torch.randn(3, 4), torch.randn(2, 5)):
        assert_close(ours(x), function(x), check_stride=True)


def test_inputs_that_overlap_see_each_others_writes(interpreted):
    def function(a, b):
        return a.mul_(2)[:3] + b[:3]

    xs = [torch.arange(8.0), torch.arange(8.0)]
    assert_close(*((each(x[:5], x[2:]), x) for each, x in zip((compiled(function), function), xs, strict=True)))


def test_equal_results_have_memory_of_their_own():
    def function(x):
        return x + 1, x + 1, x.clone(), x * 1, torch.zeros(3), torch.zeros(3), torch.tensor([1.0, 2, 3])

    ours, x = compiled(function), torch.arange(3.0)
    for _ in range(2):
        results = ours(x)
        for y in results:
            y.add_(10)
        assert_close(results, [y + 10 for y in function(torch.arange(3.0))])


@pytest.mark.parametrize(
    ("make", "is_lent"),
    [
        (lambda: torch.randn(3, 4, dtype=torch.bfloat16), True),
        (lambda: torch.randn(5, 4)[2:].t(), True),
        (lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), True),
        (lambda: torch.randn(1, 4).expand(3, 4), True),
        (lambda: torch.randn(3, 8)[:, ::2], False),
    ],
)
def test_a_tensor_is_copied_only_if_it_has_gaps(make, is_lent, monkeypatch):
    addresses = []

    def executable(prog, threads):
        return lambda feed: addresses.extend(a.ctypes.data for a in feed.values()) or pk.interpret(prog, feed)

    monkeypatch.setattr(runner, "Executable", executable)
    x = make()
    assert_close(compiled(lambda x: x * 3)(x), x * 3, check_stride=True)
    assert (addresses == [x.data_ptr()]) == is_lent
    assert x.untyped_storage().resizable()


@torch.no_grad()
def test_any_change_to_the_weights_is_seen():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    ours = compiled(model)
    for change in (lambda: None, lambda: model.weight.data.mul_(2), lambda: model.bias.detach().numpy().fill(3)):
        change()
        assert_close(ours(x), model(x))


@torch.no_grad()
def test_frozen_weights_are_state_of_their_own_module(programs):
    models, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
    call = compiled(lambda model, x: model(x), frozen=True)
    for _ in range(2):
        for model in models:
            assert_close(call(model, x), model(x))
        models[0].weight.mul_(2)
        models[1].weight = nn.Parameter(torch.randn(3, 4))
    assert [len(prog.parameters) for prog in programs] == [2]
    weight = weakref.ref(models.pop(0).weight)
    gc.collect()
    assert weight() is None


def test_a_packed_frozen_weight_is_read_again_even_if_its_address_could_be_reused():
    model, x = nn.Linear(128, 128).requires_grad_(False), torch.randn(2, 128)
    call = compiled(model, frozen=True)
    for _ in range(10):
        assert_close(call(x), model(x), atol=1e-4, rtol=1e-4)
        for _ in range(2):
            model.weight.data = torch.randn(128, 128)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_compiles(foreach, interpreted):
    weights = [nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))]
    ours, eager = (torch.optim.AdamW([weight], 0.1, amsgrad=True, foreach=foreach).step for weight in weights)
    ours = torch.compile(ours, backend="pirkit", options={"strict": True})
    for _ in range(2):
        weights[0].grad = weights[1].grad = torch.randn(3)
        ours(), eager()
    assert_close(*weights)


def test_autocast_gives_eagers_dtypes(interpreted):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), torch.randn(3, 4)
    found = []
    for function in (compiled(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        found.append([y, *torch.autograd.grad(y.sum(), model[1].weight)])
    assert_close(*found, rtol=0.03, atol=0.03)


@torch.no_grad()
def test_layers_that_pytorch_fuses_for_inference(interpreted):
    model, x = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), nn.LSTM(4, 3)), torch.randn(2, 3, 4)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(compiled(model.eval())(x), model(x))


def test_the_seed_governs_dropout():
    ours, x = compiled(lambda x: torch.stack([F.dropout(x, 0.25), F.dropout(x, 0.25)])), torch.ones(2000)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first)
    assert not torch.equal(first, second) and not torch.equal(*first)
    assert abs((first == 0).float().mean() - 0.25) < 0.03


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: F.rrelu(x, training=True),
        lambda x: checkpoint(lambda x: F.dropout(x, 0.5) * 2, x, use_reentrant=False),
        lambda x: F.scaled_dot_product_attention(torch.ones(6, 2), torch.ones(6, 2), x, dropout_p=0.5),
    ],
)
def test_the_backward_pass_has_the_forward_mask(function, interpreted):
    x = torch.randn(6, 6, requires_grad=True)
    y = compiled(function)(x)
    y.sum().backward()
    assert_close((x.grad * x).sum(), y.sum())  # y is linear in x
    assert len(x.grad.unique()) > 1


@torch.library.custom_op("pirkit_tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("pirkit_tests::lgamma", mutates_args=[])
def foreign_lgamma(x: torch.Tensor) -> torch.Tensor:
    return x.lgamma()


foreign_lgamma.register_fake(torch.empty_like)


def with_foreign_ops(x):
    y = foreign_lgamma(foreign_lgamma(x.exp() + 3) + 1).t()
    z = y + 1
    double_in_place(z)
    return torch.fft.rfft(y).abs() + x.sum(), z * x.shape[0]


def test_an_op_that_we_lack_runs_in_pytorch_with_one_warning(interpreted):
    ours = compiled(with_foreign_ops, dynamic=True, strict=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in (torch.randn(3, 4), torch.randn(5, 6), torch.randn(1, 2)):
            assert_close(ours(x), with_foreign_ops(x))
    messages = [str(warning.message) for warning in caught]
    for name in ("pirkit_tests.lgamma", "aten._fft_r2c", "pirkit_tests.double_in_place"):
        assert sum(name in message for message in messages) == 1


def test_strict_refuses_it():
    with pytest.raises(pk.PirError, match=r"(?s)pirkit_tests\.lgamma.*test_compile\.py"):
        compiled(with_foreign_ops)(torch.randn(3, 4))


def test_gradients_pass_through_a_fallback(interpreted):
    class Model(nn.Linear):
        def forward(self, x):
            return torch.fft.rfft(super().forward(x).exp()).abs().sin()

    model = Model(3, 3)
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="complex numbers"):
        assert_same_step(model, torch.randn(2, 3), twin=twin, ours=compiled(twin, strict=False))


def test_control_flow(interpreted):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + x), (torch.tensor(0), y))[1]

    ours = compiled(function)
    for x in (torch.rand(3), -torch.rand(3)):
        assert_close(ours(x), (x.sin() if x.sum() > 0 else x * 2) + 3 * x)


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError):
        compiled(F.embedding)(torch.tensor([5]), torch.ones(3, 2))


def test_an_integer_division_by_zero_raises(interpreted):
    ours, x = compiled(lambda x, y: x // y + x % y), torch.tensor([7, -7])
    assert ours(x, torch.tensor([2, 3])).tolist() == [4, -1]
    with pytest.raises(pk.PirError, match="divided by zero"):
        ours(x, torch.tensor([2, 0]))


def test_pytorchs_number_of_threads_is_used(monkeypatch):
    asked = []
    monkeypatch.setattr(runner, "Executable", lambda prog, n: lambda feed: asked.append(n) or pk.interpret(prog, feed))
    ours = compiled(lambda x: x + 1)
    for threads in (3, 1):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        ours(torch.ones(2))
    assert asked == [3, 1]


def test_a_misspelt_option_is_refused():
    with pytest.raises(Exception, match="did you mean 'frozen'"):
        compiled(lambda x: x + 1, frosen=True)(torch.ones(2))
