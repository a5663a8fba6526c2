"""What skipping masked scores saves. A score of -10,000 vanishes in the softmax too, but is not low enough to skip."""

from __future__ import annotations

import math
from functools import partial

from bench.harness.case import Call, Case
from bench.harness.libraries import normal, pirkit_call

_SHAPE, _WINDOW = (1, 8, 2048, 64), 128


def _window_attention(hidden: float) -> Call:
    import pirkit as pk

    with pk.Program() as prog:
        q, k, v = (prog.input(name, _SHAPE, "float32") for name in "qkv")
        behind = pk.arange(_SHAPE[2])[:, None] - pk.arange(_SHAPE[2])
        scores = q @ pk.swapaxes(k, -1, -2) / math.sqrt(_SHAPE[3])
        prog.output("y", pk.softmax(pk.where((behind >= 0) & (behind < _WINDOW), scores, hidden)) @ v)
    return pirkit_call(prog, {name: normal(_SHAPE, seed) for seed, name in enumerate("qkv")})


_SETUPS = {"pirkit": partial(_window_attention, -math.inf), "all scores": partial(_window_attention, -1e4)}

CASES = [Case("attention to a window of 128, 1×8×2048×64", "Masks", _SETUPS, must_reach=4)]
