"""Marks and plans, which need no MPI."""

import sys

import numpy as np
import onnxruntime
import pytest

import pirkit as pk
from pirkit.launch import share_of_cores
from tests.sharding.random_marks import random_case

LINE = pk.ProcessMesh([0, 1], ["x"])
R, S0, S1 = pk.Replicate(), pk.Shard(0), pk.Shard(1)
X = np.random.default_rng(0).standard_normal((3, 8)).astype("float32")


def mlp(train=False):
    rng = np.random.default_rng(1)
    with pk.Program() as prog:
        x = prog.input("x", ["batch", 8], "float32")
        up = pk.shard_tensor(prog.parameter("up", rng.standard_normal((8, 32), "float32")), LINE, [S1])
        down = pk.shard_tensor(prog.parameter("down", rng.standard_normal((32, 8), "float32")), LINE, [S0])
        hidden = pk.relu(pk.linear(x, up, prog.parameter("bias", np.zeros(32, "float32"))))
        prog.output("y", y := hidden @ down + x)
        if train:
            pk.adamw((y * y).sum(), [up, down, "bias"])
    return prog


def mlp_result(prog):
    return np.maximum(X @ prog.state["up"], 0) @ prog.state["down"] + X


def kinds(prog, **options):
    return [collective.kind for collective in pk.sharding_plan(prog, **options).collectives]


def test_a_column_then_row_parallel_mlp_has_one_all_reduce():
    plan = pk.sharding_plan(mlp(), sizes={"batch": 10})
    assert [each[:4] for each in plan.collectives] == [("all_reduce", ("x",), 320, 320)]
    assert plan.replications == [] and plan.state_bytes == 4 * (2 * 8 * 32 + 32) // 2
    assert "all_reduce  x  320 bytes  float32[10, 8]" in str(plan) and "[Shard(1)]" in str(plan)


def test_unmarked_parameters_and_optimiser_state_follow_the_marks():
    plan = pk.sharding_plan(mlp(train=True))
    expected = {"bias": [S0], "bias.exp_avg": [S0], "up.exp_avg_sq": [S1], "down.exp_avg": [S0], "up.step": [R]}
    assert {name: plan.placements[name] for name in expected} == expected
    assert kinds(mlp(train=True)) == ["all_reduce"]


@pytest.mark.parametrize("marks_weights", [True, False])
@pytest.mark.parametrize(
    ("optimiser", "settings"),
    [(pk.sgd, {}), (pk.sgd, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}), (pk.adamw, {})],
)
def test_the_gradients_of_a_data_parallel_step_share_one_all_reduce(optimiser, settings, marks_weights):
    with pk.Program() as prog:
        x = pk.shard_tensor(prog.input("x", ["batch", 8], "float32"), LINE, [S0])
        for layer in range(4):
            w = prog.parameter(f"w{layer}", np.eye(8, dtype="float32"))
            x = pk.tanh(x @ (pk.shard_tensor(w, LINE, [R]) if marks_weights else w).T)
        prog.output("loss", loss := x.mean())
        optimiser(loss, prog.parameters, lr=0.1, **settings)
    plan = pk.sharding_plan(prog, mesh=pk.ProcessMesh(range(64), ["x"]))
    for_the_loss, for_the_gradients = plan.collectives
    assert for_the_loss.nbytes == 4 and for_the_gradients[:4] == ("all_reduce", ("x",), 1024, 1024 * 2 * 63 // 64)


@pytest.mark.parametrize("placement", [S0, S1])
@pytest.mark.parametrize(
    "index", [np.s_[1:6:2], np.s_[:, 2], np.s_[3, 1:], np.s_[::-1, 1:3], np.s_[[0, 5, 2]]], ids=str
)
def test_set_value_keeps_its_shards_forward_and_backward(placement, index):
    with pk.Program() as prog:
        x = pk.shard_tensor(prog.input("x", [7, 5], "float32"), LINE, [placement])
        value = prog.input("value", x[index].shape, "float32")
        y = x * 2
        y[index] = value
        prog.output("y", y)
        assert kinds(prog) == []
        for name, gradient in zip(("dx", "dvalue"), pk.grad(y * y, [x, value]), strict=True):
            prog.output(name, gradient)
    plan = pk.sharding_plan(prog)
    assert "all_gather" not in kinds(prog) and plan.placements["y"] == plan.placements["dx"] == [placement]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (S0, R, "all_gather"),
        (S0, S1, "all_to_all"),
        (pk.Partial(), R, "all_reduce"),
        (pk.Partial(), S1, "reduce_scatter"),
    ],
)
def test_reshard_takes_the_fitting_collective(first, second, expected):
    with pk.Program() as prog:
        prog.output("y", pk.reshard(pk.shard_tensor(prog.input("x", [4, 6], "float32"), LINE, [first]), LINE, [second]))
    assert kinds(prog) == [expected]


def test_a_rule_of_the_users_shards_and_the_plan_says_why_it_replicates(scratch_rules):
    @pk.register_composite
    def running_share(x):
        return pk.cumsum(x, 1) / x.sum(1, keepdim=True)

    reasons = []
    for placement in (S0, S1):
        with pk.Program() as prog:
            prog.output("y", running_share(pk.shard_tensor(prog.input("x", [4, 6], "float32"), LINE, [placement])))
        reasons.append(pk.sharding_plan(prog).replications)
    assert reasons[0] == []
    (reason,) = reasons[1]
    assert "cumsum" in reason and "running_share" in reason and reason.endswith("the op needs that axis whole")


