"""Rules as PyTorch ops, against the same formulas in PyTorch."""

import copy
import inspect
import itertools
import pickle
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pirkit as pk
from pir import dtypes
from pirkit.backend.preparation import lowered_copy
from pirkit.check.rule_check import Call
from pirkit.formats.torch_import.rule_calls import inlined
from pirkit.torch_backend import rule_kernels
from tests.rules.sample_table import samples_by_family
from tests.torch_in.compiling import assert_same_step, compiled
from tests.torch_in.modules import assert_follows_program

pytestmark = pytest.mark.usefixtures("scratch_rules")

SETTINGS = SimpleNamespace(scale=2.0)
WEIGHT = torch.ones(2, requires_grad=True)


@pytest.fixture
def without_kernels(monkeypatch, interpreted):
    """For the tests that are about the bridge. Lists the programs that would have been compiled."""
    programs = []

    def executable(prog, threads):
        programs.append(lowered := lowered_copy(prog))
        return lambda feed: pk.interpret(lowered, feed)

    rule_kernels.compiled_call.cache_clear()
    monkeypatch.setattr(rule_kernels, "_executable", executable)
    yield programs
    rule_kernels.compiled_call.cache_clear()


def capped_op():
    @pk.register_composite("capped")
    def capped(x, w, cap=3.0):
        """Soft-capped scores."""
        return pk.softmax(cap * pk.tanh(x @ w / cap))

    return pk.torch_op(capped)


def capped_twin(x, w, cap=3.0):
    return (cap * torch.tanh(x @ w / cap)).softmax(-1)


class Model(nn.Module):
    def __init__(self, op):
        super().__init__()
        torch.manual_seed(0)
        self.op, self.first, self.w = op, nn.Linear(4, 5), nn.Parameter(torch.randn(5, 3))

    def forward(self, x):
        return self.op(self.first(x), self.w, cap=2.0).sin()


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_follows(op, twin, *args, **kwargs):
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    found = []
    for function in (op, twin):
        y = function(*args, **kwargs)
        found.append((y, torch.autograd.grad(y, inputs, torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype))))
    assert_close(*found)


def test_values_and_gradients_on_kernels():
    op, (x, w) = capped_op(), leaves((6, 5), (5, 3))
    assert_follows(op, capped_twin, x, w)
    assert_follows(op, capped_twin, x.detach(), w, cap=1.5)
    assert list(inspect.signature(op).parameters) == ["x", "w", "cap"] and op.__doc__ == "Soft-capped scores."
    assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is pk.torch_op("capped") is op


def test_traces_that_are_left_behind_hold_no_working_memory():
    op, x = pk.torch_op(lambda x, scale: x * scale), torch.ones(1 << 20)
    op(x, 1.5)
    tracemalloc.start()
    try:
        for step in range(12):
            assert op(x, step + 2.5)[0] == step + 2.5
        assert tracemalloc.get_traced_memory()[0] < 4 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("view", "is_shared"),
    [
        (lambda x: x, True),
        (lambda x: x[1:], True),
        (lambda x: x.permute(2, 0, 1), True),
        (lambda x: x[0].T.expand(2, 4, 3), True),
        (lambda x: x[:, ::2], False),
        (lambda x: x[:0], False),
        (lambda x: torch._neg_view(x), False),
    ],
)
def test_only_a_tensor_with_gaps_is_copied(without_kernels, monkeypatch, view, is_shared):
    addresses, borrowed = [], rule_kernels.borrowed
    monkeypatch.setattr(rule_kernels, "borrowed", lambda x, dtype: addresses.append(x.data_ptr()) or borrowed(x, dtype))
    x = view(*leaves((2, 3, 4)))
    assert_follows(pk.torch_op(lambda x: pk.cumsum(x * x, 1)), lambda x: (x * x).cumsum(1), x)
    assert not is_shared or addresses[0] == x.data_ptr()


def test_changing_sizes_share_one_trace(without_kernels):
    op, (w,) = capped_op(), leaves((5, 3))
    for rows in (2, 3, 4, 9, 0):
        assert_follows(op, capped_twin, *leaves((rows, 5)), w)
    assert len(without_kernels) == 4  # two passes for the first size, and two for all others
    op(*leaves((7, 5)), w).sum().backward()  # the cotangent is expanded
    assert_follows(op, capped_twin, *leaves((1, 5)), w)


def test_a_rule_may_look_at_its_sizes(without_kernels):
    def by_parity(x):
        return x * 2 if x.shape[0] % 2 == 0 else x * x

    def by_rows(x):
        return sum(x[row] * row for row in range(x.shape[0]))

    for rule in (by_parity, by_rows):
        for rows in (3, 5, 4, 7, 6):
            assert_follows(pk.torch_op(rule), rule, *leaves((rows, 2)))


