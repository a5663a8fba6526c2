"""Comparing two models as wholes: trial after trial, until one shows a difference."""

from __future__ import annotations

import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pir import Program
from pir.dtypes import Array
from pir.errors import ArgumentError, UnsupportedError
from pirkit.check.arbitration import in_reference_evaluator, is_beyond_the_standard, is_off_note
from pirkit.check.divergence import first_divergence
from pirkit.check.draws import RUNS, draw_alike, judge_distribution
from pirkit.check.judge import Excuse, judge
from pirkit.check.model import INTERPRETER, Model
from pirkit.check.noise import COSTLY_ELEMENTS
from pirkit.check.parts import BackendFor, Lowering, NodeCheck, check_backend, shares_inner_names
from pirkit.check.report import Comparison, Doubt, Finding
from pirkit.check.request import Request
from pirkit.check.session import RunError, as_tensors
from pirkit.check.trials import Run, Trials
from pirkit.formats import save
from pirkit.formats.file_errors import PathLike, as_path

Runner = Callable[[Path, dict[str, Array]], Mapping[str, Any]]

_DRAWING_BUDGET = 1_500_000_000
_DRAWING_OVERHEAD = 200_000  # so that a tiny model, too, runs only some of its trials many times


class FunctionBackend:
    """The user's `runner(path, feed)`."""

    def __init__(self, runner: Runner, path: Path) -> None:
        self.name = getattr(runner, "__name__", "the runner").replace("<lambda>", "the runner")
        self._runner, self._path = runner, path

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            outputs = self._runner(self._path, {name: array.copy() for name, array in feed.items()})
        except Exception as error:
            raise RunError(f"{self.name} fails: {type(error).__name__}: {error}") from error
        if not isinstance(outputs, Mapping):
            raise RunError(
                f"{self.name} must return a mapping from output names to arrays, not {type(outputs).__name__}"
            )
        return as_tensors(outputs)


def compare_sources(
    a: Program | PathLike, b: Program | PathLike, request: Request, runner: Runner | None
) -> Comparison:
    for each in (a, b):
        if not isinstance(each, Program | str | bytes | os.PathLike):
            raise ArgumentError(f"compare takes Programs or the paths of models, but got a {type(each).__name__}")
    first, second = (each if isinstance(each, Program) else as_path(each) for each in (a, b))
    if runner is not None and not callable(runner):
        raise ArgumentError(f"runner must be a function of a path and a feed, but is a {type(runner).__name__}")
    with ExitStack() as stack:
        if runner and isinstance(second, Program):
            path = Path(stack.enter_context(TemporaryDirectory())) / "model.onnx"
            save(second, path)
            second = path
        return compare_files(first, second, request, backend_for=runner and partial(FunctionBackend, runner))


def compare_files(
    a: Program | Path,
    b: Program | Path,
    request: Request,
    constants: Mapping[str, Array] | None = None,
    program: Program | None = None,
    backend_for: BackendFor | None = None,
    lowering: Lowering | None = None,
    reduces: bool = False,
) -> Comparison:
    """Compare the wholes, and then the parts.

    `constants` binds inputs of `a`, and `program` is that of `a`, if it has been read already. With `reduces`, a report
    of a difference has a failing part even if the models share no inner name.
    """
    try:
        source = Model(a, program=program, constants=constants, ranks=request.ranks, name="the first program")
        source.close()
        if source.is_large:
            gc.collect()  # the programs that a lowering has left behind hold the weights
        backend = backend_for(b) if backend_for and isinstance(b, Path) else None
        other = Model(b, backend=backend, name="the second program")
        other.constants = {
            name: x for name, x in source.constants.items() if other.file and name in other.optional_inputs
        }
        if lowering:
            lowering.restore_names(other)
        has_names = shares_inner_names(source, other)
    except UnsupportedError as error:
        return Comparison("nothing", "nothing", doubts=[_unrunnable(error)])
    nodes = NodeCheck(source, other, request, lowering)
    nodes_agree = nodes.all_agree if has_names and not backend and request.tolerance is None else None
    report = compare_models(source, other, request, not has_names, nodes_agree)
    has_differed = report.verdict == "differ"
    if backend_for and (not has_differed or check_backend(source, other, backend_for, request, report)):
        return report
    is_open = bool(lowering or nodes.has_run or (has_names and report.doubts))
    if (has_names or reduces) if has_differed else is_open:
        nodes.add_to(report)
    return report


