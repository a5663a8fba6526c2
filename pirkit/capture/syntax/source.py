"""Finding the syntax tree that a code object was compiled from."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda


def find_definition(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """The def or lambda behind `code`. None if there is no source, or if the file now says something else."""
    for _ in range(2):
        source = _parsed("".join(linecache.getlines(code.co_filename, namespace)))
        if source and (found := source.definition(code)):
            return found
        linecache.checkcache(code.co_filename)  # a module that was edited and reloaded
    return None


class _Source:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._by_line: dict[tuple[str, int], list[tuple[Definition, ast.stmt]]] = {}
        self._fingerprints: dict[tuple[ast.stmt | None, int], set[Hashable]] = {}
        for statement in tree.body:
            for node in ast.walk(statement):
                if isinstance(node, ast.FunctionDef):
                    first_line = min(part.lineno for part in [node, *node.decorator_list])  # type: ignore[attr-defined]
                    self._by_line.setdefault((node.name, first_line), []).append((node, statement))
                elif isinstance(node, ast.Lambda):
                    self._by_line.setdefault(("<lambda>", node.lineno), []).append((node, statement))

    def definition(self, code: CodeType) -> Definition | None:
        candidates = self._by_line.get((code.co_name, code.co_firstlineno), [])
        if len(candidates) > 1:
            # Of several lambdas on a line, the innermost that holds all the code's instructions.
            candidates = [pair for pair in candidates if _encloses(pair[0], code)][-1:]
        if not candidates:
            return None
        node, statement = candidates[0]
        # pytest rewrites assert statements, and names what it adds with an @.
        rewritten = any(name.startswith("@") for inner in _nested(code) for name in inner.co_names)
        flags = code.co_flags & __future__.annotations.compiler_flag
        # A module is compiled whole; a notebook, one statement at a time.
        matches = (_fingerprint(code) in self._compiled(unit, flags) for unit in (None, statement))
        return node if rewritten or any(matches) else None

    def _compiled(self, statement: ast.stmt | None, flags: int) -> set[Hashable]:
        if (statement, flags) not in self._fingerprints:
            tree = self._tree if statement is None else ast.Module([statement], [])
            with warnings.catch_warnings(action="ignore"):
                module = compile(tree, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            self._fingerprints[statement, flags] = set(map(_fingerprint, _nested(module)))
        return self._fingerprints[statement, flags]


@functools.lru_cache(64)
def _parsed(text: str) -> _Source | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _Source(ast.parse(text))
    except (SyntaxError, ValueError):
        return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    """Equal for two compilations of one text. The bytecode is only compared, never read."""
    constants = tuple(_fingerprint(c) if isinstance(c, CodeType) else (type(c), c) for c in code.co_consts)
    return code.co_name, code.co_firstlineno, code.co_code, code.co_names, code.co_varnames, constants


def _encloses(node: Definition, code: CodeType) -> bool:
    body = node.body if isinstance(node, ast.Lambda) else node
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)
