"""The CPU that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from pirkit.system import arm_features

# numba turns AVX off on these unless NUMBA_ENABLE_AVX asks for it.
_SLOW_AVX = frozenset({"corei7-avx", "core-avx-i", "sandybridge", "ivybridge", "nocona"})

_ARM = ("aarch64", "arm64")

# A CPU's name implies features that only LLVM knows, so we see which instructions it picks for these.
_X86_PROBE = """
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
_ARM_PROBE = """
define i32 @probe_{0}(<16 x i8> %a, <16 x i8> %b) {{
  %left = zext <16 x i8> %a to <16 x i32>
  %right = {0} <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add(<16 x i32> %products)
  ret i32 %sum
}}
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
    dots_mixed_signs: bool = False
    """Whether that instruction takes unsigned bytes on one side and signed ones on the other."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(_ARM)


@cache
def host_cpu() -> Cpu:
    """This machine's CPU, as narrowed by NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    is_narrowed = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"  # LLVM also calls an unknown CPU so
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if is_narrowed else None)
    if features is None:
        features = _host_features()
        if triple.startswith("x86") and not _avx_enabled(name):
            features += ",-avx"  # last, so that it also takes out every feature that implies AVX
        if triple.startswith(_ARM):
            reported = [f"{'+' if has else '-'}{feature}" for feature, has in arm_features().items()]
            features = ",".join(filter(None, [features, *reported]))
    if triple.startswith("x86"):
        return _x86(triple, name, features)
    if triple.startswith(_ARM):
        return _arm(triple, name, features)
    return Cpu(triple, name, features, 16, 16, converts_float16=False)


def _arm(triple: str, name: str, features: str) -> Cpu:
    probe = _ARM_PROBE.format("zext") + _ARM_PROBE.format("sext")
    assembly = target_machine(triple, name, features).emit_assembly(llvm.parse_assembly(probe))
    has_dot = "udot" in assembly
    return Cpu(triple, name, features, 16, 32, True, True, has_dot, has_dot and "usdot" in assembly)


def _x86(triple: str, name: str, features: str) -> Cpu:
    assembly = target_machine(triple, name, features).emit_assembly(llvm.parse_assembly(_X86_PROBE))
    vector_bytes = 64 if "zmm" in assembly else 32 if "ymm" in assembly else 16
    has_avx2 = "vpsrlv" in assembly and vector_bytes > 16
    has_vnni = has_avx2 and ("+avx512vnni" if vector_bytes == 64 else "+avxvnni") in features.split(",")
    registers = 32 if vector_bytes == 64 else 16
    return Cpu(triple, name, features, vector_bytes, registers, "vcvt" in assembly, has_avx2, has_vnni, has_vnni)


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
