"""`pk.compile`, which chooses between the backend on one process and the MPI runtime."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from passes.sharding.marks import marks_of, mesh_of
from passes.sharding.mesh import ProcessMesh
from pir import Program
from pir.errors import ArgumentError, UnsupportedError
from pir.program import copy_program
from pirkit.launch import announced_ranks, check_alone, check_mesh, has_other_ranks

if TYPE_CHECKING:
    from pirkit.backend.specialising import Compiled


def compile(
    prog: Program,
    *,
    threads: int | None = None,
    memory_budget: float | None = None,
    mesh: ProcessMesh | None = None,
    local: bool = False,
) -> Compiled:
    """Turn a private copy of any program into fused kernels. Call the result with a mapping of input arrays.

    It shares `prog.state`. `threads` defaults to the cores that the process may use, and changes no result.
    With `memory_budget`, in bytes, values are recomputed as needed to keep the planned peak within it.

    Under mpiexec, a program with marks runs this rank's part, on `mesh` if that is given and else on its marks' own.
    With `local`, a rank passes only its shard of each marked input, and gets only its shard of each output.
    """
    if not isinstance(prog, Program):
        raise ArgumentError(f"compile takes a Program, not a {type(prog).__name__}")
    if not isinstance(local, bool):
        raise ArgumentError(f"compile: local must be True or False, but is {local!r}")
    if mesh is not None:
        mesh_of(prog, mesh)  # one process has no use for it, but should find the same mistakes
    if announced_ranks() == 1 and marks_of(prog):
        check_mesh(mesh_of(prog, mesh), 1)
    # Imported here, so that a process that only converts models never loads LLVM.
    from pirkit.backend.native import check_host

    check_host()
    if has_other_ranks() and marks_of(prog):
        if memory_budget is not None:
            raise UnsupportedError("compile: a sharded program cannot have a memory_budget; use pk.recompute in it")
        from pirkit.distributed.executable import ShardedExecutable

        return ShardedExecutable(prog, threads, mesh, local)
    if local and marks_of(prog):
        check_alone()
    from pirkit.backend.specialising import Cases, SpecialisingExecutable

    build = partial(_on_one_process, threads=threads, memory_budget=memory_budget)
    executable: Compiled = SpecialisingExecutable(prog, build) if Cases(prog) else build(prog)
    as_compiled = copy_program(prog, prog.state)
    executable.compile_again = partial(compile, as_compiled, threads=threads, memory_budget=memory_budget)
    return executable


def _on_one_process(prog: Program, threads: int | None, memory_budget: float | None) -> Compiled:
    if memory_budget is not None:
        from pirkit.backend.budget import compile_within_budget

        return compile_within_budget(prog, threads, memory_budget)
    from pirkit.backend.executable import Executable
    from pirkit.backend.preparation import lowered_copy

    return Executable(lowered_copy(prog), threads)
