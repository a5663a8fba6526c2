import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.inspection import Lineage
from tests.backend.programs import kernels_of
from tests.viewer.programs import layers, with_regions


def places(step):
    return [op.location.source for op in step.sources]


def test_a_kernel_is_credited_to_its_own_layer_although_layers_share_their_constants():
    prog = layers(3)
    before = str(prog)
    lineage = Lineage(prog)
    by_step = [{place[-1] for place in places(step)} for step in lineage.steps]
    assert all(len(numbers) == 1 for numbers in by_step)
    assert {op for step in lineage.steps for op in step.sources} == set(prog.walk())
    assert len(lineage.steps) == len(kernels_of(prog))
    assert [places(step) for step in lineage.setup] == [[f"matmul_{layer}"] for layer in range(3)]
    assert str(prog) == before


def test_ops_of_one_line_are_told_apart():
    with pk.Program() as prog:
        x, y = prog.input("x", [3], "float32"), prog.input("y", [5], "float32")
        prog.output("a", pk.relu(x)), prog.output("b", pk.relu(y))
    first, second = prog.entry.ops
    assert first.location == second.location
    assert {step.results[0].shape: step.sources for step in Lineage(prog).steps} == {(3,): [first], (5,): [second]}


def test_a_view_belongs_to_the_kernel_that_reads_through_it():
    with pk.Program() as prog:
        x, w = prog.input("x", [1, 2, 5, 5], "float32"), prog.parameter("w", np.ones((3, 2, 1, 1), "float32"))
        prog.output("y", pk.conv2d(x, w, prog.parameter("b", np.ones(3, "float32"))))
    lineage = Lineage(prog)
    assert {op for step in lineage.steps + lineage.setup for op in step.primitives} == set(lineage.lowered.walk())


def test_regions_and_host_ops_are_traced():
    steps = Lineage(with_regions()).steps
    kinds = {op.name: step.name.split()[0] for step in steps for op in step.sources}
    assert [kinds[name] for name in ("while", "cond", "tanh", "exp", "sin")] == ["host"] * 2 + ["kernel"] * 3
    assert any(step.name.startswith("host") and step.work.name == "nonzero" for step in steps)


def test_an_error_still_names_the_users_line():
    with pk.Program() as prog:
        prog.output("y", prog.input("x", [3], "float32")[prog.input("i", [1], "int64")])
    with pytest.raises(IndexError, match=r"at test_lineage.py:\d+"):
        Lineage(prog).executable({"x": np.zeros(3, "float32"), "i": [7]})
