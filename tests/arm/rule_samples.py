"""Each rule's first sample, compiled against interpreted. The references stay out: many need PyTorch."""

import pytest

from pirkit.check.rule_check import Call, check_call
from tests.rules.sample_table import samples_by_family

FIRST = {case.name: case for cases in samples_by_family().values() for case in reversed(cases)}


@pytest.mark.parametrize("name", FIRST)
def test_rule(name):
    case = FIRST[name]
    tolerances = {key: value for key, value in case.options.items() if key in ("rtol", "atol")}
    check_call(Call(case.op, case.arguments, case.attributes), None, derivatives=0, **tolerances)
