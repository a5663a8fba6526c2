"""Writing a kernel's source. Each value is defined once, in the outermost loop that has all its operands."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HEADER = "def kernel(args, begin, end, scratch):"


def routine_head(words: Sequence[str]) -> str:
    """The first lines of a hand-written kernel, which name its arguments."""
    return "\n".join([HEADER, *(f"    {name} = word(args, {place})" for place, name in enumerate(words))])


def indented(lines: Sequence[str], count: int) -> str:
    return textwrap.indent("\n".join(lines), " " * count)


class Code(NamedTuple):
    """An expression, the depth of the innermost scope that it needs, and whether it has a lane for each iteration."""

    text: str
    depth: int = 0
    is_vector: bool = False

    def __str__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return self.text


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Code] = field(default_factory=dict)


class Writer:
    def __init__(self) -> None:
        self.arguments: list[Any] = []
        """What each word of the kernel's `args` stands for."""
        self._scopes = [_Scope()]
        self._counts: Counter[str] = Counter()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def source(self) -> str:
        return "\n".join([HEADER, *_indented(self._scopes[0].lines), ""])

    def line(self, text: str, depth: int = -1) -> None:
        self._scopes[depth].lines.append(text)

    @contextmanager
    def scope(self, header: str) -> Iterator[None]:
        """Its lines are added when it ends, so that what is hoisted out of it comes first."""
        self._scopes.append(_Scope())
        yield
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [header, *_indented(body)]

    def name(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def argument(self, prefix: str, meaning: Any, key: Hashable) -> Code:
        """A word that the runtime passes. Uses with one `key` share it."""
        if (known := self.recall(key)) is None:
            self.arguments.append(meaning)
            known = self.remember(key, self.let(prefix, f"word(args, {len(self.arguments) - 1})"))
        return known

    def let(self, prefix: str, text: str, *operands: Code | None, depth: int = 0, is_vector: bool = False) -> Code:
        """A variable that holds `text`, which is made of `operands`."""
        for operand in operands:
            if operand:
                depth, is_vector = max(depth, operand.depth), is_vector or operand.is_vector
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = Code(self.name(prefix), depth, is_vector)
            scope.lines.append(f"{scope.known[text]} = {text}")
        return scope.known[text]

    def remember(self, key: Hashable, code: Code) -> Code:
        self._scopes[code.depth].known[key] = code
        return code

    def forget(self, key: Hashable) -> None:
        for scope in self._scopes:
            scope.known.pop(key, None)

    def recall(self, key: Hashable) -> Code | None:
        for scope in reversed(self._scopes):
            if key in scope.known:
                return scope.known[key]
        return None


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]
