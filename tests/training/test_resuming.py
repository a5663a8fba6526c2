"""Training goes on bit for bit from a state_dict or a pickle."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import pirkit as pk

X = np.linspace(-1, 1, 24, dtype="float32").reshape(6, 4)


def trainer(seed, breaks=False):
    np.random.seed(seed)
    model = pk.Sequential(pk.Dropout(0.5), pk.Linear(4, 2))

    @pk.to_static
    def step(x):
        loss = (model(x) ** 2).mean()
        pk.adamw(loss, model.parameters(), lr=0.1)
        return float(loss) if breaks else loss

    return model, step


@pytest.mark.parametrize("breaks", [False, True])
def test_a_step_resumes(breaks, tmp_path):
    model, step = trainer(0, breaks)
    step(X[:1]), step(X)  # two graphs, of which a new process would know only one
    np.savez(tmp_path / "step.npz", **step.state_dict())
    weights, expected = model.state_dict(), [step(X) for _ in range(3)]
    for other, again in (trainer(1, breaks), (model, step)):
        other.set_state_dict(weights)
        again.set_state_dict(saved := np.load(tmp_path / "step.npz"))
        assert again.state_dict().keys() == saved.keys()
        if not breaks:
            assert again.program(X).state["model.1.weight.step"] == 2
        assert [again(X) for _ in range(3)] == expected


def test_layers_that_share_a_function_resume_apart():
    def train(layers, state=None):
        step = pk.to_static(lambda layer: pk.sgd(layer(X).sum(), layer.parameters(), 0.1, momentum=0.5))
        step.set_state_dict(state or {})
        for layer in layers:
            step(layer)
        return step.state_dict()

    first, second = pk.Linear(4, 1), pk.Linear(4, 1)
    state = train([first, second], train([first, second, second]))
    assert (state["layer.bias.momentum"], state["layer.bias.momentum#2"]) == (9, 10.5)


def test_state_that_does_not_fit_is_refused():
    _, step = trainer(0)
    step(X)
    state = step.state_dict()
    zeros = {name: array * 0 for name, array in state.items()}
    for bad, message in [
        ({}, "must be given too"),
        (zeros | {"model.1.bias.exp_avg": X}, "must have shape"),
        (zeros | {"random_stream": [1]}, "a seed and a count"),
    ]:
        with pytest.raises(pk.PirError, match=message):
            step.set_state_dict(bad)
    np.testing.assert_equal(step.state_dict(), state)
    model, fresh = trainer(0)
    fresh.set_state_dict(model.state_dict())
    with pytest.raises(pk.PirError, match="names such as '1.weight'"):
        fresh(X)


@pytest.mark.parametrize("options", [{}, {"memory_budget": 1e9, "threads": 1}])
def test_programs_and_executables_pickle(options):
    with pk.Program(seed=3) as prog:
        w = prog.parameter("w", X)
        scale = prog.parameter("scale", X.astype(ml_dtypes.bfloat16), trainable=False)
        loss = (pk.dropout(w * prog.input("x", ["n", 1, 4], "float32")) * scale).sum()
        pk.sgd(loss, [w], 0.1, momentum=0.9)
        prog.output("loss", loss + pk.constant(np.arange(999, dtype="float32")).sum())
    step, feed = pk.compile(prog, **options), {"x": X[:2, None]}
    step(feed)
    with prog:
        prog.output("later", w)
    twin, twin_step = pickle.loads(pickle.dumps((prog, step)))
    assert str(twin) == str(prog) and twin.frozen == {"scale"} and twin_step.threads == step.threads
    assert [twin_step(feed) for _ in range(2)] == [step(feed) for _ in range(2)]
    np.testing.assert_equal(dict(twin.state), dict(prog.state))


def test_a_program_without_data_pickles():
    with pk.Program() as prog:
        prog.output("y", prog.parameter("w", X))
    twin = pickle.loads(pickle.dumps(pk.parse(str(prog))))
    with pytest.raises(KeyError, match="has no data"):
        twin.state["w"]
