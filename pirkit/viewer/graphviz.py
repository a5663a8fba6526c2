"""A program as a graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from pir import Block, Program, Value
from pir.text.listing import readable, types_text

_FILLS = {
    "input": "#dcfce7",
    "output": "#dcfce7",
    "update": "#fef3c7",
    "parameter": "#fef3c7",
    "buffer": "#fef3c7",
    "composite": "#dbeafe",
    "primitive": "#f3e8ff",
    "region": "#f1f5f9",
}


def dot_graph(prog: Program) -> str:
    """A node for each op, argument and result; a cluster for each region; an edge for each use of a value."""
    dot = _ProgramGraph()
    return dot.text(dot.lines(prog))


class DotGraph:
    """An edge leads from the node that made something to each node that used it."""

    def __init__(self) -> None:
        self._makers: dict[Hashable, str] = {}
        self._uses: list[tuple[Hashable, str]] = []
        self._node_count = 0
        self._edges: list[str] = []

    def node(
        self, kind: str, title: str, used: Iterable[Hashable] = (), made: Iterable[Hashable] = (), types: str = ""
    ) -> str:
        node = f"n{self._node_count}"
        self._node_count += 1
        self._makers |= dict.fromkeys(made, node)
        self._uses += [(each, node) for each in used]
        label = "\\n".join(_escaped(line) for line in (readable(title), types) if line)
        return f'{node} [label="{label}", fillcolor="{_FILLS[kind]}"];'

    def text(self, nodes: Iterable[str]) -> str:
        lines = [
            'node [shape=box, style="rounded,filled", color="#94a3b8", fontname="Helvetica", fontsize=11];',
            'edge [color="#64748b", arrowsize=0.7];',
            *nodes,
        ]
        # Edges come last, since one inside a cluster would pull an outer node into it.
        lines += [f"{self._makers[each]} -> {node};" for each, node in self._uses if each in self._makers]
        return "".join(["digraph program {\n", *(f"  {line}\n" for line in lines + self._edges), "}\n"])


class _ProgramGraph(DotGraph):
    def lines(self, prog: Program) -> list[str]:
        lines = []
        arguments = {"input": prog.inputs, "parameter": prog.parameters, "buffer": prog.buffers}
        for role, table in arguments.items():
            lines += [self._node(role, f"{role} {name}", made=(value,)) for name, value in table.items()]
        if prog.random.argument:
            lines.append(self._node("buffer", "random key", made=(prog.random.argument,)))
        lines += self._ops(prog.entry)
        for role, table in (("output", prog.outputs), ("update", prog.updates)):
            lines += [self._node(role, f"{role} {name}", used=(value,)) for name, value in table.items()]
        return lines

    def _ops(self, block: Block) -> Iterator[str]:
        for op in block:
            owner = f"n{self._node_count}"
            yield self._node("composite" if op.body else "primitive", op.name, op.operands, op.results)
            for region in op.regions:
                yield f'subgraph cluster_{self._node_count} {{ style="rounded,dashed"; color="#94a3b8";'
                yield from (f"  {line}" for line in self._region(region, owner))
                yield "}"

    def _region(self, region: Block, owner: str) -> Iterator[str]:
        for place, argument in enumerate(region.arguments):
            yield self._node("region", f"argument {place}", made=(argument,))
        yield from self._ops(region)
        self._edges.append(f"n{self._node_count} -> {owner} [style=dashed];")
        yield self._node("region", "yield", used=region.results)

    def _node(self, kind: str, title: str, used: tuple[Value, ...] = (), made: tuple[Value, ...] = ()) -> str:
        return self.node(kind, title, used, made, types_text(made))


def _escaped(text: str) -> str:
    """Graphviz reads escapes and HTML entities in a quoted label."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