def compare_models(
    source: Model, other: Model, request: Request, locates: bool = True, nodes_agree: Excuse | None = None
) -> Comparison:
    """With `locates`, a difference is traced to the first node that shows it.

    `nodes_agree` is asked about a trial whose outputs differ, if few runs or none can measure the source's noise.
    """
    report = Comparison(source.runner, other.runner)
    try:
        if missing := [name for name in other.inputs if name not in source.inputs and name not in source.constants]:
            raise ArgumentError(f"{other.name} has the input {missing[0]!r}, which {source.name} lacks")
        _Search(source, other, request, report, nodes_agree).run(locates)
    except UnsupportedError as error:
        report.doubts.append(_unrunnable(error))
    except RunError as error:
        if request.inputs:
            raise
        report.doubts.append(_unrunnable(error))
    finally:
        source.close()
        other.close()
    report.notes = list(dict.fromkeys(source.notes + other.notes + report.notes))
    report.oracle = INTERPRETER if source.runner == INTERPRETER else report.oracle
    return report


def _unrunnable(error: Exception) -> Doubt:
    return Doubt("unrunnable", " ".join(str(error).split()))


class _Search:
    def __init__(
        self, source: Model, other: Model, request: Request, report: Comparison, nodes_agree: Excuse | None
    ) -> None:
        self._source, self._other, self._request, self._report = source, other, request, report
        self._nodes_agree = nodes_agree
        self._keyed = source
        """The source, such that a key decides its random numbers."""
        if source.draws_freely and not other.draws_freely and (prog := source.readable_program()):
            self._keyed = Model(prog, name=source.name)
            self._keyed.constants, report.oracle = source.constants, INTERPRETER
        self._by_distribution = source.is_random and (self._keyed.draws_freely or other.draws_freely)
        self._drawn = self._tame = 0
        self._hidden: list[str] = []
        self._shown: Counter[str] = Counter()
        self._drowned: Counter[str] = Counter()

    def run(self, locates: bool) -> None:
        report = self._report
        trials = Trials(self._source, self._other, self._request, report.coverage)
        runs: Iterable[Run] = trials
        if self._source.is_large or self._other.is_large:  # hold one session at a time
            self._other.close()
            runs = list(trials)
            self._source.close()
        for run in runs:
            finding = self._judged(run)
            if reason := self._why_no_fair_test(run, finding, trials):
                report.coverage.skip(run.trial.label, reason, {str(symbol): size for symbol, size in run.sizes.items()})
            elif not self._take(run, finding):
                report.coverage.trials = [trial.label for trial in report.trials]  # the source may have run ahead
                if locates and not finding.has_failed:
                    self._locate(run)
                return
        if self._hidden:
            report.notes.append(
                f"the source's noise hid most of an output on: {'; '.join(dict.fromkeys(self._hidden))}"
            )
        for name, rows in report.coverage.tables.items():
            if (unchecked := int(rows.open.sum())) and name not in self._request.ranges:
                report.notes.append(f"{unchecked} rows that {name} may select were too many to try")
        report.notes += trials.notes()
        report.doubts += trials.doubts()
        report.doubts += filter(None, (self._doubt_about(output.name) for output in report.outputs))

    def _judged(self, run: Run) -> Finding:
        source, other, request = self._source, self._other, self._request
        if not self._by_distribution:
            expected = run.expected if self._keyed is source else None
            is_hard_to_measure = run.work > COSTLY_ELEMENTS or source.readable_program() is None
            excuse = self._nodes_agree if is_hard_to_measure else None
            finding = judge(
                self._keyed,
                other,
                run.trial,
                expected,
                tolerance=request.tolerance,
                narrowed=request.narrowed,
                excuse=excuse,
            )
            if finding.ok and self._keyed is not source:
                return self._confirmed(run, finding)
            if finding.ok or finding.has_failed or not source.is_random or draw_alike(self._keyed, other, run.trial):
                return finding
            self._by_distribution = True
        self._report.oracle, is_affordable = source.runner, self._can_draw(run)
        finding = judge_distribution(source, other, run.trial, request.tolerance, is_affordable)
        if self._drawn and not is_affordable and not run.takes_a_new_branch:  # other trials have judged the same nodes
            finding.doubts = [doubt for doubt in finding.doubts if doubt.kind != "random"]
            finding.notes.append("only the first trials compared the outputs that are random")
        return finding

    def _confirmed(self, run: Run, finding: Finding) -> Finding:
        """pirkit has run both sides, so the source's own runtime is asked about the distribution, once."""
        finding.notes.append(f"the source draws random numbers, so {INTERPRETER} ran it, and both models got the same")
        assert self._source.file
        has_seeds = any(each.name == "seed" for node in self._source.file.nodes() for each in node.attribute)
        if self._report.trials or has_seeds or not self._can_draw(run):
            return finding
        drawn = judge_distribution(self._source, self._other, run.trial, self._request.tolerance)
        if drawn.ok:
            return finding
        with suppress(RunError):  # onnxruntime's Bernoulli gives 1 with a chance of 1 - p
            if judge_distribution(in_reference_evaluator(self._source), self._other, run.trial).ok:
                finding.notes.append(is_off_note(self._source))
                return finding
        self._by_distribution, self._report.oracle = True, self._source.runner
        return drawn

    def _can_draw(self, run: Run) -> bool:
        cost = 2 * RUNS * (run.work + _DRAWING_OVERHEAD)
        if cost + self._drawn * (not run.takes_a_new_branch) > _DRAWING_BUDGET:
            return False
        self._drawn += cost
        return True

    def _why_no_fair_test(self, run: Run, finding: Finding, trials: Trials) -> str | None:
        """At generated sizes for which pirkit's reading does not hold, a difference may be no fault of the other."""
        source, other = self._source, self._other
        if finding.ok or not self._report.trials or self._request.inputs or trials.chooser.fits(run.sizes):
            return None
        if finding.has_failed and other.is_written_by_pirkit and trials.chooser.breaks_an_assumption(run.sizes):
            return f"{other.name} refuses sizes that pirkit assumed away"
        if source.in_onnxruntime and is_beyond_the_standard(source, run.trial.feed, run.expected):
            return "only onnxruntime takes these sizes, not pirkit or onnx's reference evaluator"
        return None

    def _take(self, run: Run, finding: Finding) -> bool:
        """Add a trial to the report, and say whether to go on."""
        report = self._report
        report.trials.append(run.trial)
        report.notes += finding.notes
        report.doubts += finding.doubts
        self._shown.update(each.name for each in finding.outputs if each.compared > each.drowned)
        if drowned := [each.name for each in finding.outputs if 0 < each.drowned >= each.compared]:
            self._drowned.update(() if run.trial.is_hard else drowned)
            self._hidden.append(run.trial.label)
        self._tame += not run.trial.is_hard
        if not finding.ok or report.trial is None:
            report.trial, report.outputs = run.trial, finding.outputs
        elif not run.trial.is_hard:
            latest = {each.name: each for each in finding.outputs}
            pairs = ((each, latest.get(each.name, each)) for each in report.outputs)
            report.outputs = [max(pair, key=lambda each: each.error or 0) for pair in pairs]
        # An output that the model's own types leave empty has been compared in full.
        is_fixed = not run.trial.feed or any(each.size == 0 for each in self._source.inputs.values())
        self._shown.update(name for name, x in run.expected.items() if not x.size and (is_fixed or self._is_void(name)))
        return finding.ok

    def _is_void(self, name: str) -> bool:
        prog = self._source.readable_program()
        return bool(prog and name in prog.outputs and prog.outputs[name].type.size == 0)

    def _doubt_about(self, name: str) -> Doubt | None:
        shown, drowned = self._shown[name], self._drowned[name]
        if 2 * drowned > self._tame:
            reason = (
                f"in {drowned} of {self._tame} ordinary trials, one rounding in the source moves {name} by its size"
            )
            return Doubt("noise", f"{reason}, so that a fault could hide")
        if shown or any(doubt.kind == "random" for doubt in self._report.doubts):
            return None
        return Doubt("blank", f"{name} was empty or NaN in every trial; give telling inputs with --input or --range")

    def _locate(self, run: Run) -> None:
        if self._by_distribution or self._other.backend:
            return
        request, report = self._request, self._report
        report.divergence = first_divergence(self._keyed, self._other, run.trial, request.tolerance, request.narrowed)
        report.notes += [] if report.divergence else ["no inner value that the models are known to share differs"]