def test_one_process_runs_a_marked_program(run):
    np.testing.assert_allclose(run(mlp(), {"x": X})["y"], mlp_result(mlp()), atol=1e-4)


def test_one_process_needs_no_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # which makes importing it fail
    np.testing.assert_allclose(pk.compile(mlp())({"x": X})["y"], mlp_result(mlp()), atol=1e-4)


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "WORLD_SIZE", "PMIX_RANK"])
def test_under_an_unknown_launcher_a_shard_is_not_taken_for_the_whole(monkeypatch, variable):
    with pk.Program() as prog:
        prog.output(
            "y", pk.shard_tensor(prog.input("x", ["n"], "float32"), pk.ProcessMesh([0, 1]), [pk.Shard(0)]).sum()
        )
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setenv(variable, "2")
    with pytest.raises(pk.PirError, match="MPI knows of no other rank"):
        pk.compile(prog, local=True)
    assert pk.compile(prog)({"x": [1, 2]})["y"] == 3
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert pk.compile(prog, local=True)({"x": [1, 2]})["y"] == 3


def test_a_job_of_one_rank_runs_a_mesh_of_one(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "1")
    run = pk.compile(mlp(), mesh=pk.ProcessMesh([0], ["x"]))
    np.testing.assert_allclose(run({"x": X})["y"], mlp_result(mlp()), atol=1e-4)


def test_a_subprocess_of_a_rank_is_told_that_it_is_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_FD", "99999")
    with pytest.raises(pk.PirError, match="not its connection to mpiexec"):
        pk.compile(mlp())


def test_marks_survive_text_and_files_and_leave_no_trace_in_onnx(tmp_path):
    prog = mlp(train=True)
    pk.save(prog, tmp_path / "marked.pir")
    for copy in (pk.parse(str(prog)), pk.load(tmp_path / "marked.pir"), prog.clone()):
        assert str(copy) == str(prog) and pk.sharding_plan(copy).placements == pk.sharding_plan(prog).placements
    pk.save(mlp(), tmp_path / "marked.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "marked.onnx").run(None, {"x": X})
    np.testing.assert_allclose(y, mlp_result(prog), atol=1e-4)


def test_pruning_keeps_the_mark_of_an_argument_but_no_state_for_its_sake():
    with pk.Program() as prog:
        w, unused = prog.parameter("w", X), prog.parameter("unused", X)
        prog.output("y", -w)
        pk.shard_tensor(w, LINE, [S1])
        pk.shard_tensor(unused, LINE, [S1])
    pk.simplify(prog)
    pk.prune(prog, keep_state=False)
    assert pk.sharding_plan(prog).placements == {"y": [S1], "w": [S1]}


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_prints(seed):
    mesh = pk.ProcessMesh(np.arange(6).reshape(3, 2))
    plan = pk.sharding_plan(random_case(seed, mesh)[1], local=seed % 2 == 0)
    assert all(each.description in str(plan) for each in plan.collectives) and str(mesh) in str(plan)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, prog: pk.ProcessMesh([[0, 1], [2]]), "rectangular"),
        (lambda x, prog: pk.ProcessMesh([0, 0]), "distinct"),
        (lambda x, prog: pk.ProcessMesh([0, 1], "x"), "list of 1 distinct names"),
        (lambda x, prog: pk.Shard("x"), "as an int"),
        (lambda x, prog: pk.shard_tensor(x, [0, 1], [R]), "must be a ProcessMesh"),
        (lambda x, prog: pk.shard_tensor(x, LINE, [R, R]), "one entry for each"),
        (lambda x, prog: pk.shard_tensor(x, LINE, [pk.Replicate]), "a placement is"),
        (lambda x, prog: pk.reshard(x, LINE, [pk.Shard(2)]), "names no axis"),
        (lambda x, prog: pk.sharding_plan(prog), "has no marks"),
        (lambda x, prog: pk.compile(prog, mesh=LINE), "has no marks"),
        (lambda x, prog: pk.compile(mlp(), mesh=pk.ProcessMesh([[0, 1]], ["a", "b"])), "one of those names"),
        (lambda x, prog: pk.sharding_plan(mlp(), sizes={"btach": 1}), "did you mean 'batch'"),
        (lambda x, prog: pk.parse(str(mlp()).replace("placements=[1]", "placements=[2]")), "needs a placement"),
        (
            lambda x, prog: [pk.reshard(x, m, [R]) for m in (LINE, pk.ProcessMesh([1, 0]))] and pk.sharding_plan(prog),
            "one mesh",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pk.Program() as prog, pytest.raises(pk.PirError, match=message):
        mistake(prog.input("x", [4, 6], "float32"), prog)


@pytest.mark.parametrize(
    ("ranks", "own", "usable", "expected"), [(4, 16, 16, 4), (4, 4, 4, 4), (4, 16, 8, 2), (32, 16, 16, 1), (1, 2, 2, 2)]
)
def test_ranks_share_out_the_cores_of_their_host(monkeypatch, ranks, own, usable, expected):
    monkeypatch.setenv("MPI_LOCALNRANKS", str(ranks))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16 if pid else own)))
    assert share_of_cores(usable) == expected
