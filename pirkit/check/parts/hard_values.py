"""Values that a node does not get in the trials, but on which what replaced it must agree with it too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pirkit.check.noise import Arrays
from pirkit.check.parts.pair_models import PairModels
from pirkit.check.parts.pairing import Pair, Pairing
from pirkit.check.report import Trial
from pirkit.check.values import HARD_STYLES, real_values, whole_values

# In lower case, so that one set has ONNX's ops and pirkit's primitives.
_TAKE_ANY_INTEGERS = frozenset(
    "abs add and bitwiseand bitwisenot bitwiseor bitwisexor broadcast clip constant div eq equal floordiv greater "  # noqa: SIM905
    "greaterorequal identity le less lessorequal lt max maximum min minimum mod mul ne neg not or relu select sign sub "
    "where xor".split()
)
_DIVIDE = frozenset({"div", "floordiv", "mod"})
_FIND_SIZES_IN_VALUES = frozenset({"range", "loop", "while", "read_dim"})
_ENOUGH_ELEMENTS, _MOST_ROUNDS = 24, 4
_FEW_STYLES = 3


def hard_trials(pairing: Pairing, pair: Pair, models: PairModels, outputs: Mapping[str, Array]) -> Iterator[Trial]:
    """For a closed pair. `outputs` are its results in the source."""
    op_types = frozenset(op_type.lower() for op_type in pairing.source.op_types(pair.source))
    if op_types & _FIND_SIZES_IN_VALUES or ("cast" in op_types and len(pair.source.nodes) > 1):
        return
    arrays = _varied(pairing, pair, models, outputs, takes_integers=op_types <= _TAKE_ANY_INTEGERS)
    if not (count := max((array.size for array in arrays.values()), default=0)):
        return
    constants = (*models.source.constants.values(), *models.other.constants.values())
    thresholds = [float(x.flat[0]) for x in constants if x.size == 1 and abs(float(x.flat[0])) < 1e9]
    is_rewritten = pairing.source.op_types(pair.source) != pairing.other.op_types(pair.other)
    styles = (*HARD_STYLES, "ordinary") if is_rewritten else HARD_STYLES[:_FEW_STYLES]
    rng = np.random.default_rng(0)
    for style in styles * min(math.ceil(_ENOUGH_ELEMENTS / count), _MOST_ROUNDS):
        feed = dict(models.feed)
        for name, x in arrays.items():
            draw = real_values if x.dtype in dtypes.FLOATS else whole_values
            feed[name] = draw(rng, style, x.shape, x.dtype, thresholds)
            if x.dtype in dtypes.INTEGERS and op_types & _DIVIDE:
                feed[name] = np.where(feed[name] == 0, x.dtype.type(1), feed[name])
        yield Trial(f"{style} values at its inputs", feed, is_hard=True)


def _varied(
    pairing: Pairing, pair: Pair, models: PairModels, outputs: Mapping[str, Array], takes_integers: bool
) -> Arrays:
    """The inputs that are data. Others, such as a scale, a variance or an index, may have a narrow domain."""
    first_operands = {name for position in pair.source.nodes for name in pairing.source.nodes[position].reads[:1]}
    shapes = {array.shape for array in outputs.values()}
    found = {}
    for name in sorted(pairing.source.read_by(pair.source) & pairing.varying):
        x = models.feed[own := models.names[name]]
        is_data = name in first_operands or (x.shape in shapes and x.ndim > 0)
        is_narrowed = models.other.model.inputs[own].dtype != x.dtype  # only the trials tell what is within its reach
        if is_data if x.dtype in dtypes.FLOATS else takes_integers and not is_narrowed and x.dtype in dtypes.ALL:
            found[own] = x
    return found
