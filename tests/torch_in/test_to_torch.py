"""Programs as PyTorch modules, against the interpreter and against the modules that they came from."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pirkit as pk
from pir import dtypes
from pir.ops.random import random_uniform
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from pirkit.check.rule_check import Call
from tests.ir.programs import program_of
from tests.rules.sample_table import samples_by_family
from tests.torch_in.compiling import assert_same_step
from tests.torch_in.modules import as_tensor, assert_module_follows, assert_same

RNG = np.random.default_rng(0)


def exported(module, inputs):
    shapes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs]
    return torch.export.export(module, inputs, dynamic_shapes=shapes).module()


def is_aten(module):
    """Sizes are computed by Python's operators."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    return all(getattr(node.target, "__module__", "") in ("torch._ops.aten", "_operator", "torch") for node in calls)


def test_every_primitive():
    for name, primitive in PRIMITIVE_TABLE.items():
        for operands, attributes in primitive.samples(np.random.default_rng(0)) if primitive.samples else ():
            assert_module_follows(*program_of(lambda *xs, n=name, a=attributes: emit(n, *xs, **a), *operands))


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_the_samples_of_the_rules(every):
    for number, case in enumerate(list(itertools.chain(*samples_by_family().values()))[::every]):
        call = Call(case.op, case.arguments, case.attributes)
        prog = call.program(call.symbolic_shapes() if number % 2 else None)
        if not prog.random.argument:
            assert_module_follows(prog, call.feed)


def corners(dtype):
    if dtype in dtypes.FLOATS:
        numbers = [
            0,
            -0.0,
            0.3,
            -1.5,
            2.5,
            7.9,
            127.5,
            -129,
            449,
            465,
            6e4,
            2.0**31,
            2.0**63,
            -(2.0**63),
            1.5 * 2**63,
            2.0**64,
        ]
        return dtypes.convert(np.array([*numbers, 2.0**-9, 1.0625, 1.1875, np.inf, -np.inf, np.nan]), dtype)
    low, high = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
    numbers = {low, low + 1, -1, 0, 1, 2, 3, 7, 15, 16, 31, 63, 64, high // 2, high // 2 + 1, high - 1, high}
    return np.array(sorted(n for n in numbers if low <= n <= high), dtype)


@pytest.mark.parametrize("dtype", sorted(dtypes.INTEGERS, key=str), ids=str)
def test_integers_at_their_corners(dtype):
    def function(x, y):
        names = ("floordiv", "mod", "pow", "shift_left", "shift_right", "lt", "le", "maximum", "minimum", "mul")
        along = [x.max(1), y.min(0), x.sum(1, dtype=dtype), pk.argsort(x, 1), x[:0].max(0), abs(x), x >> 3]
        return [*(emit(name, x, y) for name in names), *along]

    assert_module_follows(*program_of(function, *np.meshgrid(corners(dtype), corners(dtype))))


def test_every_cast():
    targets = sorted(dtypes.STORABLE, key=str)
    for source in sorted(dtypes.ALL, key=str):
        prog, feed = program_of(lambda x: [x.astype(dtype) for dtype in targets], corners(source))
        for y, expected in zip(
            pk.to_torch(prog)(as_tensor(feed["x0"])), pk.interpret(prog, feed).values(), strict=True
        ):
            assert_same(y, expected, 1e-15)


def test_a_narrow_weight_and_its_bits():
    with pk.Program() as prog:
        w = prog.parameter("w", np.array([-8, 7, 1], "int4"))
        prog.output("y", w.astype("float32") * 0.5)
        prog.output("bits", emit("bitcast", w, dtype=np.dtype("uint4")))
    assert_module_follows(prog, {})


def test_repeated_writes_and_indices_out_of_range():
    def written(x, values, index):
        x = x.copy()
        x[index] = values
        return x

    prog, feed = program_of(written, RNG.normal(size=(4, 2)), RNG.normal(size=(3, 2)), np.array([1, -3, 0]))
    assert_module_follows(prog, feed)
    with pytest.raises(IndexError):
        pk.to_torch(prog)(torch.ones(4, 2).double(), torch.ones(3, 2).double(), torch.tensor([0, 4, 1]))


def network():
    layers = [nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 3), nn.Softmax(-1))


def test_a_module_comes_back_and_trains_exports_and_pickles():
    model, x = network(), torch.randn(3, 2, 9, 9)
    prog = pk.from_torch(model, (x,), [{0: torch.export.Dim("n")}])
    pk.to_prim(prog)
    text, module = str(prog), pk.to_torch(prog)
    assert isinstance(module, torch.fx.GraphModule) and is_aten(module) and str(prog) == text
    for twin in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        exported(copy.deepcopy(module), (x,)),
        module,
    ):
        original = copy.deepcopy(model)
        assert list(twin.state_dict()) == list(model.state_dict())
        for rows in (3, 5):
            assert_same_step(original, torch.randn(rows, 2, 9, 9), twin=twin, ours=twin)
    np.testing.assert_array_equal(prog.state["1.running_mean"], np.zeros(4))
    with pytest.raises(RuntimeError, match=r"must have shape \[n, 2, 9, 9\]"):
        module(torch.randn(3, 2, 9, 8))


def branching(x):
    return pk.cond(x.sum() > 0, lambda: pk.tanh(x) * np.arange(3.0), lambda: x + x.shape[0])


def looping(x):
    return pk.while_loop(lambda i, y: y.sum() < 50, lambda i, y: (i + 1, y * x + 1), [0, x], max_iterations=4)[1]


