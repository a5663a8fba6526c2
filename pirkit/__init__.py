"""pirkit: write an op once, as a rule, and its shapes, gradient, sharding, kernel, export and recognition follow."""

import importlib as _importlib
import typing as _typing

import passes as _passes
import pir as _pir
from passes import *
from pir import *
from pir.forks import renew_locks as _renew_locks
from pirkit import check, formats, ops, torch_ops, training
from pirkit.check import *
from pirkit.compile import compile  # the function takes the name from its module
from pirkit.formats import *
from pirkit.ops import *
from pirkit.system import on_fork as _on_fork
from pirkit.torch_ops import *
from pirkit.training import *

_on_fork(after_in_child=_renew_locks)

# `capture` is loaded on first use, since it is slow to import and the commands do without it.
_OF_CAPTURE = "BatchNorm Conv2D Dropout Embedding InputSpec Layer LayerNorm Linear Sequential to_static".split()  # noqa: SIM905

__all__ = [name for part in (_pir, _passes, check, formats, ops, torch_ops, training) for name in part.__all__]
__all__ += [*_OF_CAPTURE, "compile"]

if _typing.TYPE_CHECKING:
    from pirkit.capture import *
else:

    def __getattr__(name: str) -> object:
        if name not in _OF_CAPTURE:
            raise AttributeError(f"module 'pirkit' has no attribute {name!r}{_pir.habits.function_hint(name)}")
        return globals().setdefault(name, getattr(_importlib.import_module("pirkit.capture"), name))

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})
