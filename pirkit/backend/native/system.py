"""What the driver needs beyond arithmetic: atomics, stack memory, and calls to kernels, libc and CPython."""

from collections.abc import Callable

from .casts import cast
from .cpu import host_cpu
from .memory import element_address
from .vectors import DType, Vec, bool_, declare, emit, instruction, int32, int64, statement

RUN_PARAMETER = "this_run"
"""A kernel's hidden fifth parameter, which it passes on to those that it calls."""

_MXCSR_CONTROL = 0xFFC0  # without the flags of past exceptions

# Result (None for void) and parameters. A pointer travels as an int64, in the same register.
C_FUNCTIONS: dict[str, tuple[DType | None, list[DType]]] = {
    "clock_gettime": (int32, [int32, int64]),
    "getpid": (int32, []),
    "memmove": (int64, [int64, int64, int64]),
    "pthread_main_np": (int32, []),
    "sched_yield": (int32, []),
    "PyErr_CheckSignals": (int32, []),
    "PyErr_Occurred": (int64, []),
    "PyEval_RestoreThread": (None, [int64]),
    "PyEval_SaveThread": (int64, []),
    "PyLong_AsLongLong": (int64, [int64]),
    "PyLong_FromLongLong": (int64, [int64]),
    "PyBytes_FromStringAndSize": (int64, [int64, int64]),
    "PyThread_acquire_lock": (int32, [int64, int32]),
    "PyThread_get_thread_ident": (int64, []),
    "PyThread_get_thread_native_id": (int64, []),
    "PyThread_release_lock": (None, [int64]),
    "PyType_IsSubtype": (int32, [int64, int64]),
}


def c_function(name: str) -> Callable[..., Vec | None]:
    result, parameters = C_FUNCTIONS[name]

    def formula(*arguments: Vec) -> Vec | None:
        callee = f"{result.llvm if result else 'void'} @{name}"
        declare(f"{callee}({', '.join(dtype.llvm for dtype in parameters)})")
        operands = ", ".join(str(cast(v, dtype)) for v, dtype in zip(arguments, parameters, strict=True))
        if result:
            return cast(emit(result, 1, f"call {callee}({operands})"), int64)
        statement(f"call {callee}({operands})")
        return None

    return formula


def this_run() -> Vec:
    """The address behind the words of the run that this call is part of."""
    return emit(int64, 1, f"add i64 %{RUN_PARAMETER}, 0")


def call_kernel(address: Vec, args: Vec, begin: Vec, end: Vec, scratch: Vec, run: Vec | None = None) -> None:
    kernel = instruction(f"inttoptr {address} to ptr")
    instruction(f"call i64 {kernel}({args}, {begin}, {end}, {scratch}, {this_run() if run is None else run})")


def stack_words(count: Vec) -> Vec:
    """The address of `count` words that last until the kernel returns."""
    memory = instruction(f"alloca i64, {count}, align 64")
    return emit(int64, 1, f"ptrtoint ptr {memory} to i64")


def atomic_word(address: Vec, index: Vec) -> Vec:
    return emit(int64, 1, f"load atomic i64, ptr {element_address(int64, address, index)} seq_cst, align 8")


def publish_word(address: Vec, index: Vec, value: Vec) -> None:
    """Store so that a thread that reads `value` also sees every earlier write."""
    statement(f"store atomic {value}, ptr {element_address(int64, address, index)} release, align 8")


def atomic_add(address: Vec, index: Vec, amount: Vec) -> None:
    instruction(f"atomicrmw add ptr {element_address(int64, address, index)}, {amount} seq_cst")


def compare_and_swap(address: Vec, index: Vec, expected: Vec, value: Vec) -> Vec:
    outcome = instruction(f"cmpxchg ptr {element_address(int64, address, index)}, {expected}, {value} seq_cst seq_cst")
    return emit(bool_, 1, "extractvalue {{i64, i1}} " + f"{outcome}, 1")


def float_mode(slot: Vec) -> Vec:
    """This thread's rounding, and whether it flushes denormals. `slot` is the address of a spare word."""
    if host_cpu().is_x86:
        place = instruction(f"inttoptr {slot} to ptr")
        statement(f"call void @llvm.x86.sse.stmxcsr(ptr {place})")
        return cast(emit(int32, 1, f"load i32, ptr {place}") & _MXCSR_CONTROL, int64)
    if host_cpu().is_arm:
        return emit(int64, 1, "call i64 @llvm.aarch64.get.fpcr()")
    return emit(int64, 1, "add i64 0, 0")


def set_float_mode(slot: Vec, mode: Vec) -> None:
    if host_cpu().is_x86:
        place = instruction(f"inttoptr {slot} to ptr")
        statement(f"store {cast(mode, int32)}, ptr {place}")
        statement(f"call void @llvm.x86.sse.ldmxcsr(ptr {place})")
    elif host_cpu().is_arm:
        statement(f"call void @llvm.aarch64.set.fpcr({mode})")


def pause() -> None:
    """Tell the core that this is a spin loop."""
    if host_cpu().is_x86:
        statement("call void @llvm.x86.sse2.pause()")
    elif host_cpu().is_arm:
        statement("call void @llvm.aarch64.hint(i32 1)")
