"""Reading the dims, types and attributes of a program's text."""

from __future__ import annotations

import base64
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from pir import dims, dtypes
from pir.attributes import Opaque, Slot
from pir.dims import Dim, SymDim
from pir.dtypes import Array
from pir.text.tokens import Tokens
from pir.types import TensorType

_Item = TypeVar("_Item")

_WORDS = {"None": None, "True": True, "False": False, "Ellipsis": Ellipsis}
# Each min or remainder doubles a formula, so a short text can stand for one that no memory holds.
_MOST_TERMS = 256
_MOST_FACTORS = 64
_MOST_BITS = 256
_MOST_CHARACTERS = 1_000_000


class LiteralReader:
    def __init__(self, tokens: Tokens, stored: Mapping[str, Array]) -> None:
        self._tokens = tokens
        self._stored = stored
        self._fresh: dict[str, SymDim] = defaultdict(dims.fresh_symbol)

    def separated(self, read: Callable[[], _Item]) -> list[_Item]:
        items = [read()]
        while self._tokens.accept(","):
            items.append(read())
        return items

    def enclosed(self, brackets: str, read: Callable[[], _Item]) -> list[_Item]:
        self._tokens.expect(brackets[0])
        items = [] if self._tokens.next == brackets[1] else self.separated(read)
        self._tokens.expect(brackets[1])
        return items

    def type(self) -> TensorType:
        if self._tokens.next not in dtypes.BY_NAME:
            raise self._tokens.unexpected("a dtype")
        dtype, shape = dtypes.BY_NAME[self._tokens.take()], tuple(self.enclosed("[]", self.dim))
        if any(isinstance(dim, int) and dim < 0 for dim in shape):
            raise self._tokens.error("a size must not be negative")
        return TensorType(dtype, shape)

    def dim(self) -> Dim:
        parts = [self._term()]
        while self._tokens.next in ("+", "-"):
            parts.append(self._term() if self._tokens.take() == "+" else -self._term())
        return parts[0] if len(parts) == 1 else self._bounded(dims.total(parts))

    def _term(self) -> Dim:
        total = self._bounded(self._factor())
        while self._tokens.next in ("*", "//", "%"):
            sign, right = self._tokens.take(), self._bounded(self._factor())
            if len(dims.terms(total)) * len(dims.terms(right)) > _MOST_TERMS or (sign != "*" and right == 0):
                raise self._tokens.error("a size divides by zero, or is too complicated")
            total = self._bounded(total * right if sign == "*" else total // right if sign == "//" else total % right)
        return total

    def _bounded(self, dim: Dim) -> Dim:
        terms = dims.terms(dim).items()
        too_large = any(len(factors) > _MOST_FACTORS or scale.bit_length() > _MOST_BITS for factors, scale in terms)
        if too_large or len(str(dim)) > _MOST_CHARACTERS:
            raise self._tokens.error("a size is too large or too complicated")
        return dim

    def _factor(self) -> Dim:
        tokens = self._tokens
        if tokens.accept("-"):
            return -self._factor()
        if tokens.next[:1].isdigit():
            return tokens.integer()
        if tokens.next[:1] == "$":
            return self._fresh[tokens.take()]
        if tokens.accept("("):
            inner = self.dim()
            tokens.expect(")")
            return inner
        if tokens.next in ("max", "min"):
            function = dims.dim_max if tokens.take() == "max" else dims.dim_min
            return function(*self._exactly(2, self.enclosed("()", self.dim)))
        name = tokens.name()
        if name == "broadcast" and tokens.next == "(":
            return dims.broadcast_size(self.enclosed("()", self.dim))
        return dims.as_dim(name)

    def attributes(self) -> dict[str, Any]:
        def entry() -> tuple[str, Any]:
            name = self._tokens.name()
            self._tokens.expect("=")
            return name, self._attribute()

        entries = self.enclosed("{}", entry)
        if len(attributes := dict(entries)) < len(entries):
            raise self._tokens.error(
                f"the attribute {Counter(name for name, _ in entries).most_common(1)[0][0]} stands twice"
            )
        return attributes

    def _attribute(self) -> Any:
        tokens = self._tokens
        if tokens.next.startswith('"'):
            return tokens.string()
        if tokens.next == "[":
            return tuple(self.enclosed("[]", self._attribute))
        if tokens.next == "{":
            return self.attributes()
        if tokens.next in dtypes.BY_NAME:
            dtype = dtypes.BY_NAME[tokens.take()]
            return self._array(dtype) if tokens.next == "[" else dtype
        if tokens.accept("slice"):
            return slice(*self._exactly(3, self.enclosed("[]", self._attribute)))
        wrapped: dict[str, Callable[[], Any]] = {
            "dim": self.dim,
            "operand": lambda: Slot(tokens.integer()),
            "opaque": lambda: Opaque(tokens.string()),
        }
        if tokens.next in wrapped:
            return self._exactly(1, self.enclosed("()", wrapped[tokens.take()]))[0]
        return self._scalar()

    def _scalar(self) -> Any:
        tokens = self._tokens
        if tokens.next in _WORDS:
            return _WORDS[tokens.take()]
        sign = -1 if tokens.accept("-") else 1
        if tokens.next.isdigit():
            return sign * tokens.integer()
        try:
            number = float(tokens.next)
        except ValueError:
            raise tokens.unexpected("a value") from None
        tokens.take()
        return sign * number

    def _array(self, dtype: dtypes.DType) -> Array:
        tokens = self._tokens
        shape = tuple(self.enclosed("[]", tokens.integer))
        try:
            if tokens.accept("stored"):
                flat = self._stored[tokens.string()]
                flat = flat.view(dtype) if dtype in dtypes.NARROW and flat.dtype == np.uint8 else flat
            elif tokens.accept("base64"):
                flat = np.frombuffer(base64.b64decode(tokens.string(), validate=True), dtype)
            else:
                listed, is_real = self.enclosed("()", self._scalar), dtypes.widened(dtype) in dtypes.FLOATS
                with np.errstate(all="ignore"):
                    flat = np.array([float(x) for x in listed] if is_real else listed, dtype)
                if not is_real and flat.tolist() != listed:
                    raise ValueError(f"{dtype} cannot hold it")
            if flat.dtype != dtype or flat.size != math.prod(shape) or min(shape, default=0) < 0:
                raise ValueError(f"it is {flat.size} elements of {flat.dtype}")
            if dtype == dtypes.BOOL and flat.view(np.uint8).max(initial=0) > 1:
                raise ValueError("it has bytes other than 0 and 1")
            array = flat.reshape(shape)
        except (KeyError, ValueError, OverflowError, TypeError) as error:
            raise tokens.error(
                f"the data of a {TensorType(dtype, shape)} constant is missing or wrong: {error}"
            ) from None
        array.flags.writeable = False
        return array

    def _exactly(self, count: int, items: list[_Item]) -> list[_Item]:
        if len(items) != count:
            raise self._tokens.error(f"expected {count} items in brackets, but found {len(items)}")
        return items
