"""Rewriting expressions, so that each read, write, operator and call passes through the runtime."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from pirkit.capture.syntax.names import Comprehension, own_nodes

RUNTIME = "_pirkit_"
"""The free variable through which converted code reaches `pirkit.capture.runtime.hooks`."""

FRAME_READERS = frozenset({"locals", "globals", "vars", "dir", "eval", "exec"})
"""Built-in functions that look at their caller's variables, and so must be called directly."""

_Node = TypeVar("_Node", bound=ast.AST)

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip


@dataclass(frozen=True)
class Scope:
    """What the rewriting needs to know of the function that it is in."""

    variables: frozenset[str]
    """The local names of this function and of those around it."""
    outer: frozenset[str] = frozenset()
    """The names that are declared global or nonlocal."""
    class_name: str = ""
    receiver: str | None = None
    """The first parameter of a method, which `super()` needs."""


def at_line_of(origin: Any, node: _Node) -> _Node:
    """Place a new node on the line where `origin` starts."""
    for name, value in ("lineno", origin.lineno), ("end_lineno", origin.lineno):
        setattr(node, name, value)
    node.col_offset = node.end_col_offset = origin.col_offset  # type: ignore[attr-defined]
    return node


def hook(origin: Any, name: str, *arguments: Any, owner: str = RUNTIME) -> ast.Call:
    """A call of the runtime. An argument that is no node is a constant."""
    function = ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load())
    nodes = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return at_line_of(origin, ast.Call(function, nodes, []))


def signature(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def deferred(expression: ast.expr) -> ast.Lambda:
    return ast.Lambda(signature(), expression)


def _can_defer(nodes: Iterable[ast.AST]) -> bool:
    """Whether the expressions mean the same inside a lambda."""
    return not any(isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom) for node in own_nodes(nodes))


def targets_in(target: ast.expr) -> tuple[Any, ...]:
    """How `target` unpacks a value: an entry like this for each target inside it, and None for a starred one."""
    inner = target.elts if isinstance(target, ast.Tuple | ast.List) else ()
    return tuple(None if isinstance(each, ast.Starred) else targets_in(each) for each in inner)


class ExpressionRewriter(ast.NodeTransformer):
    """Edits the tree that it is given. Statements and functions are the subclass's."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters: it gives a bool, or a tensor that stands for one."""
        if isinstance(node, ast.BoolOp) and _can_defer(node.values[1:]):
            return self._short_circuit(node, [self.test(value) for value in node.values])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return hook(node, "negate", self.test(node.operand))
        return hook(node, "predicate", self.visit(node))

    def decided(self, node: ast.expr) -> ast.expr:
        """A test for Python itself to act on."""
        return hook(node, "decide", self.test(node))

    def iterated(self, node: ast.expr) -> ast.expr:
        return hook(node, "iterate", self.visit(node))

    def loop_header(self, node: ast.For | ast.comprehension) -> None:
        """Rewrite `for target in iterable`, for Python itself to run."""
        node.iter = hook(node.iter, "each_unpacked", self.visit(node.iter), targets_in(node.target))
        node.target = self.visit(node.target)

    def place(self, node: ast.Name | ast.Attribute | ast.Subscript) -> tuple[ast.expr, ast.expr]:
        """A stand-in for a container and a key, such that `container[key]` is the place that `node` names."""
        if isinstance(node, ast.Name):
            return hook(node, "Variables", deferred(ast.Name(node.id, ast.Load()))), ast.Constant(node.id)
        if isinstance(node, ast.Attribute):
            return hook(node, "Attributes", self.visit(node.value)), ast.Constant(self._mangled(node.attr))
        return hook(node, "Items", self.visit(node.value)), self.visit(node.slice)

    def _subscript(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.expr:
        return at_line_of(node, ast.Subscript(*self.place(node), node.ctx))

    def _mangled(self, name: str) -> str:
        owner = self.scope.class_name.lstrip("_")
        return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = hook(node, "both" if isinstance(node.op, ast.And) else "either", value, deferred(result))
        return result

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return self._subscript(node) if node.id in self.scope.outer else node
        if node.id in self.scope.variables:
            return hook(node, "load", node)
        return hook(node, "load_global", node, node.id)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self.visit(node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return hook(node, "attribute", self.visit(node.value), self._mangled(node.attr))
        return self._subscript(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return self._subscript(node)

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        return hook(node, "slice", *(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_Call(self, node: ast.Call, runtime_name: str = "call") -> ast.expr:
        bare_super = isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args
        if bare_super and self.scope.receiver:
            node.args = [at_line_of(node, ast.Name(name, ast.Load())) for name in ("__class__", self.scope.receiver)]
        name = node.func.id if isinstance(node.func, ast.Name) and node.func.id not in self.scope.variables else None
        passes_items_on = runtime_name != "call" and name in ("zip", "enumerate", "reversed")
        node.func, node.keywords = self.visit(node.func), [self.visit(keyword) for keyword in node.keywords]
        node.args = [
            self.visit_Call(x, "call_privately") if passes_items_on and isinstance(x, ast.Call) else self.visit(x)
            for x in node.args
        ]
        if name in FRAME_READERS:
            return node
        call = hook(node, runtime_name, node.func, *node.args)
        call.keywords = node.keywords
        return call

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        node.value = self.iterated(node.value) if isinstance(node.ctx, ast.Load) else self.visit(node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        node.value = self.visit(node.value) if node.arg else hook(node, "spread", self.visit(node.value))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return hook(node, "operate", OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return self.test(node)
        return hook(node, "operate", OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if not _can_defer(node.comparators[1:]):
            return hook(node, "unfollowed", "a chain of comparisons that holds := or yield", self.generic_visit(node))
        operands = [self.visit(operand) for operand in [node.left, *node.comparators]]
        names = tuple(OPERATORS[type(operator)] for operator in node.ops)
        return hook(node, "compare", names, *operands[:2], *map(deferred, operands[2:]))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if _can_defer(node.values[1:]):
            return self._short_circuit(node, [self.visit(value) for value in node.values])
        node.values = [hook(value, "Decided", self.visit(value)) for value in node.values]
        return ast.Attribute(node, "value", ast.Load())

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        if not _can_defer([node.body, node.orelse]):
            return at_line_of(node, ast.IfExp(self.decided(node.test), self.visit(node.body), self.visit(node.orelse)))
        arms = (deferred(self.visit(arm)) for arm in (node.body, node.orelse))
        return hook(node, "choose", self.test(node.test), *arms)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        self.generic_visit(node)
        node.value = hook(node, "inspected", node.value, "formatting")
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        node.value = self.iterated(node.value)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.loop_header(node)
        node.ifs = [self.decided(test) for test in node.ifs]
        return node

    def _display(self, node: ast.List | ast.Set | ast.Dict | Comprehension) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node, ast.List) and not isinstance(node.ctx, ast.Load):
            return node
        if isinstance(node, ast.Dict):
            node.values = [x if key else hook(node, "spread", x) for key, x in zip(node.keys, node.values, strict=True)]
        return hook(node, "made", node)

    visit_List = visit_Set = visit_Dict = _display
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _display
