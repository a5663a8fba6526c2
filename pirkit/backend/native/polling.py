"""The variant of a kernel that Ctrl-C can end from within.

The driver handles signals between tasks. That is soon enough unless one unit is very long, as the sum of a huge
broadcast is, so only such calls pay for counting their loops' iterations.
"""

import ast
from functools import cache

from .driver import INTERRUPTED, POLL_KERNEL

_ITERATIONS = 1 << 14  # between two polls
_POLL = f"""
until_poll = {_ITERATIONS}
call_kernel(word(this_run(), {POLL_KERNEL}), this_run(), 0, 0, 0)
if atomic_word(this_run(), {INTERRUPTED}):
    return
"""


@cache
def with_polls(source: str) -> str:
    """A kernel that computes the same as `source`, but returns soon once its run is interrupted."""
    return ast.unparse(_Polls().visit(ast.parse(source)))


class _Polls(ast.NodeTransformer):
    def visit_FunctionDef(self, kernel: ast.FunctionDef) -> ast.AST:
        self.generic_visit(kernel)
        kernel.body[:0] = ast.parse(f"until_poll = {_ITERATIONS}").body
        return kernel

    def visit_For(self, loop: ast.For | ast.While) -> ast.AST:
        self.generic_visit(loop)
        count, poll = ast.parse("until_poll -= 1\nif until_poll < 0: pass").body
        assert isinstance(poll, ast.If)
        poll.body = ast.parse(_POLL).body
        loop.body[:0] = [count, poll]
        return loop

    def visit_While(self, node: ast.While) -> ast.AST:
        return self.visit_For(node)

    def visit_Expr(self, statement: ast.Expr) -> list[ast.stmt]:
        """A routine counts from zero at each call, and may have ended early."""
        calls_routine = ast.unparse(statement).startswith("call_kernel(")
        return [statement, *(ast.parse(_POLL).body if calls_routine else ())]
