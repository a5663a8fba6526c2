"""Checks that run on every rank of a job: `mpiexec -n 2 python on_ranks.py FOLDER CHECK ...`.

The oracle is the interpreter, which runs the whole program in one process, or NumPy.
"""

import fcntl
import functools
import itertools
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from sharded_transformer import sharded_step
from train_transformer import batch, training_step

import pirkit as pk
from pirkit.backend.native import loader
from pirkit.backend.runtime.memory import ArrayPool
from pirkit.distributed import executable, groups
from pirkit.distributed.groups import Group
from pirkit.system import default_threads
from tests.sharding.random_marks import random_case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
FOLDER = Path(sys.argv[1])
LINE = pk.ProcessMesh(range(SIZE), ["x"])
MESH = LINE if SIZE == 2 else pk.ProcessMesh([[0, 2], [3, 1]], ["x", "y"])
R, S0, S1 = pk.Replicate(), pk.Shard(0), pk.Shard(1)


class Interpreted:
    """Runs a rank's program without compiling its kernels, which makes room for many more programs."""

    threads = 1

    def __init__(self, lowered, threads):
        pk.verify(lowered)
        self.lowered = lowered

    def __call__(self, feed):
        return pk.interpret(self.lowered, feed)


def without_kernels(check):
    return mock.patch.object(executable, "Executable", Interpreted)(check)


