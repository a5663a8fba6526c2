"""Sharded programs under the real mpiexec. One launch runs many of the checks in on_ranks.py."""

from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from tests.sharding.launching import mpiexec

ANY_MESH = ["random_programs", "every_move_keeps_every_bit"]


def run_checks(ranks, folder, *checks):
    status, output = mpiexec(ranks, Path(__file__).with_name("on_ranks.py"), folder, *checks)
    assert status == 0, output
    assert all(output.count(f"passed {check}\n") == ranks for check in checks), output


def test_a_transformer_follows_one_process_on_two_ranks(tmp_path):
    run_checks(2, tmp_path, "data_parallel_training", "tensor_parallel_training")


def test_a_transformer_follows_one_process_on_a_square_mesh(tmp_path):
    run_checks(4, tmp_path, "tensor_parallel_training")


def test_programs_match_one_process_on_two_ranks(tmp_path):
    run_checks(
        2,
        tmp_path,
        *ANY_MESH,
        "compiled_random_programs",
        "reductions_keep_nan_and_large_sums_are_right",
        "dropout_gives_the_mask_of_one_process",
        "each_rank_writes_its_own_part",
        "loops_and_branches_hold_collectives",
        "local_shards_go_in_and_out",
        "a_rank_reads_and_keeps_only_its_shard",
        "assigned_state_reaches_every_executable",
        "ranks_that_disagree_all_raise_and_can_go_on",
        "parsed_text_needs_its_state",
        "a_program_without_marks_is_local",
    )


def test_programs_and_saved_state_move_to_a_square_mesh_and_to_one_process(tmp_path):
    run_checks(2, tmp_path, "training_is_saved")
    run_checks(4, tmp_path, "training_resumes_on_another_mesh", *ANY_MESH)
    prog = pk.load(tmp_path / "step.pir")
    assert prog.state["w.step"] == 3 and prog.state["w.exp_avg"].shape == (6, 5) and prog.state["w.exp_avg"].all()
    feed = {"x": np.ones((3, 6), "float32")}
    expected = pk.interpret(prog.clone(), feed)["loss"]
    np.testing.assert_allclose(pk.compile(prog)(feed)["loss"], expected, rtol=1e-5)


JOB = """
import os, sys
import numpy as np
import pirkit as pk

with pk.Program() as prog:
    places = pk.shard_tensor(prog.input("places", [2], "int64"), pk.ProcessMesh([0, 1]), [pk.Shard(0)])
    prog.output("y", prog.parameter("table", np.arange(5.0))[places].sum())
is_odd = os.environ["PMI_RANK"] == "1"
if is_odd:
    {before}
run = pk.compile(prog)
if is_odd:
    {after}
run({{"places": {places}}})
print("went on")
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"before": "raise KeyError('before MPI starts')"}, "KeyError: 'before MPI starts'"),
        ({"after": "raise KeyError('between runs')"}, "KeyError: 'between runs'"),
        ({"after": "sys.exit()"}, "but rank 1 is exiting"),
        ({"places": [0, 9]}, "index 9 is out of range"),
    ],
)
def test_an_error_on_one_rank_ends_the_job(fault, message):
    status, output = mpiexec(2, "-c", JOB.format(**{"before": "pass", "after": "pass", "places": [0, 1]} | fault))
    assert status != 0 and message in output and "went on" not in output, output
