"""Whether a cost grows in proportion to the job: each case does it at once, and in ten parts of a tenth of the size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bench.harness.case import Call, Case, Setup
from bench.harness.libraries import normal, pirkit_call

_GROUP = "Growth"
_ROWS, _WIDTH, _PARTS = 20_000, 32, 1_000


def _reading(pk: Any, x: Any) -> Any:
    start = [pk.zeros((), "int64"), pk.zeros(_WIDTH)]
    return pk.while_loop(lambda i, _: i < len(x), lambda i, total: [i + 1, total + pk.tanh(x[i])], start, len(x))[1]


def _writing(pk: Any, x: Any) -> Any:
    """It starts afresh at each tenth, so that the parts give the same as the whole."""

    def step(i: Any, y: Any) -> Any:
        y[i] = pk.tanh(x[i] + pk.where(i % (_ROWS // 10) > 0, y[i - 1], 0))
        return [i + 1, y]

    return pk.while_loop(lambda i, _: i < len(x), step, [pk.zeros((), "int64"), pk.zeros(x.shape)], len(x))[1]


def _loop_gradient(loop: Callable[[Any, Any], Any], programs: int) -> Call:
    import pirkit as pk

    calls = []
    for part in np.split(normal([_ROWS, _WIDTH], seed=0), programs):
        with pk.Program() as prog:
            x = prog.input("x", part.shape, "float32")
            prog.output("gradient", pk.grad(loop(pk, x).sum(), [x])[0])
        calls.append(pirkit_call(prog, {"x": part}))
    return lambda: [gradient for call in calls for gradient in call()]


def _concat_gradient(programs: int) -> Call:
    import pirkit as pk

    def gradient_of(numbers: Sequence[int]) -> Any:
        with pk.Program() as prog:
            xs = [prog.input(f"x{number}", [f"n{number}", 4], "float32") for number in numbers]
            for number, gradient in zip(numbers, pk.grad(pk.tanh(pk.concatenate(xs)).sum(), xs), strict=True):
                prog.output(f"gradient{number}", gradient)
        return prog

    return lambda: [gradient_of(numbers) for numbers in np.split(np.arange(_PARTS), programs)]


def _joined(gradients: Any) -> list[np.ndarray]:
    return [np.concatenate(list(gradients))]


def _interpreted(progs: Any) -> list[np.ndarray]:
    import pirkit as pk

    feeds = ({name: normal([1 + int(name[1:]) % 3, 4], seed=int(name[1:])) for name in prog.inputs} for prog in progs)
    return _joined(y for prog, feed in zip(progs, feeds, strict=True) for y in pk.interpret(prog, feed).values())


def _both(setup: Callable[[int], Call]) -> dict[str, Setup]:
    return {"pirkit": functools.partial(setup, 1), "ten parts": functools.partial(setup, 10)}


_READING, _WRITING = (_both(functools.partial(_loop_gradient, loop)) for loop in (_reading, _writing))

# A quadratic cost would give 0.1.
CASES = [
    Case("gradient of a loop that reads 20,000 rows, time", _GROUP, _READING, 0.5, digest=_joined),
    Case("gradient of a loop that writes 20,000 rows, time", _GROUP, _WRITING, 0.5, digest=_joined),
    Case(
        "gradient of a loop that writes 20,000 rows, peak memory",
        _GROUP,
        _WRITING,
        0.5,
        measure="peak memory",
        primed=True,
        digest=_joined,
    ),
    Case(
        "building the gradient of a concat of 1,000 dynamic sizes",
        _GROUP,
        _both(_concat_gradient),
        0.5,
        measure="first time",
        digest=_interpreted,
    ),
]
