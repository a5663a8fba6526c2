"""From kernel source to the address of its machine code, through the disk cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import llvmlite.binding as llvm

from pir.errors import UnsupportedError
from pirkit.interrupts import shielded
from pirkit.system import why_no_kernels

from . import cache as disk
from .compile_pool import shared_out
from .cpu import host_cpu, target_machine

_addresses: dict[str, int] = {}
_compiled = 0


def load_kernels(
    sources: Sequence[str], progress: Callable[[int, int], None] | None = None, cores: int = 1
) -> list[int]:
    """The C address of each source's `kernel(args, begin, end, scratch)`, valid for the life of the process.

    `progress(done, total)` counts the kernels that have to be compiled, from 0; with none it is not called.
    """
    if missing := [source for source in dict.fromkeys(sources) if source not in _addresses]:
        check_host()
        missing = shielded(partial(_not_cached, missing))
    if missing:
        progress = progress or (lambda done, total: None)
        progress(0, len(missing))
        with shared_out(missing, cores) as backlog:
            for done, (source, code) in enumerate(backlog, 1):
                shielded(partial(_compile, source, code))
                progress(done, len(missing))
    return [_addresses[source] for source in sources]


@cache
def check_host() -> None:
    """Raise if kernels cannot run here."""
    if not (reason := why_no_kernels()):
        try:
            return llvm.check_jit_execution()
        except OSError:
            reason = "the system forbids this process to run the code that it generates"
    raise UnsupportedError(f"compiled kernels cannot run here: {reason}; pk.interpret runs a program without them")


def compiled_count() -> int:
    """How many kernels numba has compiled for this process, the driver's own included."""
    return _compiled


def _not_cached(sources: Sequence[str]) -> list[str]:
    """Load those that the disk has, and give the others."""
    for source in sources:
        if source not in _addresses and (code := disk.read(key := disk.key_of(source))):
            _addresses[source] = _link(code, key)
    return [source for source in sources if source not in _addresses]


def _compile(source: str, code: bytes | None) -> None:
    """`code` is what a helper has made of it."""
    global _compiled
    if not _not_cached([source]):  # another thread or process got there first
        return
    key = disk.key_of(source)
    if code is None:
        from .compiler import compile_kernel  # importing numba takes longer than loading a whole model's kernels

        code = compile_kernel(source, disk.symbol_of(key))
    _compiled += 1
    disk.write(key, code)
    _addresses[source] = _link(code, key)


def _link(code: bytes, key: str) -> int:
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(disk.symbol_of(key))


@cache
def _engine() -> llvm.ExecutionEngine:
    cpu = host_cpu()
    machine = target_machine(cpu.triple, cpu.name, cpu.features)
    # llvmlite's memory manager keeps an object's sections together, as the small code model requires.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
