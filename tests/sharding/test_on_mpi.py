"""Sharded programs under the real mpiexec. One launch runs many of the checks in on_ranks.py."""

from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from tests.sharding.launching import mpiexec

ON_ANY_MESH = [
    "tensor_parallel_training",
    "random_programs",
    "every_move_keeps_every_bit",
    "long_messages_go_in_pieces",
]
ON_TWO_RANKS = [
    "training_is_saved",
    "data_parallel_training",
    *ON_ANY_MESH,
    "compiled_random_programs",
    "reductions_keep_nan_and_large_sums_are_right",
    "narrow_sums_wrap_around",
    "whole_inputs_must_be_the_same_in_every_element",
    "no_rank_is_left_behind_in_a_large_batch_of_sums",
    "dropout_gives_the_mask_of_one_process",
    "each_rank_writes_its_own_part",
    "loops_and_branches_hold_collectives",
    "local_shards_go_in_and_out",
    "a_rank_reads_and_keeps_only_its_shard",
    "assigned_state_reaches_every_executable",
    "ranks_that_disagree_all_raise_and_can_go_on",
    "parsed_text_needs_its_state",
    "a_captured_layer_is_sharded",
    "a_weight_that_one_rank_has_packed_is_sharded",
    "a_program_without_marks_is_local",
]
ON_A_SQUARE = ["training_resumes_on_another_mesh", "ranks_that_share_a_shard_must_pass_the_same", *ON_ANY_MESH]


def run_checks(ranks, folder, checks):
    status, output = mpiexec(ranks, Path(__file__).with_name("on_ranks.py"), folder, *checks)
    assert status == 0, output
    assert all(output.count(f"passed {check}\n") == ranks for check in checks), output


def test_two_ranks_then_a_square_mesh_then_one_process(tmp_path):
    """Each resumes from the file that the first job saved."""
    run_checks(2, tmp_path, ON_TWO_RANKS)
    run_checks(4, tmp_path, ON_A_SQUARE)
    prog = pk.load(tmp_path / "step.pir")
    assert prog.state["w.step"] == 3 and prog.state["w.exp_avg"].shape == (6, 5) and prog.state["w.exp_avg"].all()
    feed = {"x": np.ones((3, 6), "float32")}
    expected = pk.interpret(prog.clone(), feed)["loss"]
    np.testing.assert_allclose(pk.compile(prog)(feed)["loss"], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_gather_of_over_two_gibibytes(tmp_path):
    run_checks(2, tmp_path, ["a_gather_of_over_two_gibibytes"])


JOB = """
import os, sys
{start}
import numpy as np
import pirkit as pk

with pk.Program() as prog:
    places = pk.shard_tensor(prog.input("places", [2], "int64"), pk.ProcessMesh([0, 1]), [pk.Shard(0)])
    prog.output("y", prog.parameter("table", np.arange(5.0))[places].sum())
is_odd = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1"
if is_odd:
    {before}
run = pk.compile(prog)
if is_odd:
    {after}
run({{"places": {places}}})
print("went on")
"""
USES_MPI = "from mpi4py import MPI"
IS_LATE = "import time; time.sleep(1.5)"  # which must not be taken for an exit


def job(start="", before="pass", after="pass", places="[0, 1]"):
    return JOB.format(start=start, before=before, after=after, places=places)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"before": "raise KeyError('before MPI starts')"}, "KeyError: 'before MPI starts'"),
        ({"before": "sys.exit()"}, "1 of the 2 ranks on this host exited before compiling"),
        ({"start": USES_MPI, "before": "sys.exit()"}, "rank 1 exited before compiling"),
        ({"before": IS_LATE, "after": "raise KeyError('between runs')"}, "KeyError: 'between runs'"),
        ({"start": USES_MPI, "before": IS_LATE, "after": "sys.exit()"}, "but rank 1 is exiting"),
        ({"places": [0, 9]}, "index 9 is out of range"),
    ],
)
def test_an_error_on_one_rank_ends_the_job(fault, message):
    status, output = mpiexec(2, "-c", job(**fault))
    assert status != 0 and message in output and "went on" not in output, output


def test_a_job_of_one_rank_refuses_a_larger_mesh():
    status, output = mpiexec(1, "-c", job())
    assert status != 0 and "has 2 ranks, but the job has 1; launch with `mpiexec -n 2 python" in output, output
