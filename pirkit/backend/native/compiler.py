"""Kernel source to object code: numba's front end, typing and lowering, then the few LLVM passes that pay.

numba's stock pipeline spends most of its time on what a kernel never has (arrays, reference counts, exceptions, a
Python wrapper) and on vectorising code that already states its vectors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from .cpu import host_cpu, target_machine
from .inference import infer_types
from .language import GLOBALS
from .lowering import contexts, lower
from .numba_internals import ByteCode, FunctionIdentity, Interpreter, errors, ir, reconstruct_ssa, without_phis


def compile_kernel(source: str, symbol: str) -> bytes:
    """An object file that defines the `kernel` of `source` under the name `symbol`."""
    with _optimised(source, symbol) as module:
        return _machine().emit_object(module)


def kernel_assembly(source: str) -> str:
    """The machine code of a kernel, for reading."""
    with _optimised(source, "kernel") as module:
        return _machine().emit_assembly(module)


@contextmanager
def _optimised(source: str, symbol: str) -> Iterator[llvm.ModuleRef]:
    try:
        text = lower(*_typed(source), symbol)
    except errors.NumbaError as error:
        error.add_note("\n".join(f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1)))
        raise
    # LLVM never frees the types and constants of a context, so each kernel has its own. It is closed here because
    # the garbage collector might free it before its module.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
        module.verify()
        _run_passes(module)
        yield module


def _run_passes(module: llvm.ModuleRef) -> None:
    """Code generation itself goes on to hoist invariants, reduce strength and merge common subexpressions."""
    with (
        llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


class _FrontEnd(Interpreter):
    def post_process(self, peepholes: object, function: ir.FunctionIR) -> ir.FunctionIR:
        """The peepholes rewrite `with`, lists, dicts and starred calls, none of which a kernel has."""
        return function


def _typed(source: str) -> tuple[ir.FunctionIR, dict, dict]:
    namespace: dict[str, Any] = {"__name__": __name__, **GLOBALS}
    exec(compile(source, "<kernel>", "exec"), namespace)
    identity = FunctionIdentity.from_function(namespace["kernel"])
    if identity.arg_count != 4:
        raise TypeError(f"a kernel must take (args, begin, end, scratch), but takes {identity.arg_names}")
    function = _FrontEnd(identity).interpret(ByteCode(identity))
    typing, _ = contexts()
    try:
        return function, *infer_types(typing, function)
    except errors.TypingError:
        # SSA form is slow to build, and needed only if one name holds values of several types.
        function = reconstruct_ssa(function)
        variable_types, signatures = infer_types(typing, function)
        return without_phis(function), variable_types, signatures


@cache
def _machine() -> llvm.TargetMachine:
    cpu = host_cpu()
    return target_machine(cpu.triple, cpu.name, cpu.features)
