"""Running passes in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TextIO

from pir import Program, verifier
from pir.errors import ArgumentError, InvalidProgramError


class PassManager:
    """A sequence of passes, itself a pass. A pass is a function that edits a Program in place.

    With `verify`, the program is checked after each pass, and an error names the pass that broke it.
    `print_to` is a stream, such as `sys.stdout`, that is shown the program after each.
    """

    def __init__(
        self, passes: Iterable[Callable[[Program], Any]], *, verify: bool = True, print_to: TextIO | None = None
    ) -> None:
        if not isinstance(passes, Iterable):
            raise ArgumentError(f"PassManager takes a list of passes, but got {passes!r}")
        if print_to is not None and not hasattr(print_to, "write"):
            raise ArgumentError(f"print_to must be a stream, such as sys.stdout, but is {print_to!r}")
        self._passes = list(passes)
        self._verify = verify
        self._print_to = print_to
        for each in self._passes:
            if not callable(each):
                raise ArgumentError(f"a pass must be a function of a Program, but got {each!r}")

    def run(self, prog: Program) -> list[Any]:
        """Run the passes, and return what each returned."""
        if self._verify:
            verifier.verify(prog)
        return [self._run_one(each, prog) for each in self._passes]

    __call__ = run

    def _run_one(self, function: Callable[[Program], Any], prog: Program) -> Any:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        result = function(prog)
        if isinstance(result, Program) and result is not prog:
            raise ArgumentError(f"pass {name} returned another Program, but a pass must edit the one that it is given")
        if self._print_to:
            print(f"# after {name}\n{prog}", file=self._print_to)
        if self._verify:
            try:
                verifier.verify(prog)
            except InvalidProgramError as error:
                raise InvalidProgramError(f"pass {name} broke the program: {error}") from None
        return result