@pytest.mark.parametrize("backend", [None, "aot_eager", "pirkit"])
def test_a_setting_that_the_rule_reads_is_followed(without_kernels, monkeypatch, backend):
    op = pk.torch_op(pk.register_composite("scaled")(lambda x: x * SETTINGS.scale))
    function = torch.compile(lambda x: op(x) + 0, backend=backend, fullgraph=True) if backend else op
    (x,) = leaves(3)
    first = function(x)
    monkeypatch.setattr(SETTINGS, "scale", 5.0)
    assert_follows(function, lambda x: 5 * x, x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], torch.full([3], 2.0))
    pk.register_composite("scaled", override=True)(lambda x: x * x)
    assert_follows(function, lambda x: x * x, x)


@pytest.mark.parametrize(("read", "traces_again"), [("SCALE", False), ("helper()", False), ("box.scale", True)])
def test_a_rule_without_source_is_followed_too(without_kernels, monkeypatch, read, traces_again):
    names, x = {"pk": pk, "SCALE": 2, "box": SimpleNamespace(scale=2)}, torch.ones(2)
    exec(f"def helper(): return SCALE\ndef rule(x): return pk.sqrt(x) * {read}", names)
    op = pk.torch_op(names["rule"])
    assert_close(op(x), 2 * x)
    names["SCALE"] = names["box"].scale = 3
    assert_close(op(x), 3 * x)
    traces, sqrt = [], pk.sqrt
    monkeypatch.setattr(pk, "sqrt", lambda x: traces.append(x) or sqrt(x))
    assert_close(op(x), 3 * x)
    assert bool(traces) == traces_again


def test_nested_arguments_and_several_results(without_kernels):
    def rule(xs, k, bias=None, *, dtype="float32"):
        values, indices = pk.topk(xs[0] * xs[1] if bias is None else xs[0] + bias["b"], k)
        return {"values": values.astype(dtype), "rest": (indices, pk.sqrt(xs[0] * 0))}

    op, (x, y) = pk.torch_op(rule), leaves((3, 5), (3, 5))
    for _ in range(2):  # a result that goes unused brings no 0 * inf into the gradient
        assert_follows(lambda x, y: op([x, y], 2)["values"], lambda x, y: (x * y).topk(2)[0], x, y)
    found = op([x], k=1, bias={"b": y}, dtype=torch.float64)
    assert_close((found["values"], found["rest"][0]), tuple((x + y).double().topk(1)))
    assert_follows(lambda x: op([x, x], 2)["values"], lambda x: (x * x).topk(2)[0], x)


def test_results_are_the_callers_to_overwrite(without_kernels):
    x, w = leaves((3, 200), (200, 2))
    assert_follows(
        lambda *xs: pk.torch_op(lambda x, w: pk.tanh(x @ w / 9))(*xs).mul_(2), lambda x, w: 2 * (x @ w / 9).tanh(), x, w
    )
    before = x.detach().clone()
    pk.torch_op(lambda x: x)(x.detach()).zero_()
    assert_close(x, before)


def test_what_is_costly_is_saved_unless_the_rule_recomputes_it(without_kernels):
    def rule(x, w):
        return pk.tanh(x @ w / 20).sum()

    for function, products in ((rule, 2), (lambda x, w: pk.recompute(rule, x, w), 3)):
        assert_follows(pk.torch_op(function), lambda x, w: (x @ w / 20).tanh().sum(), *leaves((4, 400), (400, 3)))
        assert [prog.op_counts()["matmul"] for prog in without_kernels[-2:]] == [1, products]


def test_attention_saves_no_scores(without_kernels):
    def attend(ops, q, k, v):
        return ops.softmax(ops.tanh(q @ k.swapaxes(1, 2)), -1) @ v

    op = pk.torch_op(lambda *xs: attend(pk, *xs))
    assert_follows(op, lambda *xs: attend(torch, *xs), *leaves(*[(1, 512, 128)] * 3, dtype=torch.float32))
    assert (1, 512, 512) not in [y.shape for y in without_kernels[0].outputs.values()]


def test_a_custom_gradient_and_a_size_from_data(without_kernels):
    rounded = pk.register_composite("rounded", vjp=lambda g, y, x: g)(lambda x: pk.round(x))
    assert_follows(pk.torch_op(rounded), lambda x: x + (x.round() - x).detach(), *leaves(5))
    positive = pk.torch_op(lambda x: x[x > 0] ** 2)
    assert_follows(positive, lambda x: x[x > 0] ** 2, *leaves(9))
    assert_close(
        torch.export.export(Calling(positive), (torch.randn(3),)).module()(torch.tensor([2.0, -1, 3])),
        torch.tensor([4.0, 9]),
    )


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_higher_derivatives_and_transforms(without_kernels):
    op, (x, w) = capped_op(), leaves((2, 3), (3, 2), dtype=torch.float64)
    assert torch.autograd.gradcheck(op, (x, w), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, (x, w), fast_mode=True)
    for transform in (torch.func.jacrev, torch.func.jacfwd, lambda f: torch.vmap(f, (0, None))):
        assert_close(transform(op)(x, w), transform(capped_twin)(x, w))


