"""The CPU that kernels are compiled for, and how many of its cores this process may use."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

# numba turns AVX off on these unless NUMBA_ENABLE_AVX asks for it.
_SLOW_AVX = frozenset({"corei7-avx", "core-avx-i", "sandybridge", "ivybridge", "nocona"})

_PROBE = """
define <16 x float> @probe(<16 x float> %x, half %h, ptr %out) {
  %wide = fpext half %h to float
  store float %wide, ptr %out
  %bits = bitcast <16 x float> %x to <16 x i32>
  %shifted = lshr <16 x i32> splat (i32 -1), %bits
  store volatile <16 x i32> %shifted, ptr %out
  %square = fmul <16 x float> %x, %x
  ret <16 x float> %square
}
"""


@dataclass(frozen=True)
class Cpu:
    """The compilation target. `name` and `features` are in LLVM's spelling."""

    triple: str
    name: str
    features: str
    vector_bytes: int
    vector_registers: int
    converts_float16: bool
    permutes: bool = False
    """Whether one instruction looks each lane up in a register."""
    dots_bytes: bool = False
    """Whether one instruction adds four products of bytes to each lane, exactly."""


@cache
def host_cpu() -> Cpu:
    """This machine's CPU, as narrowed by NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name.lower() == "generic" else None)
    if features is None:
        features = _host_features()
        if triple.startswith("x86") and not _avx_enabled(name):
            features += ",-avx"  # last, so that it also takes out every feature that implies AVX
    if not triple.startswith("x86"):
        arm = triple.startswith(("aarch64", "arm64"))
        return Cpu(triple, name, features, 16, 32 if arm else 16, converts_float16=arm)
    # A CPU's name implies features that only LLVM knows, so see which instructions it picks.
    assembly = target_machine(triple, name, features).emit_assembly(llvm.parse_assembly(_PROBE))
    vector_bytes = 64 if "zmm" in assembly else 32 if "ymm" in assembly else 16
    has_avx2 = "vpsrlv" in assembly and vector_bytes > 16
    has_vnni = has_avx2 and ("+avx512vnni" if vector_bytes == 64 else "+avxvnni") in features.split(",")
    registers = 32 if vector_bytes == 64 else 16
    return Cpu(triple, name, features, vector_bytes, registers, "vcvt" in assembly, has_avx2, has_vnni)


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return ""


def _avx_enabled(name: str) -> bool:
    try:
        return bool(int(os.environ["NUMBA_ENABLE_AVX"]))
    except (KeyError, ValueError):
        return name not in _SLOW_AVX


def target_machine(triple: str, name: str, features: str) -> llvm.TargetMachine:
    """A code generator whose objects can be loaded at any address."""
    # The small model reads a constant relative to the instruction; the large one spends a register on each.
    model = {"reloc": "pic", "codemodel": "small"} if triple.startswith("x86") else {}
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=2, jit=True, **model)


def default_threads() -> int:
    """The number of cores that this process may run on, capped by its cgroups' CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The quotas, in whole cores, of the cgroups listed in `membership` and of their ancestors."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / ancestor for ancestor in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit() and period.isdigit():
                    yield max(1, math.ceil(int(quota) / int(period)))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
