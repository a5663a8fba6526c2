"""The IR: programs, primitives, the composite registry, the text form and the reference interpreter."""

import pir.pickling
import pir.primitives  # noqa: F401  (registers them)
from pir.errors import PirError
from pir.ir import Block, Operation, Value
from pir.primitive import PRIMITIVE_TABLE
from pir.program import Program
from pir.registration import composites, register_composite
from pir.running import interpret
from pir.scope import insert_before
from pir.tensor import Tensor
from pir.text.parser import parse
from pir.verifier import verify

PRIMITIVES = frozenset(PRIMITIVE_TABLE)
"""The names of the primitive ops, structural ones included."""

__all__ = [
    "PRIMITIVES",
    "Block",
    "Operation",
    "PirError",
    "Program",
    "Tensor",
    "Value",
    "composites",
    "insert_before",
    "interpret",
    "parse",
    "register_composite",
    "verify",
]
