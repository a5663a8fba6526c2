"""Splitting a program's text into tokens."""

from __future__ import annotations

import json
import re

from pir.errors import FormatError

# A string without its closing quote is a token too: to try again at each later quote would take quadratic time.
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_TOKEN = re.compile(_STRING + r"|[%@$]?[A-Za-z_0-9.]+(?:(?<=[0-9.][eE])[-+][0-9]+)?|//|#.*|\S")

END_OF_LINE = "\n"
END_OF_TEXT = ""


class Tokens:
    """A cursor over the tokens. Each line that has any ends in END_OF_LINE; # starts a comment."""

    def __init__(self, text: str) -> None:
        self._lines = enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1)
        self._pending: list[str] = []
        self._line = self.line_number = 0
        self.next = END_OF_LINE
        self.take()

    def take(self) -> str:
        token, self.line_number = self.next, self._line
        while not self._pending:
            self._line, line = next(self._lines, (self._line, None))
            if line is None:
                self._pending = [END_OF_TEXT]
            elif found := [item for item in _TOKEN.findall(line) if item[0] != "#"]:
                self._pending = [END_OF_LINE, *reversed(found)]
        self.next = self._pending.pop()
        return token

    def accept(self, token: str) -> bool:
        found = self.next == token
        if found:
            self.take()
        return found

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                raise self.unexpected(_described(token))

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        if not (self.next.isascii() and self.next.isdigit() and len(self.next) < 400):
            raise self.unexpected("a whole number")
        return sign * int(self.take())

    def string(self) -> str:
        try:
            text = json.loads(self.next) if self.next.startswith('"') else None
        except ValueError:
            text = None
        if not isinstance(text, str):
            raise self.unexpected("a quoted string")
        self.take()
        return text

    def name(self) -> str:
        if self.next.startswith('"'):
            return self.string()
        if not self.next.isidentifier():
            raise self.unexpected("a name")
        return self.take()

    def unexpected(self, wanted: str) -> FormatError:
        return FormatError(f"line {self._line}: expected {wanted}, but found {_described(self.next)}")

    def error(self, problem: str) -> FormatError:
        return FormatError(f"line {self.line_number}: {problem}")


def _described(token: str) -> str:
    return {END_OF_LINE: "the end of the line", END_OF_TEXT: "the end of the text"}.get(token, repr(token[:40]))
