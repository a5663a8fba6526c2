"""Python's own statements and integers in a kernel, what is refused, and the code for each kind of CPU."""

import platform
import re
import textwrap

import numpy as np
import pytest
from numba.core.errors import TypingError

from pirkit.backend.native import host_cpu
from pirkit.backend.native.compiler import kernel_assembly

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


def test_plain_integers_and_control_flow_are_pythons(run_kernel):
    body = """
        a = word(p0, 0)
        b = word(p0, 1)
        total = 0
        for i in range(a, b, word(p0, 2)):
            if i % 3 == 0 and not i > 7:
                continue
            for j in range(abs(i)):
                total += j if 0 < j <= 4 or i < 0 else -1
                if j == 9:
                    break
        while total > 20:
            total //= 2
        set_word(p1, 0, total)
        set_word(p1, 1, a // b)
        set_word(p1, 2, a % b)
        set_word(p1, 3, min(a, b, 3) * max(a, -b) + (a < b))
    """
    for given in [(-7, 12, 1), (13, -5, -2), (4, 4, 1), (-9, -2, 3), (5, 2, 1)]:
        got, want = np.zeros(4, np.int64), [0] * 4
        run_kernel(body, np.array(given), got)
        exec(textwrap.dedent(body), {"p0": given, "p1": want, "word": tuple.__getitem__, "set_word": list.__setitem__})
        assert got.tolist() == want


def test_a_name_may_be_reused_for_another_type(run_kernel):
    body = """
        for i in range(2):
            v = load(int64, 2, p0, 2 * i)
            if i:
                store(p0, 2 * i, v + v)
        for i in range(4, 5):
            v = load(int64, 1, p0, i)
            if i:
                store(p0, i, -v)
    """
    values = np.arange(5)
    run_kernel(body, values)
    assert values.tolist() == [0, 1, 4, 6, -4]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("const(float32, 1) + const(float64, 1)", "one dtype"),
        ("const(float32, 1) * 2", "one dtype"),
        ("lane_ids(4) + lane_ids(8)", "only one lane"),
        ("lane_ids(3)", "power of two"),
        ("lane_ids(end)", "must be a literal"),
        ("exp(lane_ids(4))", "must be floats"),
        ("lane_ids(4) / 2", "not defined for int64"),
        ("bitcast(lane_ids(4), float32)", "widths must be equal"),
        ("if lane_ids(4) > 0: return", "a condition"),
        ("missing(1)", "'missing' is not defined"),
        ("len(end)", "not part of the kernel language"),
    ],
)
def test_ill_typed_kernels_are_refused(run_kernel, body, message):
    with pytest.raises(TypingError, match=message):
        run_kernel(body)


@x86_only
def test_a_register_tile_stays_in_full_width_registers():
    cpu = host_cpu()
    lanes, rows, columns = cpu.vector_bytes // 4, range(6), range(cpu.vector_registers // 8)
    if cpu.vector_bytes == 16:
        pytest.skip("there is no fused multiply-add")
    lines = [f"c{i}{j} = splat(const(float32, 0), {lanes})" for i in rows for j in columns]
    lines += ["for k in range(begin, end):"]
    lines += [f"    b{j} = load(float32, {lanes}, scratch, (4 * k + {j}) * {lanes})" for j in columns]
    for i in rows:
        lines += [f"    a{i} = load(float32, 1, args, {i} * end + k)"]
        lines += [f"    c{i}{j} = fma(a{i}, b{j}, c{i}{j})" for j in columns]
    lines += [f"store(scratch, {(4 * i + j) * lanes}, c{i}{j})" for i in rows for j in columns]
    assembly = kernel_assembly("\n    ".join(["def kernel(args, begin, end, scratch):", *lines]))
    register = {32: "ymm", 64: "zmm"}[cpu.vector_bytes]
    assert len(re.findall(rf"vfmadd\w+\s.*%{register}", assembly)) == len(rows) * len(columns)
    assert not re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm", assembly)


DESCRIBE = """
import sys
from pirkit.backend.native import host_cpu
cpu = host_cpu()
print(cpu.vector_bytes, cpu.vector_registers, cpu.converts_float16, "numba" in sys.modules)
"""


@x86_only
@pytest.mark.parametrize(
    ("variables", "description"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, "16 16 False False"),
        ({"NUMBA_ENABLE_AVX": "0"}, "16 16 False False"),
        ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}, "32 16 True False"),
        ({"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx512f"}, "64 32 True False"),
    ],
)
def test_numbas_variables_choose_the_cpu(python, monkeypatch, variables, description):
    for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"):
        monkeypatch.delenv(name, raising=False)
    assert python("-c", DESCRIBE, **variables) == description


@x86_only
@pytest.mark.parametrize("name", ["generic", "haswell"])
@pytest.mark.parametrize(
    "selection", ["tie or low_bits or (operators and float16) or bound", pytest.param("", marks=pytest.mark.slow)]
)
def test_older_cpus_give_the_same_answers(python, name, selection):
    if name == "haswell" and "+avx2" not in host_cpu().features:
        pytest.skip("this CPU cannot run AVX2")
    files = [f"tests/native/test_{topic}.py" for topic in ("arithmetic", "elementary", "memory")]
    options = ["-q", "-p", "no:cacheprovider", "-k", selection]
    variables = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    python("-m", "pytest", *options, *files, **variables)