def scanning(x):
    return pk.scan(lambda h, row: (pk.tanh(h * x[0] + row), h * 2), x[0], x, reverse=True)


def selecting(x):
    chosen = x[x > 1]
    return chosen * 2, pk.arange(chosen.shape[0] + 1), x[1:].sum(0)


@pytest.mark.parametrize("function", [branching, looping, scanning, selecting])
def test_control_flow_and_sizes_from_data(function):
    x = RNG.uniform(0, 2, (4, 3))
    prog, feed = program_of(function, x, shapes=[["n", 3]])
    assert_module_follows(prog, feed)
    assert_module_follows(prog, {"x0": -x[:1]})
    assert_module_follows(
        prog, {"x0": -x[:3]}, lambda module, _: exported(module, (torch.from_numpy(x),)), function is branching
    )


@pytest.mark.slow
@pytest.mark.parametrize("function", [branching, looping, scanning, selecting])
def test_control_flow_trains_when_it_is_exported_or_compiled(function):
    prog, feed = program_of(function, RNG.uniform(0, 2, (4, 3)), shapes=[["n", 3]])
    assert_module_follows(prog, feed, exported)
    assert_module_follows(prog, feed, lambda module, _: torch.compile(module, backend="aot_eager"))


def test_loops_that_grow_or_never_run():
    def growing(x):
        return pk.while_loop(lambda y: pk.less(y.shape[0], 7), lambda y: [pk.concat([y * y, x])], [x], max_iterations=9)

    assert_module_follows(*program_of(growing, RNG.normal(size=2)))
    assert_module_follows(*program_of(lambda x: pk.scan(lambda h, row: (h + row, h), x.sum(0), x), np.ones((0, 2))))


@pytest.mark.parametrize(
    ("vjp", "stays_plain"),
    [
        (lambda g, y, x: pk.where(abs(x) < 1, g * 2, 0), True),
        (lambda g, y, x: g * pk.sigmoid(x) * y, False),
        (lambda g, y, x: g.clip(-0.1, 0.1), False),
        (lambda g, y, x: g + 1, False),
    ],
)
def test_a_custom_gradient(scratch_rules, vjp, stays_plain):
    prog, feed = program_of(pk.register_composite("rounded", vjp=vjp)(lambda x: pk.round(x)), RNG.normal(size=9))
    assert is_aten(pk.to_torch(prog)) == stays_plain
    assert_module_follows(prog, feed)
    assert_module_follows(prog, feed, exported, gradients=stays_plain)


def test_a_training_step_updates_the_modules_own_state():
    with pk.Program() as prog:
        w, frozen = (
            prog.parameter("w", np.float32([1, 2])),
            prog.parameter("frozen", np.float32([3, 4]), trainable=False),
        )
        loss = ((w * prog.input("x", [2], "float32") - frozen) ** 2).sum()
        prog.output("loss", loss)
        pk.adamw(loss, [w], lr=0.1)
    module, x = pk.to_torch(prog), np.float32([0.5, -1])
    for _ in range(3):
        assert_same(module(torch.from_numpy(x)), pk.interpret(prog, {"x": x})["loss"])
    assert_same(module.w, prog.state["w"])
    assert module.w.requires_grad and not module.frozen.requires_grad


def test_draws_follow_pytorchs_seed_unless_they_have_their_own():
    prog, feed = program_of(lambda x: [pk.dropout(x, 0.5), random_uniform([5], seed=3)], np.ones(200, "float32"))
    module = pickle.loads(pickle.dumps(pk.to_torch(prog)))
    found = [module(torch.ones(200)) for seed in (1, 2, 1) if torch.manual_seed(seed)]
    assert torch.equal(found[0][0], found[2][0]) and not torch.equal(found[0][0], found[1][0])
    assert 60 < found[0][0].count_nonzero() < 140
    assert_same(found[1][1], pk.interpret(prog, feed)["y1"], 1e-15)


def test_names_stay_text():
    kept = ["onnx::MatMul_1", "/block/0.weight", "a.b", "a.c.0"]
    odd = [
        'x"); exit(); ("',
        "a",
        "a.b.c",
        "training",
        "graph",
        "class",
        "q..r",
        "line\nbreak",
        "_constants",
        "a.forward",
        "ﬁ",
    ]
    with pk.Program() as prog:
        xs = [
            prog.input(name, [], "float32") for name in ("self", "torch", "1 x", "1_x", "getattr", "lambda", "x=exit()")
        ]
        weights = [prog.parameter(name, np.float32(2**n)) for n, name in enumerate(kept + odd)]
        prog.output("y", sum(xs + weights) * np.float32([1, -1]))
    module = pk.to_torch(prog)
    assert set(kept) < set(module.state_dict()) and len(module.state_dict()) == len(weights)
    assert_module_follows(prog, {name: np.float32(n / 8) for n, name in enumerate(prog.inputs)})


def test_each_result_has_memory_of_its_own():
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        y = x + 1
        for name, value in enumerate([x, y, y[None], prog.buffer("b", np.float32([5, 6])), pk.ones([2, 2])]):
            prog.output(str(name), value)
    module, x = pk.to_torch(prog), torch.zeros(2)
    before, results = copy.deepcopy(module(x)), module(x)
    assert_close([y.add_(1) for y in results], [y + 1 for y in before])
    assert_close(module(x), before)


def test_what_is_no_program_is_refused():
    with pytest.raises(pk.PirError, match="to_torch takes a Program"):
        pk.to_torch(nn.ReLU())
