"""The CPU backend: fusion, a loop IR, generated kernels and the plan that runs them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pir import Program
from pir.errors import ArgumentError

if TYPE_CHECKING:
    from pirkit.backend.budget import BudgetedExecutable
    from pirkit.backend.executable import Executable

__all__ = ["compile"]


def compile(
    prog: Program, *, threads: int | None = None, memory_budget: float | None = None
) -> Executable | BudgetedExecutable:
    """Turn a private copy of any program into fused kernels. Call the result with a mapping of input arrays.

    It shares `prog.state`. `threads` defaults to the cores that the process may use, and changes no result.
    With `memory_budget`, in bytes, values are recomputed as needed to keep the planned peak within it.
    """
    if not isinstance(prog, Program):
        raise ArgumentError(f"compile takes a Program, not a {type(prog).__name__}")
    # Imported here, so that a process that only converts models never loads LLVM.
    if memory_budget is not None:
        from pirkit.backend.budget import compile_within_budget

        return compile_within_budget(prog, threads, memory_budget)
    from pirkit.backend.executable import Executable
    from pirkit.backend.preparation import lowered_copy

    return Executable(lowered_copy(prog), threads)
