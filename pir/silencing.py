"""Taking debug_print out of ops that are exported, or that run a second time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from pir.copying import Copier
from pir.ir import Operation, RuleBody
from pir.rewrite.editing import Editor, Transaction

_silent_bodies: WeakKeyDictionary[RuleBody, RuleBody] = WeakKeyDictionary()


def silence(ops: Iterable[Operation], edits: Editor | None = None) -> list[Operation]:
    """Erase the prints among `ops`, in their regions and in their rules, and return the other ops.

    A print in a custom vjp stays, since it runs only in a gradient that is taken later.
    """
    edits, ops = edits or Editor(), list(ops)
    for op in ops:
        if not op.results and op.prints:  # a print, or a branch or loop that is there only for one
            edits.erase(op)
        elif op.body and op.body.prints:
            if isinstance(edits, Transaction):
                edits.on_roll_back(partial(setattr, op, "body", op.body))
            op.body = _silent(op.body)
        elif op.name != "custom_vjp":
            for region in op.regions:
                silence(region.ops, edits)
    return [op for op in ops if op.block]


def _silent(body: RuleBody) -> RuleBody:
    if body not in _silent_bodies:  # equal calls go on sharing one
        block = Copier().block(body.block)
        silence(block.ops)
        _silent_bodies[body] = replace(body, block=block)
    return _silent_bodies[body]
