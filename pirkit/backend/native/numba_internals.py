"""All that pirkit takes from numba, which promises none of it. No other file imports numba or its private names.

tests/native/test_numba_internals.py names what a new version has changed.
"""

from typing import Any

from numba.core import errors, ir, types
from numba.core.base import BaseContext as BaseTargetContext
from numba.core.bytecode import ByteCode, FunctionIdentity
from numba.core.cgutils import gep_inbounds, voidptr_t
from numba.core.compiler import Flags
from numba.core.funcdesc import FunctionDescriptor, PythonFunctionDescriptor
from numba.core.interpreter import Interpreter
from numba.core.lowering import Lower
from numba.core.ssa import reconstruct_ssa
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import PreLowerStripPhis
from numba.core.typeinfer import TypeInferer
from numba.core.types.containers import Pair
from numba.core.types.misc import literal, unliteral
from numba.core.typing.context import BaseContext as BaseTypingContext
from numba.core.typing.templates import Signature

__all__ = [
    "UNDEFINED_TYPE",
    "BaseTargetContext",
    "BaseTypingContext",
    "ByteCode",
    "ConfigStack",
    "Flags",
    "FunctionDescriptor",
    "FunctionIdentity",
    "Interpreter",
    "LeanLower",
    "Pair",
    "PythonFunctionDescriptor",
    "Signature",
    "TypeInferer",
    "errors",
    "gep_inbounds",
    "ir",
    "literal",
    "reconstruct_ssa",
    "types",
    "unliteral",
    "voidptr_t",
    "without_phis",
]

UNDEFINED_TYPE = types._undef_var


def without_phis(function: ir.FunctionIR) -> ir.FunctionIR:
    return PreLowerStripPhis._strip_phi_nodes(PreLowerStripPhis(), function)


class LeanLower(Lower):
    """numba's lowering, with less work for each variable."""

    def init(self) -> None:
        # These need no stack slot. numba finds a few more, by an analysis that costs more than they save.
        self._singly_assigned_vars = {
            name
            for name, definitions in self.func_ir._definitions.items()
            if len(definitions) == 1 and name.startswith("$") and not name.startswith("$phi")
        }
        self._blk_local_varmap: dict[str, Any] = {}

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        """As numba's, less the load of the old value for its reference count."""
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))
