"""Every sample of every built-in rule goes through op_check. Select with `-k family` or `-k op`."""

import importlib
import pkgutil
from collections import Counter

import pytest

import pirkit as pk
import prim_rules
from passes.lowering import composite_names
from pir.composite import COMPOSITE_TABLE
from pirkit.check.rule_check import Call, check_call
from tests.rules.sample_table import samples_by_family


def _numbered_cases():
    seen = Counter()
    for family, cases in samples_by_family().items():
        for case in cases:
            yield pytest.param(case, seen[case.name], id=f"{family}-{case.name}-{seen[case.name]}")
            seen[case.name] += 1


CASES = list(_numbered_cases())


@pytest.mark.parametrize(("case", "number"), CASES)
def test_sample(case, number):
    # Kernels are slow to compile, so one program of each op is: the first sample's, with symbolic sizes.
    call = Call(case.op, case.arguments, case.attributes)
    unchecked = check_call(call, case.reference, compiled=number == 0, **case.options)
    assert not unchecked, "the op is not smooth near this sample; choose another, or lower `derivatives`"


def test_every_built_in_rule_has_a_sample():
    built_in = {name for name, entry in COMPOSITE_TABLE.items() if entry.is_built_in}
    sampled = set()
    for case, _ in (parameters.values for parameters in CASES):
        if hasattr(case.op, "op_name"):
            sampled.add(case.op.op_name)
        else:
            sampled |= composite_names([Call(case.op, case.arguments, case.attributes).program().entry])
    assert sorted(built_in - sampled) == []


def test_pirkit_offers_what_each_family_offers():
    for found in pkgutil.iter_modules(prim_rules.__path__):
        family = importlib.import_module(f"prim_rules.{found.name}")
        for name in getattr(family, "__all__", ()):
            offered, own = getattr(pk, name, None), getattr(family, name)
            assert own in (offered, getattr(offered, "__wrapped__", None)), (
                f"pirkit/ops.py must import {found.name}.{name}"
            )
