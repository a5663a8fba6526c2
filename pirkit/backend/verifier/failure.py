"""How the verifier reports a fault."""

from __future__ import annotations

from pir import Operation
from pirkit.backend.loops.ir import Buffer, Kernel, Temporary
from pirkit.backend.loops.printer import kernel_text


class VerificationError(AssertionError):
    """A fault of the compiler, never of the program."""


def failure(step: Kernel | Operation, problem: str, buffer: Buffer) -> VerificationError:
    """`problem` has a `{}` for the buffer."""
    if isinstance(buffer, Temporary):
        name = "a temporary"
    else:
        name = f"the {buffer.type} of {buffer.op.name}" if buffer.op else f"the argument {buffer.type}"
    if isinstance(step, Kernel):
        return VerificationError(f"a kernel {problem.format(name)}:\n{kernel_text(step)}")
    return VerificationError(f"{step.name} {problem.format(name)}")
