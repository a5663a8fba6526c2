"""Which names a piece of syntax reads and writes in the scope that it stands in."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass
class Names:
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    """Bound or deleted, on some path at least."""
    maybe_written: set[str] = field(default_factory=set)
    """Those of `written` that an expression or a pattern may leave as they were."""
    captured: set[str] = field(default_factory=set)
    """Those of `read` that a closure reads, whenever it comes to be called."""


def names_in(nodes: Iterable[ast.AST | None]) -> Names:
    names = Names()
    pending = [node for node in nodes if node is not None]
    while pending:
        node = pending.pop()
        if isinstance(node, Function | ast.ClassDef):
            pending += _visit_definition(node, names)
        elif isinstance(node, Comprehension):
            pending += _visit_comprehension(node, names)
        elif isinstance(node, ast.AnnAssign):
            pending += [node.target, node.value] if node.value else []
        else:
            _visit_binding(node, names)
            pending += ast.iter_child_nodes(node)
    return names


def _visit_binding(node: ast.AST, names: Names) -> None:
    match node:
        case ast.Name(id=name, ctx=context):
            if not isinstance(context, ast.Store):
                names.read.add(name)
            if not isinstance(context, ast.Load):
                names.written.add(name)
        case ast.AugAssign(target=ast.Name(id=name)):
            names.read.add(name)
        case ast.NamedExpr(target=ast.Name(id=name)):
            names.maybe_written.add(name)
        case ast.alias():
            names.written.add(node.asname or node.name.partition(".")[0])
        case ast.ExceptHandler(name=str(name)):
            names.written.add(name)
        case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
            names.written.add(name)
            names.maybe_written.add(name)


def _visit_definition(node: Function | ast.ClassDef, names: Names) -> list[ast.AST]:
    """Note what the body takes from around it, and give the parts that are evaluated on the spot."""
    inside = names_in([node.body] if isinstance(node, ast.Lambda) else node.body)
    if isinstance(node, ast.ClassDef):
        free, at_once = inside.read, [*node.bases, *node.keywords]
    else:
        free = (inside.read | declared(node, ast.Nonlocal)) - local_names(node, inside) - declared(node, ast.Global)
        at_once = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    names.read |= free
    names.captured |= free
    if isinstance(node, ast.Lambda):
        return [*at_once]
    names.written.add(node.name)
    return [*at_once, *node.decorator_list]


def _visit_comprehension(node: Comprehension, names: Names) -> list[ast.AST]:
    first = node.generators[0]
    others = [child for child in ast.iter_child_nodes(node) if child is not first]
    inside = names_in([first.target, *first.ifs, *others])
    own = inside.written - inside.maybe_written  # := binds in the scope around the comprehension
    names.read |= inside.read - own
    names.captured |= (inside.read if isinstance(node, ast.GeneratorExp) else inside.captured) - own
    names.written |= inside.maybe_written
    names.maybe_written |= inside.maybe_written
    return [first.iter]


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all that is inside them, but for the insides of functions and classes."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def body_of(function: Function) -> list[ast.AST]:
    return [function.body] if isinstance(function, ast.Lambda) else [*function.body]


def declared(function: Function, kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(body_of(function)) if isinstance(node, kind) for name in node.names}


def parameters(function: Function) -> list[ast.arg]:
    given = function.args
    return [*given.posonlyargs, *given.args, *filter(None, [given.vararg, given.kwarg]), *given.kwonlyargs]


def local_names(function: Function, inside: Names | None = None) -> set[str]:
    written = (inside or names_in(body_of(function))).written
    outer = declared(function, ast.Global) | declared(function, ast.Nonlocal)
    return (written | {parameter.arg for parameter in parameters(function)}) - outer
