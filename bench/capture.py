"""What a cached `to_static` call adds to its executable's own. `python -m bench.capture` prints the differences."""

from __future__ import annotations

import functools
import timeit
from typing import Any

import numpy as np

from bench.harness.case import OURS, Call, Case

ALLOWED_MICROSECONDS = 20
_X = np.ones((2, 16), "float32")


def _function() -> Any:
    import pirkit as pk

    scale, shift = 0.5, np.arange(16, dtype="float32")

    def function(x: Any) -> Any:
        y = pk.relu(x * scale + shift)
        return y if y.sum() > 0 else -y

    return pk.to_static(function)


def _layers() -> Any:
    import pirkit as pk

    np.random.seed(0)
    blocks = [pk.Sequential(pk.Linear(16, 16), pk.LayerNorm(16), pk.Dropout(0.1)) for _ in range(24)]
    return pk.to_static(pk.Sequential(*blocks).eval())


_SUBJECTS = {"a function with a closure and a branch": _function, "97 layers": _layers}


def _cached(subject: str) -> Call:
    static = _SUBJECTS[subject]()
    return lambda: [static(_X)]


def _executable(subject: str) -> Call:
    import pirkit as pk

    executable = pk.compile(_SUBJECTS[subject]().program(_X))
    return lambda: [executable({"x": _X})["output"]]


CASES = [
    Case(
        f"cached call of {subject}",
        "Capture",
        {OURS: functools.partial(_cached, subject), "executable alone": functools.partial(_executable, subject)},
    )
    for subject in _SUBJECTS
]


def main() -> int:
    added = []
    for subject in _SUBJECTS:
        calls = _cached(subject), _executable(subject)
        np.testing.assert_array_equal(calls[0](), calls[1]())
        rounds = [[timeit.timeit(call, number=200) / 200 * 1e6 for call in calls] for _ in range(15)]
        cached, own = np.min(rounds, axis=0)
        added.append(cached - own)
        print(f"{subject}: {cached:.1f} µs, the executable {own:.1f} µs, added {added[-1]:.1f} µs")
    return int(max(added) > ALLOWED_MICROSECONDS)


if __name__ == "__main__":
    raise SystemExit(main())
