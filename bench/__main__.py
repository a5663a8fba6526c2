"""Measure pirkit beside onnxruntime, OpenVINO, PyTorch eager, Inductor and jax.jit, and check that outputs agree."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from bench.harness import report
from bench.harness.case import OURS, Case, all_cases
from bench.harness.libraries import CACHE
from bench.harness.processes import ROOT, compile_bytecode
from bench.harness.results import Result
from bench.harness.rounds import Referee
from pirkit.system import default_threads

_RESULTS = ROOT / "bench" / "results"
_PACKAGES = ("pirkit", "numba", "onnxruntime", "openvino", "torch", "jax", "paddlepaddle")
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", metavar="TEXT", help="only cases whose group or name holds all the words of one TEXT")
    add("--peers", nargs="*", metavar="NAME", help="only these peers; with no NAME, pirkit alone")
    add("--rounds", type=int, default=7, help="how many turns each library gets (default: 7)")
    add("--threads", type=int, default=min(2, default_threads()), help="for every library (default: 2)")
    add("--avx2", action="store_true", help="hold pirkit, PyTorch and JAX to AVX2; onnxruntime has no such switch")
    add("--json", type=Path, metavar="FILE", help="where the results go (default: in bench/results)")
    add("--update", action="store_true", help="keep the JSON file's results for the cases that are not run")
    add("--write-docs", action="store_true", help="write the table and the chart into docs/performance.md")
    add("--list", action="store_true", help="list the cases and their libraries, and run nothing")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    every_case = all_cases()
    cases = [(module, case) for module, case in every_case if _is_selected(case, arguments.cases)]
    unknown_peers = set(arguments.peers or ()) - {library for _, case in every_case for library in case.setups}
    if not cases or unknown_peers:
        parser.error("no case or peer has that name; --list shows them")
    if arguments.rounds < 1 or not 1 <= arguments.threads <= default_threads():
        parser.error(f"--rounds must be at least 1, and --threads from 1 to {default_threads()}")
    if arguments.list:
        print("\n".join(f"{case.group}: {case.name} ({', '.join(case.setups)})" for _, case in cases))
        return 0

    section = "bench-avx2" if arguments.avx2 else "bench"
    json_path = arguments.json or _RESULTS / f"{section}.json"
    _RESULTS.mkdir(exist_ok=True)
    _set_environment(arguments.threads, arguments.avx2)
    compile_bytecode()
    setting = _describe_setting(arguments)
    print("\n".join(f"{what}: {value}" for what, value in setting.items()), end="\n\n")

    earlier = report.read_results(json_path) if arguments.update and json_path.exists() else []
    by_name = {result.name: result for result in earlier}
    results: list[Result] = []
    with (_RESULTS / "workers.log").open("w") as log, Referee(arguments.rounds, log) as referee:
        for module, case in cases:
            by_name[case.name] = _measure(referee, module, case, arguments.peers)
            print(report.line(by_name[case.name]), flush=True)
            results = [by_name[each.name] for _, each in every_case if each.name in by_name]
            report.write_json(results, setting, json_path)  # after every case, so that Ctrl-C loses nothing
    print("", *report.summaries(results), f"results: {json_path}", sep="\n")
    if arguments.write_docs:
        report.write_docs(results, setting, ROOT / "docs" / "performance.md", section)
    if failed := any(by_name[case.name].failures for _, case in cases):
        print(f"some cases failed; the tracebacks are in {log.name}", file=sys.stderr)
    return int(failed)


def _is_selected(case: Case, selectors: Sequence[str] | None) -> bool:
    title = f"{case.group} {case.name}".lower().replace("×", "x")
    return any(all(word in title for word in text.lower().replace("×", "x").split()) for text in selectors or [""])


def _set_environment(threads: int, avx2: bool) -> None:
    """Workers inherit all this. JAX has no thread setting: it takes every core that it may run on."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads), JAX_PLATFORMS="cpu")
    os.environ.update(_AVX2 if avx2 else {})
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))


def _describe_setting(arguments: argparse.Namespace) -> dict[str, str]:
    from bench.harness import machine  # numba reads the environment when it is imported

    narrowed = "; pirkit, PyTorch and JAX are held to AVX2, which onnxruntime cannot be" * arguments.avx2
    return {
        "Machine": f"{machine.cpu_name()}, {arguments.threads} threads{narrowed}",
        "Limits": f"{machine.peak_flops() / 1e9:.0f} GFLOP/s, {machine.bandwidth(1 << 29) / 1e9:.0f} GB/s from memory",
        "Versions": ", ".join(f"{package} {_version(package)}" for package in _PACKAGES),
        "Rounds": f"{arguments.rounds}, or fewer for a library that needs many seconds a round",
    }


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _measure(referee: Referee, module: str, case: Case, peers: Sequence[str] | None) -> Result:
    from bench.harness import machine

    libraries = [library for library in case.setups if library == OURS or peers is None or library in peers]
    result = referee.measure(module, case, libraries)
    if case.flops or case.bytes_moved:
        result.limit_seconds, result.limited_by = machine.least_time(case.flops, case.bytes_moved)
    return result


if __name__ == "__main__":
    sys.exit(main())