def compile_in_turn(source, code, compile_alone=loader._compile):
    """Ranks need the same kernels at the same moment. This way one compiles each, and the others find it cached."""
    with open(FOLDER / f"{loader.disk.key_of(source)}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compile_alone(source, code)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def own(array, axis):
    return np.array_split(array, SIZE, axis)[RANK]


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert_allclose(found[name], array, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


def follows_one_process(data, model):
    prog, whole = sharded_step(data, model), training_step()
    step = pk.compile(prog)
    for number in range(10):
        feed = batch(number, size=7)  # which does not divide evenly
        assert_allclose(step(feed)["loss"], pk.interpret(whole, feed)["loss"], rtol=0, atol=1e-5)
    for name in ("layer0.up.weight", "layer0.up.weight.exp_avg", "layer1.down.weight.exp_avg_sq"):
        assert prog.state.local(name).size * model == whole.state[name].size
        assert_allclose(prog.state[name], whole.state[name], atol=1e-4)


data_parallel_training = functools.partial(follows_one_process, SIZE, 1)
tensor_parallel_training = functools.partial(follows_one_process, SIZE // 2, 2)


def match_one_process(seeds):
    for seed in seeds:
        case, prog = random_case(seed, MESH)
        try:
            for actual, wanted in zip(case.runs(prog, pk.compile(prog)), case.expected, strict=True):
                case.assert_agrees(actual, wanted)
        except Exception as error:
            error.add_note(f"in the program of seed {seed}")
            raise


random_programs = without_kernels(functools.partial(match_one_process, range(100 * SIZE, 100 * SIZE + 200 // SIZE)))
compiled_random_programs = functools.partial(match_one_process, range(SIZE, SIZE + 4))


@without_kernels
def every_move_keeps_every_bit():
    choices = [list(each) for each in itertools.product([R, pk.Partial(), S0, S1], repeat=MESH.ndim)]
    for dtype in ("float32", ml_dtypes.bfloat16, "int8", "bool") if MESH.ndim == 1 else ("float32",):
        data = np.array([[-0.0, np.nan, np.inf], [1, -2, 3]] * 3)[:5]
        data = (data if np.dtype(dtype).itemsize > 1 else np.nan_to_num(data, posinf=9)).astype(dtype)
        with pk.Program() as prog:
            x = prog.input("x", ["n", 3], dtype)
            for first, second in itertools.product(choices, repeat=2):
                prog.output(f"{first} to {second}", pk.reshard(pk.reshard(x, MESH, first), MESH, second))
        run = pk.compile(prog)
        for rows in (5, 1) if dtype == "float32" else (5,):
            for name, array in run({"x": data[:rows]}).items():
                assert array.shape == (rows, 3) and array.tobytes() == data[:rows].tobytes(), (name, dtype)


@without_kernels
def reductions_keep_nan_and_large_sums_are_right():
    with pk.Program() as prog:
        x = pk.shard_tensor(prog.input("x", [3, 20_000], "float32"), LINE, [S0])
        for name in ("sum", "max", "min", "prod", "argmax"):
            prog.output(name, getattr(pk, name)(x, 0))
        prog.output("any", (x > 2).any(0))
        prog.output("few", x[:, :3].sum(0))
    feed = {"x": normal(3, 20_000)}
    feed["x"][[0, 1, 2], [0, 1, 2]] = np.nan
    assert_same(pk.compile(prog)(feed), pk.interpret(prog, feed))


class LikeOpenMpi:
    """A communicator that refuses what Open MPI 5 gets wrong, with 24 bytes in the place of 2 GiB."""

    LONGEST, rank, size = 24, RANK, SIZE

    def __getattr__(self, name):
        def call(*arguments, **options):
            for buffer in (each[0] if isinstance(each, list) else each for each in arguments[:2]):
                if isinstance(buffer, np.ndarray):
                    assert buffer.nbytes <= self.LONGEST and ("reduce" not in name or buffer.itemsize >= 4), name
            return getattr(MPI.COMM_WORLD, name)(*arguments, **options)

        return call


@without_kernels
def narrow_sums_wrap_around():
    for dtype in ("int8", "uint8", "int16", "uint16"):
        with pk.Program() as prog:
            x = pk.shard_tensor(prog.input("x", [SIZE, 301], dtype), LINE, [S0])
            prog.output("whole", pk.reshard(x.sum(0).astype(dtype), LINE, [R]))
            terms = pk.shard_tensor(prog.input("terms", [301], dtype), LINE, [pk.Partial()])
            prog.output("reduced", pk.reshard(terms, LINE, [R]))
            prog.output("scattered", pk.reshard(terms, LINE, [S0]))
        x = np.full((SIZE, 301), np.iinfo(dtype).max - 27, dtype)
        total = x.sum(0, dtype)
        found = pk.compile(prog, local=True)({"x": own(x, 0), "terms": x[0]})
        np.testing.assert_equal(found, {"whole": total, "reduced": total, "scattered": own(total, 0)})


@mock.patch.object(groups, "_LONGEST_MESSAGE", LikeOpenMpi.LONGEST)
def long_messages_go_in_pieces():
    def spans(size):
        lengths = [len(part) for part in np.array_split(range(size), SIZE)]
        return list(zip(itertools.accumulate([0, *lengths]), lengths, strict=False))

    group = Group(LikeOpenMpi(), 1, ArrayPool())
    for dtype, shape in itertools.product(("int8", "float64"), ((9, 11), (1, 27), (5, 1), (2, 2))):
        x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
        total = np.sum([x] * SIZE, 0, dtype)
        assert_array_equal(group.all_reduce(x, combine="add")[0], total, strict=True)
        assert_array_equal(group.all_reduce(x + RANK, combine="maximum")[0], x + (SIZE - 1), strict=True)
        for axis, size in enumerate(shape):
            lies = {"axis": axis, "spans": spans(size)}
            assert_array_equal(group.all_gather(own(x, axis), size=size, **lies), x)
            assert_array_equal(group.reduce_scatter(x, **lies), own(total, axis), strict=True)
            moved = group.all_to_all(
                own(x, axis), size=size, **lies, new_axis=1 - axis, new_spans=spans(shape[1 - axis])
            )
            assert_array_equal(moved, own(x, 1 - axis))


def a_gather_of_over_two_gibibytes():
    half = 2**30 + 2**20
    part = np.zeros(half, np.uint8)  # pages that are never written take no memory
    part[[0, 2**30, -1]] = RANK + 1
    group = Group(MPI.COMM_WORLD, 1, ArrayPool())
    whole = group.all_gather(part, axis=0, spans=[(0, half), (half, half)], size=2 * half)
    assert whole[[0, 2**30, half - 1, half, half + 2**30, -1]].tolist() == [1, 1, 1, 2, 2, 2]
    assert np.count_nonzero(whole) == 6


@without_kernels
def whole_inputs_must_be_the_same_in_every_element():
    with pk.Program() as prog:
        x = pk.shard_tensor(prog.input("x", ["n", 64], "float32"), LINE, [S0])
        prog.output(
            "loss", (x * prog.input("weights", ["n", 1], "float32") * prog.input("scale", [4096, 1, 1], "int8")).sum()
        )
    whole = {"x": normal(12, 64), "weights": normal(12, 1), "scale": np.ones((4096, 1, 1), "int8")}
    for local in (False, True):
        run = pk.compile(prog, local=local)
        feed = whole | {"x": own(whole["x"], 0)} if local else whole
        for name in ("weights", "scale") if local else feed:
            for place in (1, -2):
                changed = feed[name].copy()
                changed.flat[place] += RANK == 1
                with pytest.raises(pk.PirError, match=f"'{name}'.*every rank must pass the same array"):
                    run(feed | {name: changed})
        assert_allclose(run(feed)["loss"], 4096 * (whole["x"] * whole["weights"]).sum(dtype=float), rtol=1e-3)
    with pytest.raises(pk.PirError, match="if each rank loads its own part.*local=True"):
        pk.compile(prog)(whole | {"x": normal(12, 64, seed=RANK)})


def no_rank_is_left_behind_in_a_large_batch_of_sums():
    """A late rank finds MPI's queues full. The ranks then wait outside MPI, where nothing that is queued moves."""
    group, terms = Group(MPI.COMM_WORLD, 1, ArrayPool()), [np.ones(1 << 14, "float32")] * 400
    for attempt in range(3):
        time.sleep(0.03 * RANK)
        assert all(total[-1] == SIZE for total in group.all_reduce(*terms, combine="add"))
        (FOLDER / f"summed.{attempt}.{RANK}").touch()
        deadline = time.monotonic() + 30
        while len(list(FOLDER.glob(f"summed.{attempt}.*"))) < SIZE:
            assert time.monotonic() < deadline, "another rank is still inside the all-reduce"
            time.sleep(0.002)


def dropout_gives_the_mask_of_one_process():
    with pk.Program(seed=3) as prog:
        x = prog.input("x", ["n", 7], "float32")
        for placement in (S0, S1):
            prog.output(str(placement), pk.dropout(pk.reshard(x, LINE, [placement]), 0.5))
    whole, run, feed = prog.clone(), pk.compile(prog), {"x": np.ones((5, 7), "float32")}
    for _ in range(2):
        assert_same(run(feed), pk.interpret(whole, feed))


def each_rank_writes_its_own_part():
    with pk.Program() as prog:
        cache = pk.shard_tensor(prog.buffer("cache", normal(101, 128)), LINE, [S0])
        row, at = prog.input("row", [128], "float32"), prog.input("at", [], "int64")
        cache[40:90:7] = row
        cache[at] = row * 2
        prog.output("d_row", pk.grad(cache * cache, [row])[0])
    whole, run = prog.clone(), pk.compile(prog)
    for at in (0, -1, 47):
        feed, before = {"row": normal(128, seed=at + 5), "at": at}, prog.clone()
        expected_before = whole.state["cache"]
        assert_same(run(feed), pk.interpret(whole, feed))
        assert_array_equal(prog.state.local("cache"), own(whole.state["cache"], 0))
        assert_array_equal(before.state["cache"], expected_before)


@without_kernels
def loops_and_branches_hold_collectives():
    with pk.Program() as prog:
        xs = pk.shard_tensor(prog.input("xs", [4, 5, 6], "float32"), LINE, [S1])
        w = prog.parameter("w", normal(6, 6) / 3)
        last, sums = pk.scan(lambda h, x: (pk.tanh(h @ w + x), h.sum()), pk.zeros([5, 6]), xs)
        chosen = pk.cond(last.max() > 0, lambda: last - last.mean(0), lambda: last)
        prog.output("dw", pk.grad((chosen * chosen).sum() + sums.sum(), [w])[0])
        prog.output("dw again", pk.grad(pk.recompute(lambda x: pk.softmax(x @ w, 0) * x, last), [w])[0])
        prog.output("halved", pk.while_loop(lambda x: abs(x).sum() > 1, lambda x: [x / 2], [last])[0])
    feed = {"xs": normal(4, 5, 6)}
    assert_same(pk.compile(prog)(feed), pk.interpret(prog, feed))


@without_kernels
def local_shards_go_in_and_out():
    with pk.Program() as prog:
        x = pk.shard_tensor(prog.input("x", ["n", 5], "float32"), LINE, [S0])
        scale = prog.input("scale", ["n", 1], "float32")
        prog.output("rows", (x - x.mean(0)) * scale)
        prog.output("columns", pk.reshard(x, LINE, [S1]))
        prog.output("total", x.sum())
    run, x, scale = pk.compile(prog, local=True), normal(7, 5), normal(7, 1, seed=1)
    expected = {"rows": own((x - x.mean(0)) * scale, 0), "columns": own(x, 1), "total": x.sum()}
    assert_same(run({"x": own(x, 0), "scale": scale}), expected)
    with pytest.raises(pk.PirError, match=r"'x' must have shape \[\d, 5\] on rank 0, but has \[1, 5\].*array_split"):
        run({"x": x[1:] if RANK else x[:1], "scale": scale})


@without_kernels
def ranks_that_share_a_shard_must_pass_the_same():
    with pk.Program() as prog:
        prog.output("total", pk.shard_tensor(prog.input("x", ["n"], "float32"), MESH, [S0, R]).sum())
    row = MESH.process_ids.index(RANK) // 2
    run = pk.compile(prog, local=True)
    with pytest.raises(pk.PirError, match="same part must pass the same array, but those of ranks 0 and 2 differ"):
        run({"x": np.full(4, RANK, "float32")})
    assert run({"x": np.full(4, row + 1, "float32")})["total"] == 4 * 1 + 4 * 2


def small_step(mesh, placement):
    with pk.Program(seed=5) as prog:
        w = pk.shard_tensor(prog.parameter("w", normal(6, 5)), mesh, placement)
        loss = (pk.dropout(prog.input("x", [3, 6], "float32") @ w, 0.25) ** 2).mean()
        pk.adamw(loss, [w], lr=0.1)
        prog.output("loss", loss)
    return prog


def train(run, steps):
    return [run({"x": normal(3, 6, seed=step)})["loss"] for step in steps]


def losses_of_one_process():
    return train(functools.partial(pk.interpret, small_step(LINE, [S1])), range(6))


@without_kernels
def training_is_saved():
    prog = small_step(LINE, [S1])
    train(pk.compile(prog), range(3))
    pk.save(prog, FOLDER / "step.pir")
    with pytest.raises(pk.PirError, match="cannot write"):
        pk.save(prog, FOLDER / "no folder" / "step.pir")
    assert_allclose(train(pk.compile(pk.load(FOLDER / "step.pir")), range(3, 6)), losses_of_one_process()[3:], 1e-5)


@without_kernels
def training_resumes_on_another_mesh():
    loaded = pk.load(FOLDER / "step.pir")
    with pytest.raises(pk.PirError, match="has 2 ranks, but the job has 4; launch with `mpiexec -n 2 python"):
        pk.compile(loaded)
    remarked = small_step(MESH, [S0, S1])
    remarked.state.update(loaded.state)
    pk.compile(remarked)
    assert remarked.state.local("w.exp_avg").size <= 9
    assert_same(remarked.state, loaded.clone().state)
    assert_allclose(train(pk.compile(loaded, mesh=LINE), range(3, 6)), losses_of_one_process()[3:], 1e-5)


@without_kernels
def a_rank_reads_and_keeps_only_its_shard():
    weight = normal(2048, 2048)
    if RANK == 0:
        with pk.Program() as prog:
            prog.output("y", prog.input("x", [1, 2048], "float32") @ prog.parameter("w", weight))
        pk.save(prog, FOLDER / "large.pir")
    MPI.COMM_WORLD.Barrier()
    for axis in (0, 1):
        tracemalloc.start()
        with pk.load(FOLDER / "large.pir") as prog:
            pk.shard_tensor(prog.parameters["w"], LINE, [pk.Shard(axis)])
        pk.compile(prog)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert weight.nbytes / SIZE <= peak < 0.7 * weight.nbytes
        assert_array_equal(prog.state.local("w"), own(weight, axis))


def assigned_state_reaches_every_executable():
    with pk.Program() as prog:
        w = pk.shard_tensor(prog.parameter("w", normal(6, 5)), LINE, [S1])
        prog.output("y", prog.input("x", [3, 6], "float32") @ w)
    first, second, x = pk.compile(prog), pk.compile(prog), normal(3, 6)
    for seed in (1, 2):
        prog.state["w"] = normal(6, 5, seed=seed)
        for run in (first, second):
            assert_same(run({"x": x}), {"y": x @ normal(6, 5, seed=seed)})
        assert_array_equal(prog.state.local("w"), own(normal(6, 5, seed=seed), 1))
    assert first.threads == max(1, default_threads() // SIZE)
    assert first.peak_bytes({"x": x}) > 0 and first.source()


@without_kernels
def ranks_that_disagree_all_raise_and_can_go_on():
    prog, x = small_step(LINE, [S1]), normal(3, 6)
    run, weight = pk.compile(prog), prog.state["w"]
    with pytest.raises(pk.PirError, match="unknown input 'z'"):
        run({"z" if RANK else "x": x})
    with pytest.raises(pk.PirError, match=r"'x' must have shape \[3, 6\] on rank 1, but has \[2, 6\]"):
        run({"x": x[: 2 if RANK else 3]})
    with pytest.raises(pk.PirError, match="'x' is not sharded, so every rank must pass the same array"):
        run({"x": x + RANK})
    with pytest.raises(pk.PirError, match="is reading the sharded state 'w'"):
        run({"x": x}) if RANK else prog.state["w"]
    with pytest.raises(pk.PirError, match="compile different programs"):
        pk.compile(small_step(LINE, [S1 if RANK else S0]))
    for function, message in (
        (lambda x: x * (2.0 + RANK), "constants of the program differ between ranks 0 and 1"),
        (lambda x: x * normal(6, seed=RANK), "constants of the program differ"),
        (lambda x: x[:, RANK : RANK + 2], "compile different programs"),
        (lambda x: x - x * x if RANK else x * x - x, "compile different programs"),
        (lambda x: x / (x.shape[0] + RANK), "compile different programs"),
    ):
        with pk.Program() as own_way:
            own_way.output("y", function(pk.shard_tensor(own_way.input("x", ["n", 6], "float32"), LINE, [S0])))
        with pytest.raises(pk.PirError, match=message):
            pk.compile(own_way)
    with pytest.raises(pk.PirError, match="cannot have a memory_budget"):
        pk.compile(prog, memory_budget=1 << 30)
    prog.state["w"] = weight + RANK
    with pytest.raises(pk.PirError, match="the state 'w' differs between ranks 0 and 1"):
        run({"x": x})
    prog.state["w"], prog.seed = weight, RANK
    with pytest.raises(pk.PirError, match="every rank must have one seed"):
        run({"x": x})
    prog.seed = 5
    assert_allclose(train(run, range(6)), losses_of_one_process(), 1e-5)


@without_kernels
def parsed_text_needs_its_state():
    original = small_step(LINE, [S1])
    prog = pk.parse(str(original))
    run = pk.compile(prog)
    with pytest.raises(pk.PirError, match="'w' has no data"):
        train(run, [0])
    prog.state.update(original.state)
    assert_allclose(train(run, range(6)), losses_of_one_process(), 1e-5)


@without_kernels
def a_captured_layer_is_sharded():
    np.random.seed(0)
    net, x = pk.to_static(pk.Sequential(pk.Linear(6, 4), pk.Linear(4, 2))), normal(3, 6)
    whole = net.program(x)
    with whole.clone() as prog:
        pk.shard_tensor(prog.parameters["0.weight"], LINE, [S1])
    feed = dict.fromkeys(prog.inputs, x)
    assert_same(pk.compile(prog)(feed), pk.interpret(whole, feed))
    assert prog.state.local("0.weight").shape == (6, 2) and prog.state.local("1.weight").shape == (2, 2)


def a_weight_that_one_rank_has_packed_is_sharded():
    with pk.Program() as prog:
        prog.output("y", prog.input("x", [3, 128], "float32") @ prog.parameter("w", normal(128, 128) / 9))
    feed = {"x": normal(3, 128)}
    expected = pk.compile(prog)(feed) if RANK == 0 else pk.interpret(prog, feed)
    with prog:
        pk.shard_tensor(prog.parameters["w"], LINE, [S1])
    assert_same(pk.compile(prog)(feed), expected)
    assert_array_equal(prog.state.local("w"), own(normal(128, 128) / 9, 1))


def a_program_without_marks_is_local():
    if RANK == 1:
        with pk.Program() as prog:
            prog.output("y", -prog.input("x", [2], "float32"))
        run = pk.compile(prog)
        assert run({"x": [1, 2]})["y"].tolist() == [-1, -2] and run.threads == max(1, default_threads() // SIZE)


if __name__ == "__main__":
    loader._compile = compile_in_turn
    for check in sys.argv[2:]:
        globals()[check]()
        sys.stdout.write(f"passed {check}\n")
        sys.stdout.flush()
