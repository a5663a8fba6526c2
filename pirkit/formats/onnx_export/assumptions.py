"""Making a file fail at the sizes at which it would compute something other than its source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pir import Operation, dims
from pir.errors import Location
from pir.requirement import Requirement
from pirkit.formats.onnx_export.forms import ASSERTION, GATE, SIZE_TYPE
from pirkit.formats.onnx_export.graph import Term

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.translation import Translator


def guarded(translator: Translator, results: Sequence[Term], assumptions: Sequence[Operation]) -> list[Term]:
    """A block's results, each made to depend on the checks of its assumptions, so that no runtime skips those."""
    checked = set()
    passed: Term | None = None
    for op in assumptions:
        assumption = Requirement(**op.attributes)
        violation = dims.total(dims.dim_max(-translator.dim(margin), 0) for margin in assumption.margins)
        if violation != 0 and violation not in checked:
            checked.add(violation)
            translator.builder.location = Location(op.location.source or assumption.message, op.location.rules)
            one = translator.apply(ASSERTION, [], SIZE_TYPE, violation=violation)
            _explain(one, assumption)
            passed = one if passed is None else translator.apply(GATE, [passed, one], SIZE_TYPE)
    if passed is None:
        return list(results)
    return [translator.apply(GATE, [translator.spelt_out(term), passed], term.type) for term in results]


def _explain(one: Term, assumption: Requirement) -> None:
    """A runtime's error names the node that failed; where the target cannot have that node, lowering says why."""
    node = one.wire.node
    assert node is not None
    node.name = f"assumption: {assumption.message}"
    if node.gap:
        symbols = sorted(dims.symbols(assumption.left) | dims.symbols(assumption.right), key=str)
        flags = ",".join(f"{symbol.name}=SIZE" for symbol in symbols if not dims.is_fresh(symbol))
        hint = f"the file must fail where this does not hold: {assumption.message}"
        node.gap = node.gap._replace(hint=hint + (f"; or settle that with --shape {flags}" if flags else ""))
