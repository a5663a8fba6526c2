"""Whether a mismatch is onnxruntime's fault: its ReduceMax drops NaN, and its products of bytes saturate on AVX2.

pirkit's word alone is not enough, since a fault in its importer would be in the lowered model too. So onnx's reference
evaluator must take its side.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping

import numpy as np
from onnx.reference import ReferenceEvaluator

from pir import PirError, dtypes
from pir.dtypes import Array
from pirkit.check.differences import Difference
from pirkit.check.model import Model
from pirkit.check.onnx_file import OnnxFile
from pirkit.check.report import Doubt, Finding, Trial
from pirkit.check.session import RunError, as_tensors

_Arrays = Mapping[str, Array]

_BYTE_PRODUCTS = {"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "QGemm"}
_FEW_WEIGHTS = 1 << 22


def arbitrated(
    finding: Finding,
    trial: Trial,
    models: tuple[Model, Model],
    feeds: tuple[_Arrays, _Arrays],
    results: tuple[_Arrays, _Arrays, _Arrays],
    difference: Callable[[str, Array, Array], Difference],
) -> Finding:
    """`results` are the source's, the other model's, and the source's in float64 on the interpreter."""
    (source, other), (expected, given, precise) = models, results
    wrong = [each.name for each in finding.outputs if not each.ok]

    def alike(a: _Arrays | None, b: _Arrays | None) -> bool:
        return bool(
            a and b and all(name in a and name in b and difference(name, a[name], b[name]).ok for name in wrong)
        )

    def excused(a: _Arrays, b: _Arrays, notes: list[str], doubts: list[Doubt]) -> Finding:
        outputs = [each if each.ok else difference(each.name, a[each.name], b[each.name]) for each in finding.outputs]
        return Finding(outputs, finding.notes + notes, doubts)

    own = {name: dtypes.convert(x, expected[name].dtype) for name, x in precise.items() if name in wrong}
    is_doubted = source.in_onnxruntime and bool(own) and not alike(own, expected)
    if is_doubted and alike(own, given):
        reference = _reference(source, feeds[0])
        if alike(reference, given):
            return excused(own, given, [is_off_note(source)], [])
        if alike(expected, reference):
            return finding
        reason = f"onnxruntime and pirkit disagree on what {source.name} gives for {trial.label}, and no third decides"
        return excused(own, given, [], [Doubt("oracle", reason)])
    if not _is_worth_doubting(other, trial, finding):
        return finding
    interpreted = _interpreted(other, feeds[1])
    if interpreted and alike(expected, interpreted) and alike(expected, _reference(other, feeds[1])):
        return excused(expected, interpreted, [is_off_note(other)], [])
    if is_doubted and interpreted and alike(own, interpreted):
        references = (_reference(model, feed) for model, feed in zip(models, feeds, strict=True))
        if all(alike(own, reference) for reference in references):
            return excused(own, interpreted, [is_off_note(source), is_off_note(other)], [])
    return finding


def is_off_note(model: Model) -> str:
    return (
        f"onnxruntime is the side that is off, on {model.name}: pirkit and onnx's reference evaluator agree on "
        "another result, which was compared instead"
    )


def _is_worth_doubting(model: Model, trial: Trial, finding: Finding) -> bool:
    """A large model is read a second time only where onnxruntime is known to err."""
    if not model.in_onnxruntime or not model.file:
        return False
    is_unusual = trial.is_hard or any(each.problem for each in finding.outputs)
    return (
        is_unusual or model.weight_count < _FEW_WEIGHTS or any(x.op_type in _BYTE_PRODUCTS for x in model.file.nodes())
    )


def _interpreted(model: Model, feed: _Arrays) -> _Arrays | None:
    try:
        return model.interpret(feed)
    except PirError:
        return None


def _reference(model: Model, feed: _Arrays) -> _Arrays | None:
    model.close()
    try:
        return in_reference_evaluator(model).run(feed)
    except PirError:
        return None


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
            raise RunError(f"{self.name} fails: {error}") from None
        return as_tensors(dict(zip(self._evaluator.output_names, outputs, strict=True)))
