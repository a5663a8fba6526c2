"""Rewriting a function's statements, so that the runtime steers its control flow.

Each branch and loop body becomes a nested function that shares the variables through `nonlocal`. A jump
(`continue`, `break`, `return`) only sets a flag in the function's `Frame`; what follows a statement that may jump
runs unless that flag is set.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pirkit.capture.syntax.expressions import (
    FRAME_READERS,
    OPERATORS,
    ExpressionRewriter,
    Scope,
    at_line_of,
    deferred,
    hook,
    signature,
    targets_in,
)
from pirkit.capture.syntax.liveness import Exits, Liveness, Point
from pirkit.capture.syntax.names import body_of, declared, local_names, names_in, own_nodes, parameters

_FRAME = "_pirkit_frame_"
_ITEM = "_pirkit_item_"
_SHARED = "_pirkit_shared_"


def rewrite(function: ast.FunctionDef | ast.Lambda, around: Scope) -> None:
    """Edit the body of `function`, which stands in the scope `around`."""
    own = local_names(function)
    global_names, nonlocal_names = declared(function, ast.Global), declared(function, ast.Nonlocal)
    scope = replace(
        around, variables=(around.variables | own) - global_names, outer=frozenset(global_names | nonlocal_names)
    )
    for parameter in parameters(function):
        parameter.annotation = None
    obstacle = _obstacle(function, scope)
    if isinstance(function, ast.Lambda):
        function.body = _PlainRewriter(scope).visit(function.body)
        if obstacle:
            function.body = hook(function, "unfollowed", obstacle, function.body)
        return
    function.returns = None
    declarations: list[ast.stmt] = [
        kind(sorted(names)) for kind, names in ((ast.Global, global_names), (ast.Nonlocal, nonlocal_names)) if names
    ]
    nodes = list(own_nodes(function.body))
    prologue: list[ast.stmt] = [*declarations]
    if obstacle:
        prologue.append(ast.Expr(hook(function, "unfollowed", obstacle)))
    if any(isinstance(node, ast.Nonlocal) for node in ast.walk(function)):
        prologue.append(ast.Expr(hook(function, "made_cells", _mentioning(own))))
    if function.args.kwarg:
        prologue.append(ast.Expr(hook(function, "made", ast.Name(function.args.kwarg.arg, ast.Load()))))
    steered = any(isinstance(node, ast.If | ast.While | ast.For) for node in nodes)
    if not steered or obstacle or _yields(nodes):
        function.body = prologue + _PlainRewriter(scope).block(function.body)
    else:
        function.body = prologue + _FlowRewriter(function, scope, own, declarations).function_body()


def _yields(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)


def _obstacle(function: ast.FunctionDef | ast.Lambda, scope: Scope) -> str | None:
    """What the function does that the runtime cannot follow, so that it has to run for real."""
    nodes = list(own_nodes(body_of(function)))
    is_generator = _yields(nodes)
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in FRAME_READERS and name not in scope.variables:
                return f"a call of {name}()"
            case ast.Try() | ast.TryStar() if any(map(_may_jump, node.finalbody)):
                return "a jump out of a finally clause"
            case ast.Try() | ast.TryStar() | ast.With() if is_generator:
                return "a generator that cleans up after itself"
            case ast.ClassDef() | ast.AsyncFunctionDef():
                return f"the definition of {node.name}"
            case ast.NamedExpr() | ast.FunctionDef() | ast.alias() if names_in([node]).written & scope.outer:
                return "a write to a global or nonlocal name"
    return None


def _may_jump(statement: ast.stmt) -> bool:
    """Whether a jump inside the statement can skip what follows it."""
    pending: list[tuple[ast.AST, bool]] = [(statement, False)]
    while pending:
        node, in_loop = pending.pop()
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
            return True
        if isinstance(node, ast.While | ast.For):
            pending += [(child, True) for child in node.body] + [(child, in_loop) for child in node.orelse]
        elif not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += [(child, in_loop) for child in ast.iter_child_nodes(node)]
    return False


def _looked_up_by(pattern: ast.pattern) -> Iterator[ast.expr]:
    """The classes and dotted names in a pattern."""
    for node in ast.walk(pattern):
        if isinstance(node, ast.pattern):
            yield from (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.Name | ast.Attribute))


def _mentioning(names: Iterable[str]) -> ast.Lambda:
    """A lambda whose closure holds the cells of these variables."""
    return deferred(ast.Tuple([ast.Name(name, ast.Load()) for name in sorted(names)], ast.Load()))


def _within(manager: ast.Call, body: list[ast.stmt]) -> list[ast.stmt]:
    return [at_line_of(manager, ast.With([ast.withitem(manager)], body))]


class _PlainRewriter(ExpressionRewriter):
    """Leaves control flow to Python, so that a test on a tensor is a graph break. Generators are run so."""

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for statement in statements:
            result = self.visit(statement)
            rewritten += result if isinstance(result, list) else [result]
        return rewritten

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        self._visit_defaults(node)
        decorators = [hook(each, "followed", self.visit(each)) for each in node.decorator_list]
        node.decorator_list = [*decorators, hook(node, "made").func]
        rewrite(node, replace(self.scope, receiver=None))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self._visit_defaults(node)
        rewrite(node, replace(self.scope, receiver=None))
        return hook(node, "made", node)

    def _visit_defaults(self, node: ast.FunctionDef | ast.Lambda) -> None:
        node.args.defaults = [self.visit(default) for default in node.args.defaults]
        node.args.kw_defaults = [default and self.visit(default) for default in node.args.kw_defaults]

    def _unchanged(self, node: ast.stmt) -> ast.stmt:
        return node

    def _hoisted(self, node: ast.stmt) -> ast.stmt:
        return at_line_of(node, ast.Pass())

    visit_ClassDef = visit_AsyncFunctionDef = _unchanged
    visit_Global = visit_Nonlocal = _hoisted

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = "." * node.level + (node.module or "")
        return [ast.Expr(hook(node, "importing", module, *(alias.name for alias in node.names))), node]

    def _assignment(self, origin: ast.stmt, target: ast.expr, rewritten: ast.expr) -> ast.stmt:
        value = hook(origin, "unpacked", rewritten, targets) if (targets := targets_in(target)) else rewritten
        return at_line_of(origin, ast.Assign([self.visit(target)], value))

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value = self.visit(node.value)
        if len(node.targets) == 1:
            return [self._assignment(node, node.targets[0], value)]
        return [
            at_line_of(node, ast.Assign([ast.Name(_SHARED, ast.Store())], value)),
            *(self._assignment(node, target, ast.Name(_SHARED, ast.Load())) for target in node.targets),
            at_line_of(node, ast.Delete([ast.Name(_SHARED, ast.Del())])),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value is None:
            return at_line_of(node, ast.Pass())
        return self._assignment(node, node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        operator, target = OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Name) and target.id not in self.scope.outer:
            old = hook(node, "load", ast.Name(target.id, ast.Load()))
            return at_line_of(node, ast.Assign([target], hook(node, "update", operator, old, self.visit(node.value))))
        updater = hook(node, "updater", operator, *self.place(target))
        return at_line_of(node, ast.Expr(ast.Call(updater, [self.visit(node.value)], [])))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        node.test, node.msg = self.decided(node.test), node.msg and self.visit(node.msg)
        return node

    def visit_If(self, node: ast.If | ast.While) -> Any:
        node.test, node.body, node.orelse = self.decided(node.test), self.block(node.body), self.block(node.orelse)
        return node

    def visit_While(self, node: ast.While) -> Any:
        return self.visit_If(node)

    def visit_For(self, node: ast.For) -> Any:
        self.loop_header(node)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        return node

    def visit_With(self, node: ast.With) -> ast.stmt:
        for item in node.items:
            item.context_expr = hook(node, "entering", self.visit(item.context_expr))
            item.optional_vars = item.optional_vars and self.visit(item.optional_vars)
        node.body = self.block(node.body)
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        names = [copy.deepcopy(name) for case in node.cases for name in _looked_up_by(case.pattern)]
        reads = [ast.Expr(hook(node, "matching", deferred(self.visit(name)))) for name in names]
        node.subject = hook(node, "inspected", self.visit(node.subject), "a match statement")
        for case in node.cases:
            case.guard, case.body = case.guard and self.decided(case.guard), self.block(case.body)
        return [*reads, node]

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        node.orelse = self.after_try(node)
        node.body, node.finalbody = self.block(node.body), self.block(node.finalbody)
        if node.handlers:
            node.body = _within(hook(node, "attempt"), node.body)
        for handler in node.handlers:
            handler.type = handler.type and self.visit(handler.type)
            handler.body = [ast.Expr(hook(handler, "handling")), *self.block(handler.body)]
        return node

    def visit_TryStar(self, node: ast.TryStar) -> ast.stmt:
        return self.visit_Try(node)

    def after_try(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        return self.block(node.orelse)


class _FlowRewriter(_PlainRewriter):
    """Hands branches, loops and jumps to a `Frame`, each with the names that are live where it ends."""

    def __init__(self, function: ast.FunctionDef, scope: Scope, own: set[str], declarations: list[ast.stmt]) -> None:
        super().__init__(scope)
        self._function, self._own, self._declarations = function, own, declarations
        self._statements = [*function.body, at_line_of(function.body[-1], ast.Return(None))]
        self._liveness = Liveness(self._statements)
        self._numbers = itertools.count()

    def function_body(self) -> list[ast.stmt]:
        # An assignment that never runs makes the names local, which `nonlocal` needs them to be.
        targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in [_FRAME, *sorted(self._own)]]
        locality = ast.If(ast.Constant(False), [ast.Assign(targets, ast.Constant(None))], [])
        frame = ast.Assign([ast.Name(_FRAME, ast.Store())], hook(self._function, "Frame", _mentioning(self._own)))
        result = ast.Return(hook(self._statements[-1], "result", owner=_FRAME))
        return [locality, frame, *self.block(self._statements), result]

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        runs: list[list[ast.stmt]] = [[]]
        for statement in statements:
            runs[-1].append(statement)
            if _may_jump(statement):
                runs.append([])
        rewritten = super().block(runs[0])
        for run in filter(None, runs[1:]):
            rewritten += self._unless_jumped(run)
        return rewritten

    def _unless_jumped(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        site = self._site(statements, self._liveness.exits[statements[-1]])
        return self._steer(statements[0], "unless_jumped", [site], [self._nested(statements[0], statements)])

    def _written(self, nodes: Iterable[ast.AST]) -> tuple[str, ...]:
        return tuple(sorted(names_in(nodes).written & self._own))

    def _site(self, nodes: Iterable[ast.AST], exits: Exits) -> tuple[tuple[str, ...], ...]:
        return self._site_with(nodes, [exits.normally], [exits.on_continue], [exits.on_break], [exits.on_return], [])

    def _site_with(self, nodes: Iterable[ast.AST], *ends: list[Point]) -> tuple[tuple[str, ...], ...]:
        """The names that the nodes write, then those of them that are live after each kind of `Jump`."""
        written = self._written(nodes)
        return written, *(self._liveness.live_among(written, *points) for points in ends)

    def _define(self, origin: ast.stmt, written: Sequence[str], body: list[ast.stmt], *names: str) -> ast.FunctionDef:
        shared: list[ast.stmt] = [*self._declarations, *([ast.Nonlocal(list(written))] if written else [])]
        function = ast.parse(f"def _pirkit_{next(self._numbers)}_(): pass").body[0]
        assert isinstance(function, ast.FunctionDef)
        function.args, function.body = signature(*names), [*shared, *(body or [ast.Pass()])]
        return at_line_of(origin, function)

    def _nested(self, origin: ast.stmt, statements: list[ast.stmt], *names: str) -> ast.FunctionDef:
        written = self._written(statements)
        return self._define(origin, written, self.block(statements), *names)

    def _steer(self, origin: ast.stmt, method: str, given: list[Any], parts: list[ast.FunctionDef]) -> list[ast.stmt]:
        functions = [ast.Name(part.name, ast.Load()) for part in parts]
        return [*parts, at_line_of(origin, ast.Expr(hook(origin, method, *given, *functions, owner=_FRAME)))]

    def _loop_sites(self, node: ast.While | ast.For, repeated: list[ast.AST]) -> list[Any]:
        exits, loop = self._liveness.exits[node], self._liveness.loops[node]
        going_on = [loop.head, loop.body]
        loop_site = self._site_with(repeated, going_on, going_on, [exits.normally], [exits.on_return], [loop.exhausted])
        return [loop_site, self._site(node.orelse, exits) if node.orelse else None]

    def visit_If(self, node: ast.If | ast.While) -> list[ast.stmt]:
        site = self._site([*node.body, *node.orelse], self._liveness.exits[node])
        arms = [self._nested(node, node.body), self._nested(node, node.orelse)]
        return self._steer(node, "branch", [site, self.test(node.test)], arms)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        sites = self._loop_sites(node, [node.test, *node.body])
        test = self._define(node, self._written([node.test]), [ast.Return(self.test(node.test))])
        return self._steer(
            node, "while_loop", sites, [test, *(self._nested(node, x) for x in (node.body, node.orelse))]
        )

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        sites = self._loop_sites(node, [node.target, *node.body])
        is_call = isinstance(node.iter, ast.Call)
        iterable = self.visit_Call(node.iter, "call_to_loop") if is_call else self.visit(node.iter)  # type: ignore[arg-type]
        binding = at_line_of(node, ast.Assign([node.target], at_line_of(node, ast.Name(_ITEM, ast.Load()))))
        parts = [self._nested(node, [binding, *node.body], _ITEM), self._nested(node, node.orelse)]
        return self._steer(node, "for_loop", [*sites, iterable], parts)

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        return self._steer(node, "leave_function", [node.value and self.visit(node.value)], [])

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        return self._steer(node, "leave_loop", [], [])

    def visit_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return self._steer(node, "leave_iteration", [], [])

    def after_try(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        return (
            self._unless_jumped(node.orelse)
            if node.orelse and any(map(_may_jump, node.body))
            else self.block(node.orelse)
        )

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        super().visit_Try(node)
        for handler in node.handlers:
            handler.body.insert(1, ast.Expr(hook(handler, "resume", owner=_FRAME)))
        if node.finalbody:
            node.finalbody = _within(hook(node, "finishing", owner=_FRAME), node.finalbody)
        return node