@pytest.mark.parametrize("backend", [None, "aot_eager", "pirkit"])
def test_a_draw_follows_pytorchs_seed_and_its_gradient_has_the_same_mask(without_kernels, backend):
    op, x = pk.torch_op(pk.dropout), torch.ones(200, requires_grad=True)
    function = torch.compile(lambda x: op(x, 0.5), backend=backend, fullgraph=True) if backend else op
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x), first) and not torch.equal(first, second) and 60 < first.count_nonzero() < 140
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_opcheck(without_kernels):
    assert set(torch.library.opcheck(capped_op(), leaves((6, 5), (5, 3)), {"cap": 2.0}).values()) == {"SUCCESS"}


def test_autocast_and_checkpointing(without_kernels):
    model, twin, x = Model(capped_op()), Model(capped_twin), torch.randn(6, 4)
    exported = torch.export.export(model, (x,)).module()
    with torch.autocast("cpu"):
        for function in (model, exported):
            assert_close(function(x), twin(x).float(), atol=0.03, rtol=0)
        assert model.op(x.bfloat16(), x.T.bfloat16()).dtype == torch.bfloat16
        y = model(x)
    assert torch.autograd.grad(y[0, 0], model.w)[0].dtype == torch.float32
    assert_same_step(
        twin, x, twin=model, ours=lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    )


def rule_nodes(graph):
    return [str(node.target) for node in graph.nodes if "pirkit" in str(node.target)]


def test_export_holds_one_op_that_means_the_rule_in_any_process(without_kernels, tmp_path):
    model, twin, x = Model(capped_op()), Model(capped_twin), torch.randn(7, 4)
    exported = torch.export.export(model, (torch.randn(6, 4),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert rule_nodes(exported.graph) == ["pirkit.rule_capped.default"]
    module = exported.module()
    assert_close(torch.autograd.grad(module(x)[0, 0], module.w), torch.autograd.grad(twin(x)[0, 0], twin.w))
    torch.export.save(exported, tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), twin(x))


def test_other_tracers_and_a_size_as_an_argument(without_kernels):
    op, x = pk.torch_op(lambda x, n: pk.sin(x) / n), torch.randn(5, 2)
    module, shapes = Calling(lambda x: op(x, x.shape[0])), [{0: torch.export.Dim("n")}]
    traced = [
        torch.export.export(module, (x[:3],), dynamic_shapes=shapes, strict=each).module() for each in (False, True)
    ]
    for function in (*traced, torch.fx.symbolic_trace(module)):
        assert_close(function(x), x.sin() / 5)


def test_a_print_runs_once(without_kernels, capsys):
    def rule(x):
        pk.debug_print("sum {}", x.sum())
        return x * x

    for create_graph in (False, True):
        x = torch.ones(3, requires_grad=True)
        torch.autograd.grad(pk.torch_op(rule)(x).sum(), x, create_graph=create_graph)
        assert "".join(capsys.readouterr()).count("sum 3") == 1


@pytest.mark.slow
def test_a_file_opens_without_the_rule(tmp_path):
    x = torch.randn(6, 4)
    torch.export.save(torch.export.export(Model(capped_op()), (x,)), tmp_path / "model.pt2")
    subprocess.run(
        [sys.executable, "-c", "import pirkit as pk; pk.save(pk.load('model.pt2'), 'm.pir')"], cwd=tmp_path, check=True
    )
    found = pk.interpret(pk.load(tmp_path / "m.pir"), {"x": x.numpy()})["output"]
    assert_close(torch.from_numpy(found), Model(capped_twin)(x))


def test_from_torch_sees_the_composite(without_kernels):
    model, twin, x = Model(capped_op()), Model(capped_twin), torch.randn(7, 4)
    prog = pk.from_torch(model, (torch.randn(6, 4),), [{0: torch.export.Dim("n")}])
    (op,) = (op for op in prog.walk() if op.name == "capped")
    assert op.attributes == {"cap": 2.0} and op.result.shape == ("n", 3)
    with prog:
        prog.output("dw", pk.grad(prog.outputs["output"], [prog.parameters["w"]])[0])
    pk.verify(prog)
    expected = torch.autograd.grad(twin(x).sum(), twin.w)[0]
    np.testing.assert_allclose(pk.interpret(prog, {"x": x.numpy()})["dw"], expected, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pirkit_backend_fuses_it_with_its_neighbours(without_kernels, dynamic):
    model = Model(capped_op())
    assert_same_step(Model(capped_twin), torch.randn(6, 4), twin=model, ours=compiled(model, dynamic))
    assert without_kernels == []


def test_another_backend_gets_one_op_for_each_pass(without_kernels):
    graphs, model = [], Model(capped_op())
    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda module, _: (
            graphs.append(module.graph) or torch._functorch.aot_autograd.make_boxed_func(module)
        )
    )
    fast = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (6, 9):
        assert_same_step(Model(capped_twin), torch.randn(rows, 4), twin=model, ours=fast)
    assert list(map(rule_nodes, graphs)) == [["pirkit.rule_capped.default"], ["pirkit.vjp_capped.default"]]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor(dynamic):
    model = Model(capped_op())
    fast = torch.compile(model, fullgraph=True, dynamic=dynamic)
    for rows in (6, 9):
        assert_same_step(Model(capped_twin), torch.randn(rows, 4), twin=model, ours=fast)


def test_a_compiled_function_gets_the_structure_of_the_results(without_kernels):
    op = pk.torch_op(lambda x, scale: {"a": x * scale, "b": [x + 1, x > 0]})
    fast, x = torch.compile(lambda x, scale: op(x, scale), backend="aot_eager", fullgraph=True), torch.randn(3)
    for scale in (2.0, 3.0, 4, 5):
        assert_close(fast(x, scale), {"a": x * scale, "b": [x + 1, x > 0]})
    pair = pk.torch_op(lambda x: (x + 1, x + 2))
    both = torch.compile(lambda x: (pair(x), op(x, 2), pair(x)[1]), backend="aot_eager", fullgraph=True)
    assert_close(both(x), ((x + 1, x + 2), op(x, 2), x + 2))
    with torch._dynamo.config.patch(error_on_recompile=True):
        fast(x, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: pk.torch_op("caped"), "no rule is named 'caped'; did you mean 'capped'"),
        (lambda op: pk.torch_op(3), "takes a rule"),
        (lambda op: op(torch.ones(2)), "missing a required argument: 'w'"),
        (lambda op: pk.torch_op(lambda x: x * WEIGHT)(torch.ones(2)), "pass it as an argument"),
        (lambda op: op(1, 2), "needs a torch.Tensor"),
        (lambda op: op(torch.ones(2, 3), torch.ones(2, 3)), r"at test_torch_op.py:\d+, in rule capped"),
        (lambda op: op(torch.ones(2, 2) * 1j, torch.ones(2, 2)), "'capped' cannot take.*complex64"),
        (lambda op: op(torch.ones(2, 2).to_sparse(), torch.ones(2, 2)), "sparse"),
        (lambda op: pk.torch_op(lambda x, i: x[i])(torch.ones(2), torch.tensor([2])), "index 2 is out of range"),
    ],
)
def test_errors(without_kernels, call, message):
    with pytest.raises(pk.PirError, match=message):
        call(capped_op())


