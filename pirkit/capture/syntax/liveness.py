"""Liveness: which names may be read before they are next written. A backward fixed point on the flow graph."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pirkit.capture.syntax.names import names_in


@dataclass(eq=False)
class Point:
    """A node of the flow graph. Sets of names are bit masks."""

    reads: int = 0
    kills: int = 0
    successors: list[Point] = field(default_factory=list)
    on_error: Point | None = None
    """Where an exception goes, maybe before this point has written anything."""
    live: int = 0


class Exits(NamedTuple):
    """Where control goes from a statement, by the way that it ends."""

    normally: Point
    on_continue: Point
    on_break: Point
    on_return: Point
    on_error: Point


class LoopPoints(NamedTuple):
    head: Point
    body: Point
    exhausted: Point


class Liveness:
    """The live names at every point of one function's body."""

    def __init__(self, statements: Sequence[ast.stmt]) -> None:
        self.exits: dict[ast.stmt, Exits] = {}
        self.loops: dict[ast.stmt, LoopPoints] = {}
        self.visits = 0
        """How often the solver looked at a point."""
        self._bits: dict[str, int] = {}
        self._captured: set[str] = set()
        end = Point()
        self._points = [end]
        self.entry = self._link(statements, Exits(end, end, end, end, end))
        self._solve()

    def reaches(self, name: str, point: Point) -> bool:
        return bool(point.live & self._bits.get(name, 0))

    def live_among(self, names: Iterable[str], *points: Point) -> tuple[str, ...]:
        """Those of `names` that are live at one of the points. What a closure reads is live everywhere."""
        return tuple(name for name in names if name in self._captured or any(self.reaches(name, p) for p in points))

    def _mask(self, names: Iterable[str]) -> int:
        return sum(self._bits.setdefault(name, 1 << len(self._bits)) for name in names)

    def _point(self, nodes: Iterable[ast.AST | None], successors: list[Point], exits: Exits) -> Point:
        names = names_in(nodes)
        self._captured |= names.captured
        kills = self._mask(names.written - names.maybe_written)
        self._points.append(Point(self._mask(names.read), kills, successors, exits.on_error))
        return self._points[-1]

    def _link(self, statements: Sequence[ast.stmt], exits: Exits) -> Point:
        """Add the statements to the graph, last first, and give their entry."""
        for statement in reversed(statements):
            self.exits[statement] = exits
            exits = exits._replace(normally=self._statement(statement, exits))
        return exits.normally

    def _statement(self, node: ast.stmt, exits: Exits) -> Point:
        match node:
            case ast.If():
                return self._point([node.test], [self._link(node.body, exits), self._link(node.orelse, exits)], exits)
            case ast.While() | ast.For() | ast.AsyncFor():
                return self._loop(node, exits)
            case ast.Try() | ast.TryStar():
                return self._try(node, exits)
            case ast.With() | ast.AsyncWith():
                swallowed = self._point([], [exits.normally, exits.on_error], exits)
                return self._point(node.items, [self._link(node.body, exits._replace(on_error=swallowed))], exits)
            case ast.Match():
                cases = [self._point([c.pattern, c.guard], [self._link(c.body, exits)], exits) for c in node.cases]
                return self._point([node.subject], [*cases, exits.normally], exits)
        jumps = {
            ast.Continue: exits.on_continue,
            ast.Break: exits.on_break,
            ast.Return: exits.on_return,
            ast.Raise: exits.on_error,
        }
        return self._point([node], [jumps.get(type(node), exits.normally)], exits)

    def _loop(self, node: ast.While | ast.For | ast.AsyncFor, exits: Exits) -> Point:
        exhausted = self._link(node.orelse, exits)
        head = self._point([node.test] if isinstance(node, ast.While) else [], [], exits)
        body = self._link(node.body, exits._replace(normally=head, on_continue=head, on_break=exits.normally))
        if isinstance(node, ast.While):
            endless = isinstance(node.test, ast.Constant) and node.test.value
            entry, head.successors = head, [body] if endless else [body, exhausted]
        else:
            body = self._point([node.target], [body], exits)
            entry, head.successors = self._point([node.iter], [head], exits), [body, exhausted]
        self.loops[node] = LoopPoints(head, body, exhausted)
        return entry

    def _try(self, node: ast.Try | ast.TryStar, exits: Exits) -> Point:
        if node.finalbody:
            # One copy of the clause serves every way out.
            ways_out = self._point([], list(exits), exits)
            final = self._link(node.finalbody, exits._replace(normally=ways_out))
            exits = Exits(final, final, final, final, final)
        handlers = []
        for handler in node.handlers:
            bound = [ast.Name(handler.name, ast.Store())] if handler.name else []
            handlers.append(self._point([handler.type, *bound], [self._link(handler.body, exits)], exits))
        raised = self._point([], [*handlers, exits.on_error], exits)
        return self._link(node.body, exits._replace(normally=self._link(node.orelse, exits), on_error=raised))

    def _solve(self) -> None:
        predecessors: dict[Point, list[Point]] = {point: [] for point in self._points}
        for point in self._points:
            for successor in filter(None, [*point.successors, point.on_error]):
                predecessors[successor].append(point)
        # Points were made last first, so code without loops converges in one sweep.
        pending, queued = deque(self._points), set(self._points)
        while pending:
            point = pending.popleft()
            queued.remove(point)
            self.visits += 1
            after = 0
            for successor in point.successors:
                after |= successor.live
            live = point.reads | (after & ~point.kills) | (point.on_error.live if point.on_error else 0)
            if live != point.live:
                point.live = live
                stale = [before for before in dict.fromkeys(predecessors[point]) if before not in queued]
                pending += stale
                queued.update(stale)
