"""What it costs to get a result at all: compiling, starting up, one tiny call, and memory."""

from __future__ import annotations

import functools
import os

from bench.harness.case import Call, Case, Setup
from bench.harness.libraries import inductor, normal, onnx_model, onnxruntime_call, pirkit_call, torch_call
from bench.harness.processes import scratch_folder
from bench.models import minilm

_GROUP = "Overheads"
_TINY_FEED = {"x": normal([8], seed=0)}
_ONE_ROW, _EIGHT_ROWS = minilm.at_size(1, 128), minilm.at_size(8, 128)


def _tiny_pirkit() -> Call:
    import pirkit as pk

    with pk.Program() as prog:
        prog.output("y", pk.relu(prog.input("x", [8], "float32")))
    return pirkit_call(prog, _TINY_FEED)


def _tiny_onnxruntime() -> Call:
    return onnxruntime_call(onnx_model(_TINY_FEED, "y = Relu (x)"), _TINY_FEED)


def _first_pirkit_result() -> Call:
    """From the ONNX file, once the library and its reader are imported. PyTorch's imports would take seconds."""
    import pirkit as pk
    import pirkit.formats.onnx_import

    path, feed = _ONE_ROW.onnx_file(), _ONE_ROW.feed()
    return lambda: pirkit_call(pk.load(path), feed)()


def _first_onnxruntime_result() -> Call:
    import onnxruntime  # noqa: F401

    path, feed = _ONE_ROW.onnx_file(), _ONE_ROW.feed()
    return lambda: onnxruntime_call(path, feed)()


def _first_inductor_result() -> Call:
    forward, arrays = _ONE_ROW.torch_forward(), list(_ONE_ROW.feed().values())
    return lambda: torch_call(inductor(forward), arrays)()


def _with_empty_caches(setup: Setup) -> Call:
    scratch = str(scratch_folder())
    # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
    os.environ.update(PIRKIT_CACHE_DIR=scratch, TORCHINDUCTOR_CACHE_DIR=scratch, TMPDIR=scratch)
    return setup()


def _load_and_run(tiny: Setup, model: Setup) -> Call:
    """The baseline is a process that has run a tiny model, so it holds the library's own code."""
    tiny()()
    _EIGHT_ROWS.onnx_file()

    def call() -> object:
        run = model()
        run()  # onnxruntime plans its memory from the first run, and allocates that in the second
        return run()

    return call


_FIRST_RESULTS = {
    "pirkit": _first_pirkit_result,
    "onnxruntime": _first_onnxruntime_result,
    "inductor": _first_inductor_result,
}

CASES = [
    Case("one op on 8 elements", _GROUP, {"pirkit": _tiny_pirkit, "onnxruntime": _tiny_onnxruntime}, must_reach=0.5),
    Case(
        "MiniLM's first result, empty cache",
        _GROUP,
        {library: functools.partial(_with_empty_caches, setup) for library, setup in _FIRST_RESULTS.items()},
        measure="first time",
        fetch=_ONE_ROW.onnx_file,
    ),
    Case(
        "MiniLM's first result, warm cache",
        _GROUP,
        _FIRST_RESULTS,
        measure="first time",
        primed=True,
        fetch=_ONE_ROW.onnx_file,
    ),
    Case(
        "peak memory to load and run MiniLM, 8×128",
        _GROUP,
        {
            "pirkit": lambda: _load_and_run(_tiny_pirkit, _EIGHT_ROWS.pirkit),
            "onnxruntime": lambda: _load_and_run(_tiny_onnxruntime, _EIGHT_ROWS.onnxruntime),
        },
        must_reach=1,
        measure="peak memory",
        primed=True,
        fetch=_EIGHT_ROWS.onnx_file,
    ),
]
