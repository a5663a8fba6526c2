"""Whether a mismatch is onnxruntime's fault: its ReduceMax drops NaN, and its products of bytes saturate on AVX2.

pirkit's word alone is not enough, since a fault in its importer would be in the lowered model too. So onnx's reference
evaluator must take its side.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx.reference import ReferenceEvaluator

from pir import PirError, dtypes
from pir.dtypes import Array
from pirkit.check.bounds import Bounds
from pirkit.check.model import Model
from pirkit.check.onnx_file import OnnxFile
from pirkit.check.report import Doubt, Finding, Trial
from pirkit.check.session import RunError, as_tensors

_Arrays = Mapping[str, Array]

_BYTE_PRODUCTS = {"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "QGemm"}
_FEW_WEIGHTS = 1 << 22
_SLIGHT = 2e-5
"""Of an output's scale. onnxruntime's STFT loses some digits, which is no dispute about what the op means."""


class Arbitration:
    def __init__(
        self,
        finding: Finding,
        trial: Trial,
        models: tuple[Model, Model],
        feeds: tuple[_Arrays, _Arrays],
        results: tuple[_Arrays, _Arrays],
        bounds: Bounds,
    ) -> None:
        """Each pair has the source's first. The bounds have measured the source's noise."""
        self._finding, self._trial, self._bounds = finding, trial, bounds
        self._models, self._feeds, self._results = models, feeds, results
        self._wrong = [each.name for each in finding.outputs if not each.ok]

    def decide(self) -> Finding:
        (source, other), (expected, given) = self._models, self._results
        readings = [own for own in self._own_results() if own and not self._alike(expected, own)]
        for own in readings:
            if self._alike(own, given):
                return self._against_the_source(own)
        if not _is_worth_doubting(other, self._trial, self._finding):
            return self._finding
        other.close()  # or its weights would be held twice
        interpreted = _interpreted(other, self._feeds[1])
        if self._alike(expected, interpreted) and self._alike(expected, self._reference(1)):
            return self._excused(expected, interpreted, is_off_note(other))
        for own in readings:
            if self._alike(own, interpreted) and all(self._alike(own, self._reference(side)) for side in (0, 1)):
                return self._excused(own, interpreted, is_off_note(source), is_off_note(other))
        return self._finding

    def _own_results(self) -> Iterator[_Arrays]:
        """pirkit's for the source, if another runtime ran it: in float64, and as written."""
        source, expected = self._models[0], self._results[0]
        if source.in_onnxruntime and self._bounds.noise:
            precise = self._bounds.noise.precise()
            yield {name: dtypes.convert(precise[name], expected[name].dtype) for name in self._wrong if name in precise}
            if any(each.problem for each in self._finding.outputs):  # onnxruntime may not overflow where float16 does
                yield _interpreted(source, self._feeds[0])

    def _against_the_source(self, own: _Arrays) -> Finding:
        """pirkit's reading of the source gives what the other model gives."""
        source, (expected, given) = self._models[0], self._results
        if self._trial.is_hard and self._alike(
            finite := {x: _finite_or(expected[x], own[x]) for x in self._wrong}, given
        ):
            return self._excused(finite, given)  # the runtime has overflowed, which binds the other model to nothing
        reference = self._reference(0)
        if self._alike(reference, given):
            return self._excused(own, given, is_off_note(source))
        is_confirmed = self._alike(expected, reference)
        self._bounds.measure_runtime(source, self._feeds[0])
        if self._alike(expected, given):
            return self._excused(expected, given)
        if is_confirmed:
            return self._finding
        errors = [each.error for each in self._finding.outputs if not each.ok and not each.problem]
        if len(errors) == len(self._wrong) and all(error is not None and error < _SLIGHT for error in errors):
            note = f"onnxruntime rounds {source.name} coarsely, so pirkit's result in float64 was compared instead"
            return self._excused(own, given, note)
        finding = self._excused(own, given)
        what = f"what {source.name} gives for {self._trial.label}"
        if reference is None or not self._trial.is_hard:
            finding.doubts.append(Doubt("oracle", f"onnxruntime and pirkit disagree on {what}, and no third decides"))
        else:
            finding.notes.append(f"onnxruntime, onnx's reference evaluator and pirkit all disagree on {what}")
            finding.outputs = [
                replace(x, compared=0, drowned=1) if x.name in self._wrong else x for x in finding.outputs
            ]
        return finding

    def _alike(self, a: _Arrays | None, b: _Arrays | None) -> bool:
        if not a or not b:
            return False
        return all(x in a and x in b and self._bounds.difference(x, a[x], b[x]).ok for x in self._wrong)

    def _excused(self, a: _Arrays, b: _Arrays, *notes: str) -> Finding:
        outputs = [x if x.ok else self._bounds.difference(x.name, a[x.name], b[x.name]) for x in self._finding.outputs]
        return Finding(outputs, [*self._finding.notes, *notes])

    def _reference(self, side: int) -> _Arrays | None:
        """None if it lacks an op, and nothing if it fails on these inputs."""
        self._models[side].close()
        try:
            return in_reference_evaluator(self._models[side]).run(self._feeds[side])
        except PirError as error:
            return None if isinstance(error.__cause__, NotImplementedError) else {}


def _finite_or(x: Array, other: Array) -> Array:
    return np.where(np.isfinite(x), x, other) if x.dtype in dtypes.FLOATS and x.shape == other.shape else x


def is_off_note(model: Model) -> str:
    return (
        f"onnxruntime is the side that is off, on {model.name}: pirkit and onnx's reference evaluator agree on "
        "another result, which was compared instead"
    )


def is_beyond_the_standard(model: Model, feed: _Arrays, results: _Arrays) -> bool:
    """Whether onnxruntime alone has results of these shapes, as where it pools 1 pixel with a window of 2."""
    if _interpreted(model, feed):
        return False
    model.close()
    try:
        reference = in_reference_evaluator(model).run(feed)
    except PirError as error:
        return not isinstance(error.__cause__, NotImplementedError)
    return any(x.shape != reference.get(name, x).shape for name, x in results.items())


def _is_worth_doubting(model: Model, trial: Trial, finding: Finding) -> bool:
    """A large model is read a second time only where onnxruntime is known to err."""
    if not model.in_onnxruntime or not model.file:
        return False
    is_unusual = trial.is_hard or any(each.problem for each in finding.outputs)
    return (
        is_unusual or model.weight_count < _FEW_WEIGHTS or any(x.op_type in _BYTE_PRODUCTS for x in model.file.nodes())
    )


def _interpreted(model: Model, feed: _Arrays) -> _Arrays:
    try:
        return model.interpret(feed)
    except PirError:
        return {}


def in_reference_evaluator(model: Model) -> Model:
    assert model.file
    twin = copy.copy(model)
    twin.backend, twin.in_onnxruntime = _Reference(model.file), False
    return twin


class _Reference:
    name = "onnx's reference evaluator"

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._evaluator: ReferenceEvaluator | None = None

    def run(self, feed: _Arrays) -> dict[str, Array]:
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                self._evaluator = self._evaluator or ReferenceEvaluator(self._file.whole())
                outputs = self._evaluator.run(None, dict(feed))
        except Exception as error:  # it lacks many ops, and says so in many ways
            raise RunError(f"{self.name} fails: {error}") from error
        return as_tensors(dict(zip(self._evaluator.output_names, outputs, strict=True)))