def test_the_rules_option_replaces_rules_for_one_compilation(without_kernels):
    op, (x, w) = capped_op(), leaves((6, 5), (5, 3))

    def function(x, w):
        return op(nn.functional.gelu(x), w).softmax(0)

    rules = {pk.gelu: lambda x, approximate=False: x * x, "softmax": lambda x, axis=-1, dtype=None: pk.sin(x)}
    replaced = compiled(function, rules=rules)
    assert_follows(replaced, lambda x, w: (3 * torch.tanh(x * x @ w / 3)).sin().sin(), x, w)
    with torch.no_grad():
        assert_close(replaced(x, w), (3 * torch.tanh(x * x @ w / 3)).sin().sin())
        assert_close(compiled(function)(x, w), capped_twin(nn.functional.gelu(x), w).softmax(0))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"gleu": abs}, "no op is named 'gleu'"),
        ({"exp": abs}, "is a primitive"),
        (["gelu"], "must map op names"),
        ({"gelu": lambda x: x.sum()}, "must give"),
    ],
)
def test_wrong_rules_are_errors_and_no_fallback(without_kernels, rules, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: nn.functional.gelu(x), strict=False, rules=rules)(*leaves(3))


@pytest.mark.parametrize("every", [24, pytest.param(1, marks=pytest.mark.slow)])
def test_the_samples_of_the_rules(without_kernels, every):
    for case in list(itertools.chain(*samples_by_family().values()))[::every]:
        call = Call(case.op, case.arguments, case.attributes)
        prog = call.program()
        if (
            not prog.random.argument
            and all(x.dtype in dtypes.ALL for x in (*call.arrays, *prog.outputs.values()))
            and call.arrays
        ):
            op = pk.torch_op(lambda *xs, prog=prog: tuple(inlined(prog, xs)))
            assert_follows_program(prog, call.feed, lambda inputs, op=op: op)
