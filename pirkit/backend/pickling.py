"""An executable pickles as the call of `pk.compile` that made it, since its kernels suit only this machine."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from pir.errors import UnsupportedError


class Recompilable:
    compile_again: Callable[[], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.compile_again is None:
            raise UnsupportedError("this executable cannot be pickled; save its program with pk.save")
        return operator.call, (self.compile_again,)
