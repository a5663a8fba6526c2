"""Applying one built-in rewrite to one op, as the search would."""

from passes.legalize.target import Target
from pir import Tensor, dtypes, insert_before, verify
from pir.rewrite import Editor, RewriteSet
from prim_rules.rewrites.logic import AS_FLAG
from prim_rules.rewrites.registry import destination

WITHOUT_BOOL = Target(None, dtypes=dtypes.NUMBERS)


def rewritten(prog, way, target=None):
    """A copy of the program with its last op of that name rewritten, or None if the rewrite declines."""
    token = destination.set(target)
    try:
        if (trial := RewriteSet([way]).first(_last(prog, way.op_name))) is None:
            return None
        trial.discard()
        prog = prog.clone()
        Editor().apply(RewriteSet([way]).first(_last(prog, way.op_name)))
    finally:
        destination.reset(token)
    for op in [op for op in prog.entry if op.name == AS_FLAG]:
        with insert_before(op):
            op.replace_with((Tensor(op.operands[0]) == 1).value)  # any other number for True is wrong
    verify(prog)
    return prog


def _last(prog, name):
    return [op for op in prog.entry if op.name == name][-1]
