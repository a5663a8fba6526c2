"""The table of ATen ops, against eager PyTorch."""

import re
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import pirkit as pk
from pirkit.formats.torch_import.foreach import foreach_decompositions
from tests.torch_in import suite
from tests.torch_in.recorded_calls import Recorded, through_table
from tests.torch_in.support_table import MADE_FUNCTIONAL, core_names, name_of

aten = torch.ops.aten


def assert_all_match(outcomes):
    assert [f"{each.call}: {each.detail}" for each in outcomes if each.verdict == "failed"] == []
    passed = {name_of(each.call.op) for each in outcomes if each.verdict == "passed"}
    assert [name for name in core_names() if MADE_FUNCTIONAL.get(name, name) not in passed] == []


def test_each_core_op_matches_eager():
    assert_all_match([suite.outcome(call) for call in suite.chosen_calls([torch.float32], 2, 4)])


@pytest.mark.slow
@pytest.mark.parametrize(("run", "calls_each"), [(pk.interpret, 60), (suite.compiled, 3)])
def test_many_calls_match_eager(run, calls_each):
    assert_all_match([suite.outcome(call, run) for call in suite.chosen_calls(suite.DTYPES_TRIED, 12, calls_each)])


def test_each_foreach_op_is_its_op_on_each_tensor():
    tensors = [torch.rand(3) + 0.1, torch.rand(2, 2) + 0.1]
    samples = {"List[Tensor]": tensors, "number": 0.5, "List[number]": [0.5, 2.0], "Tensor": torch.tensor(0.5)}
    samples["Tensor scalars"] = torch.tensor([0.5, 2])
    for op, decomposition in foreach_decompositions().items():
        given = [each for each in op._schema.arguments if not each.has_default_value()]
        arguments = [samples.get(f"{each.type} {each.name}", samples[str(each.type)]) for each in given]
        if "_mm" in str(op):
            arguments = [tensors[1:], tensors[1:]]
        assert_close(decomposition(*arguments), op(*arguments), msg=str(op))


def test_the_page_lists_the_core_ops():
    page = (Path(__file__).parents[2] / "docs" / "pytorch-support.md").read_text("utf-8")
    listed = re.findall(r"^\| `(\S+)` \| [1-9]", page, re.MULTILINE)
    assert listed == [name.removesuffix(".default") for name in core_names()]


def test_the_core_ops_that_write_to_their_operands():
    def function(x, angles, mean, variance):
        aten.atan2.out(x, x + 1, out=angles)
        y = aten._native_batch_norm_legit.default(x, None, None, mean, variance, True, 0.1, 1e-5)[0]
        return aten.resize_.default(y * 2, [5]), angles, mean, variance

    x = torch.randn(4, 3)
    ours = torch.compile(function, backend="pirkit", options={"strict": True}, fullgraph=True)
    assert_close(*(each(x, torch.zeros(4, 3), torch.zeros(3), torch.ones(3)) for each in (ours, function)))


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (aten.rand.default, ([4000],)),
        (aten.randn.default, ([4000],)),
        (aten.randperm.default, (4000,)),
        (aten.randint.low, (-3, 4, [4000])),
        (aten.native_dropout.default, (torch.ones(4000), 0.3, True)),
        (aten.uniform.default, (torch.ones(4000), -2, 5)),
        (aten.normal_functional.default, (torch.ones(4000), 3, 2)),
        (aten.exponential.default, (torch.ones(4000), 2)),
        (aten.bernoulli.p, (torch.ones(4000), 0.2)),
        (aten.multinomial.default, (torch.tensor([1.0, 0, 3, 2]), 4000, True)),
    ],
    ids=lambda each: name_of(each) if callable(each) else "",
)
def test_a_random_op_has_eagers_distribution(op, arguments):
    for found, expected in through_table(Recorded(op, arguments, {}, op(*arguments))):
        assert stats.ks_2samp(found[:2000].float(), expected[:2000].float(), method="asymp").pvalue > 1e-3
