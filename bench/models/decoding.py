"""One token after another from an exported decoder, whose cache comes back longer each time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import onnxruntime_call, openvino_call, pirkit_call

Feed = dict[str, np.ndarray]
FeedOf = Callable[[int, int], Feed]
"""From the numbers of cached and of new tokens. Its last entries are the caches, which follow the logits as outputs."""

_RUN = 100  # tokens, after which the text starts again


def _pirkit(path: Path, feed: Feed) -> Call:
    import pirkit as pk

    return pirkit_call(pk.load(path), feed)


LIBRARIES: dict[str, Callable[[Path, Feed], Call]] = {
    "pirkit": _pirkit,
    "onnxruntime": onnxruntime_call,
    "openvino": lambda path, feed: openvino_call(path, feed, is_static=False),
}


@dataclass(frozen=True)
class Decoding:
    onnx_file: Callable[[], Path]
    feed: FeedOf
    libraries: Mapping[str, Callable[[Path, Feed], Call]]

    def _tokens(self, library: str, past: int) -> Call:
        """The library fills its own cache from a prompt."""
        feed = self.feed(0, past)
        call = self.libraries[library](self.onnx_file(), feed)
        _, *start = call()
        names = list(feed)[-len(start) :]
        steps = [self.feed(past + number, 1) | dict.fromkeys(names) for number in range(_RUN)]
        turns, caches = itertools.cycle(steps), start

        def next_token() -> list[np.ndarray]:
            nonlocal caches
            feed.update(step := next(turns))
            feed.update(zip(names, start if step is steps[0] else caches, strict=True))
            logits, *caches = call()
            return [logits]

        return next_token

    def case(self, name: str, group: str, past: int, must_reach: float, **details: Any) -> Case:
        setups = {library: lambda library=library: self._tokens(library, past) for library in self.libraries}
        return Case(f"{name}, one token after {past:,}", group, setups, must_reach, fetch=self.onnx_file, **details)
