import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import pirkit as pk
from tests.capture.oracle import assert_same, floats

X = np.random.default_rng(0).standard_normal((6, 4)).astype("float32")


class Model(pk.Layer):
    def __init__(self):
        super().__init__()
        self.body = pk.Sequential(pk.Linear(4, 8), pk.relu, pk.Dropout(0.5))
        self.heads = [pk.Linear(8, 2)]
        self.spare = self.create_parameter(floats(1, 2), trainable=False)
        self.register_buffer("unused", floats(3))

    def forward(self, x):
        return self.heads[0](self.body(x))


class Counter(pk.Layer):
    def __init__(self):
        self.register_buffer("total", floats(0))
        self.register_buffer("previous", floats(0))

    def forward(self, x):
        if x[0] > 0:
            self.total += x
        before = self.previous
        self.previous = x * 1
        return before


NAMES = ["body.0.weight", "body.0.bias", "heads.0.weight", "heads.0.bias", "spare", "unused"]


def in_eval(model, x):
    state = model.state_dict()
    hidden = np.maximum(x @ state["body.0.weight"] + state["body.0.bias"], 0)
    return hidden @ state["heads.0.weight"] + state["heads.0.bias"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("capture", [pk.to_static, lambda model: pk.to_static(lambda x: model(x)), lambda model: model])
def test_the_mode_is_not_baked_in(capture, compiled):
    model = Model()
    static = capture(model)
    for _ in range(2):
        model.train()
        assert not np.array_equal(static(X), static(X))
        model.eval()
        assert_close(static(X), in_eval(model, X))
        assert_close(static(X[:3]), in_eval(model, X[:3]))
    assert len(compiled) == 2


def test_new_state_takes_effect_without_a_new_trace(compiled, kernels):
    model = Model().eval()
    static = pk.to_static(model)
    static(X)
    model.set_state_dict({name: array + 1 for name, array in model.state_dict().items()})
    assert_close(static(X), in_eval(model, X))
    model.heads[0].bias = floats(5, 6)
    model.heads[0].weight[0] = 0
    model.note = "never read"
    assert_close(static(X), in_eval(model, X))
    assert len(compiled) == 1
    model.heads[0] = pk.Linear(8, 3)
    assert_close(static(X), in_eval(model, X))


def test_untouched_state_survives_capture_prune_save_and_load(tmp_path):
    model = Model().eval()
    prog = pk.to_static(model).program(X)
    pk.to_prim(prog)
    pk.prune(prog)
    pk.save(prog, tmp_path / "model.pir")
    loaded = pk.load(tmp_path / "model.pir")
    assert list(model.state_dict()) == [*loaded.parameters, *loaded.buffers] == NAMES
    assert_same(dict(loaded.state), model.state_dict())
    assert loaded.frozen == {"spare"}
    assert_close(pk.interpret(loaded, {"x": X})["output"], in_eval(model, X))


def test_layers_that_a_function_closes_over_are_named_after_their_variables():
    first, second = pk.Linear(4, 4), pk.Linear(4, 4, bias_attr=False)
    prog = pk.to_static(lambda x: second(first(x))).program(X)
    assert set(prog.parameters) == {"first.weight", "first.bias", "second.weight"}


def test_a_captured_sublayer_is_still_a_sublayer():
    model = pk.Sequential(pk.to_static(pk.Linear(4, 4)), pk.to_static(pk.Dropout())).eval()
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    assert_close(model(X), X @ model[0].weight.numpy())


def test_a_shared_parameter_is_one_piece_of_state():
    model = pk.Sequential(pk.Linear(4, 4), pk.Linear(4, 4))
    model[1].weight = model[0].weight
    assert list(pk.to_static(model).program(X).parameters) == ["0.weight", "0.bias", "1.bias"]


@pytest.mark.parametrize("with_break", [False, True])
def test_writes_to_buffers_reach_the_layer(with_break):
    counter = Counter()
    static = pk.to_static(lambda x: counter(x + float(x[0] * 0) if with_break else x))
    assert [static(floats(value))[0] for value in (1, -5, 2)] == [0, 1, -5]
    assert_same(counter.state_dict(), {"total": floats(3), "previous": floats(2)})
    assert bool(static.explain()) == with_break


def test_batch_norm_shares_its_statistics_between_modes():
    static = pk.to_static(pk.BatchNorm(4, momentum=0.5))
    assert_close(static(X), (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
    mean, variance = X.mean(0) / 2, (1 + X.var(0)) / 2
    static.eval()
    assert_close(static(X), (X - mean) / np.sqrt(variance + 1e-5))
    assert_close(static.state_dict()["_mean"], mean)


def test_embedding_layer_norm_and_conv_match_their_formulas():
    ids, embedding = np.array([[2, 0, 1]]), pk.Embedding(3, 4, padding_idx=0)
    assert_close(embedding(ids), embedding.weight.numpy()[ids] * (ids != 0)[..., None])
    assert_close(pk.LayerNorm(4)(X), (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5))
    conv, images = pk.Conv2D(2, 3, 2, stride=2), X.reshape(1, 2, 2, 6)
    windows = np.lib.stride_tricks.sliding_window_view(images, (2, 2), (2, 3))[:, :, ::2, ::2]
    assert_close(conv(images), np.einsum("nchwij,ocij->nohw", windows, conv.weight.numpy()))


def with_gradient(model):
    prog = pk.to_static(model).program(X)
    with prog:
        prog.output("gradient", pk.grad(pk.sum(prog.outputs["output"]), [prog.parameters["body.0.weight"]])[0])
    pk.to_prim(prog)
    pk.simplify(prog)
    pk.prune(prog)
    return prog


def test_gradient_checkpointing_recomputes_in_training_only():
    model = Model()
    plain, plain_eval = with_gradient(model), with_gradient(model.eval())
    model.body.gradient_checkpointing = True
    assert str(with_gradient(model)) == str(plain_eval)
    checkpointed = with_gradient(model.train())
    products = [sum(op.name == "matmul" for op in prog.entry) for prog in (plain, checkpointed)]
    assert products == [4, 5]
    assert_same(pk.interpret(checkpointed, {"x": X}), pk.interpret(plain, {"x": X}))


def test_an_optimiser_keeps_its_state_across_traces():
    def trained(sizes):
        layer = pk.Linear(4, 1)
        layer.set_state_dict({"weight": np.zeros((4, 1), "float32"), "bias": floats(0)})

        @pk.to_static
        def step(x):
            pk.sgd(pk.mean(layer(x)), layer.parameters(), lr=1.0, momentum=0.5)

        for size in sizes:
            step(X[:size])
        return layer.bias.numpy()

    assert_same([trained([2, 2, 2]), trained([2, 1, 2])], [floats(-1 - 1.5 - 1.75)] * 2)


def test_layers_work_in_an_open_program():
    model, counter = Model().eval(), Counter()
    with pk.Program() as prog:
        y = model(prog.input("x", ["n", 4], "float32"))
        prog.output("y", y)
        counter(y[0, :1] * 0 + 2)
    assert_close(pk.interpret(prog, {"x": X})["y"], in_eval(model, X))
    assert list(prog.state) == [*NAMES, "total", "previous"]
    assert prog.state["total"] == 2


def test_forward_may_be_decorated():
    class Scaled(pk.Layer):
        def __init__(self, scale):
            self.scale = self.create_parameter(floats(scale))

        @pk.to_static(input_spec=[pk.InputSpec([None])])
        def forward(self, x):
            return x * self.scale

    double, triple = Scaled(2), Scaled(3)
    assert_same([double(X[0]), triple(X[0]), pk.Sequential(double, triple)(X[0])], [X[0] * 2, X[0] * 3, X[0] * 6])
    assert list(double.forward.program().parameters) == ["scale"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_layer_is_independent(duplicate):
    layer = pk.Linear(4, 2)
    before = layer(X)
    twin = duplicate(layer)
    twin.bias = floats(1, 1)
    assert_same([layer(X), twin(X)], [before, before + 1])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": np.ones((4, 2), "float32")}, "'bias' must be given"),
        ({"weight": np.ones((4, 2), "float32"), "bias": floats(1)}, r"'bias' must have shape \[2\]"),
        ({"weigth": np.ones((4, 2), "float32"), "bias": floats(1, 2)}, "did you mean 'weight'"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(state, message):
    layer = pk.Linear(4, 2)
    before = layer.state_dict()
    with pytest.raises(pk.PirError, match=message):
        layer.set_state_dict(state)
    assert_same(layer.state_dict(), before)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: pk.Linear(0, 2),
        lambda: pk.Conv2D(3, 4, 1, groups=2),
        lambda: pk.Dropout(2),
        lambda: pk.Sequential([pk.Dropout()]),
        lambda: pk.Layer()(X),
        lambda: pk.Layer().register_buffer("eval", X),
        lambda: pk.Linear(2, 2)(X),
    ],
)
def test_misuse_is_a_clear_error(misuse):
    with pytest.raises(pk.PirError):
        misuse()


def test_layers_draw_apart_and_numpys_seed_repeats_them():
    def masks():
        np.random.seed(3)
        with_break = pk.to_static(lambda x: pk.dropout(x, 0.5).numpy())
        return [draw(np.ones(64, "float32")).tobytes() for draw in (pk.Dropout(), pk.Dropout(), with_break)]

    assert len(set(masks())) == 3 and masks() == masks()


def test_a_call_that_draws_nothing_leaves_numpys_generator_alone():
    np.random.seed(3)
    pk.Dropout().eval()(np.ones(4, "float32"))
    assert np.random.rand() == np.random.RandomState(3).rand()


def training_step(layer):
    def step(x):
        loss = (layer(x) ** 2).sum()
        pk.adamw(loss, layer.parameters(), 0.1)
        return loss

    return pk.to_static(step)


def test_freezing_a_parameter_takes_effect_after_a_trace():
    layer, x = pk.Linear(3, 2), np.ones((2, 3), "float32")
    step = training_step(layer)
    step(x)
    layer.weight.trainable = False
    before = layer.state_dict()
    step(x)
    assert np.array_equal(layer.weight.numpy(), before["weight"]) and np.all(layer.bias.numpy() != before["bias"])


def test_a_program_goes_on_from_the_optimisers_state():
    step, x = training_step(pk.Linear(3, 2)), np.ones((2, 3), "float32")
    step(x), step(x)
    prog = step.program(x)
    assert [pk.interpret(prog, {"x": x})["output"] for _ in range(3)] == [step(x) for _ in range(3)]


def test_arithmetic_on_a_parameter_outside_a_program_is_numpys():
    layer, x = pk.Linear(2, 2), np.ones((1, 2), "float32")
    layer(x)
    layer.weight *= 0
    layer.bias += np.array([1, 2], "float32")
    layer.bias = 10 - layer.bias * layer.bias
    assert layer(x).tolist() == [[9, 6]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda static: pickle.loads(pickle.dumps(static))])
def test_a_captured_layer_stays_captured_when_copied_or_switched(duplicate):
    static, x = pk.to_static(pk.Linear(2, 2), [pk.InputSpec(["n", 2])]), np.ones((1, 2), "float32")
    before, twin = static(x), duplicate(static)
    twin.bias += 1
    assert np.array_equal(static(x), before) and np.allclose(twin(x), before + 1)
    assert twin.eval().program().inputs["x"].shape == ("n", 2) and static.training and not twin.training


def test_a_row_of_a_buffer_is_written_in_place_but_never_under_a_reader(kernels):
    cache = pk.Layer()
    cache.register_buffer("rows", np.zeros((4096, 256), "float32"))

    @pk.to_static(full_graph=True)
    def store(i, row):
        cache.rows[i] = row

    first_column, ones = pk.to_static(lambda: cache.rows[:4, 0]), np.ones(256, "float32")
    store(np.int64(0), ones)
    tracemalloc.start()
    store(np.int64(1), ones)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 256

    seen, prog = cache.rows[:4, 0], store.program(np.int64(0), ones)
    store(np.int64(2), ones)
    with pytest.raises(IndexError):
        store(np.int64(5000), ones)
    assert seen.tolist() == prog.state["cache.rows"][:4, 0].tolist() == [1, 1, 0, 0]
    assert first_column().tolist() == [1, 1, 1, 0]
    cache.rows[0] = 7
    store(np.int64(3), ones)
    assert first_column().tolist() == [7, 1, 1, 1]
