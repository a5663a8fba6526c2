"""op_check of a Rewrite: the program of its pattern, before and after, held to what its class promises."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from pir import PirError, Program, Tensor, dtypes, interpret, verify
from pir.attributes import frozen
from pir.composite import COMPOSITE_TABLE
from pir.dtypes import Array
from pir.ops import broadcast_together
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import ByName, Editor, Matcher, Pattern, Rewrite, RewriteSet
from pir.tensor import emit
from pirkit.check.rule_check.call import Call, Mismatch
from pirkit.check.rule_check.values import Tolerance

_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)
_ROUNDINGS = 8
"""How many units in the last place an approximation may add to its bound."""


def check_rewrite(
    rewrite: Rewrite, arrays: Sequence[Any], attributes: Mapping[str, Any], rtol: float | None, atol: float | None
) -> None:
    for matcher in rewrite.matchers:
        call = Call(_original(matcher), arrays, attributes)
        call.name = rewrite.name
        stage = "on the sample"
        try:
            before, after = call.program(), call.program()
            _apply_once(rewrite, after)
            _compare(rewrite, _results(after, call), _results(before, call), Tolerance(call.arrays, rtol, atol))
            for planted, other in () if rewrite.error_bound else _special_calls(call):
                stage = f"with the first element of {planted}"
                _compare_special(rewrite, before, after, other)
        except PirError as error:
            problem = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
            message = f"op_check: the {rewrite.exactness} rewrite {call} failed {stage}:\n  {problem}"
            raise Mismatch(message) from None if isinstance(error, Mismatch) else error


def _original(matcher: Matcher) -> Callable[..., Any]:
    """The function that builds what `matcher` matches."""
    if isinstance(matcher, Pattern):
        return matcher.function
    assert isinstance(matcher, ByName)
    name = matcher.name
    if name in COMPOSITE_TABLE:
        return COMPOSITE_TABLE[name].emitter()

    def primitive(*operands: Tensor, **attributes: Any) -> Tensor:
        fitted = broadcast_together(*operands, name=name) if PRIMITIVE_TABLE[name].scalar else operands
        return emit(name, *fitted, **frozen(attributes))

    return primitive


def _apply_once(rewrite: Rewrite, prog: Program) -> None:
    root = prog.outputs["y0"].op
    replacement = root and RewriteSet([rewrite]).first(root)
    if not replacement:
        raise Mismatch("it does not apply to these operands, so nothing was checked")
    Editor().apply(replacement)
    verify(prog)


def _results(prog: Program, call: Call) -> list[Array]:
    prog.seed = 0
    return list(interpret(prog, call.feed).values())


def _compare(rewrite: Rewrite, results: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance) -> None:
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if rewrite.exactness == "bitwise":
            same = (result != result) & (wanted != wanted) | (_bits(result) == _bits(wanted))
            _expect(same, result, wanted, f"result {position} differs in its bits")
        else:
            allowed = _with_bound(tolerance, rewrite.error_bound, wanted) if rewrite.error_bound else tolerance
            allowed.check_elements(result, wanted, f"result {position}")


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _with_bound(given: Tolerance, bound: float, wanted: Array) -> Tolerance:
    """The usual tolerance would hide an error many times a small bound."""
    rounding = _ROUNDINGS * float(ml_dtypes.finfo(wanted.dtype).eps) if wanted.dtype in dtypes.FLOATS else 0.0
    scale = min(float(np.nan_to_num(np.abs(wanted.astype(np.float64))).max(initial=0)), 1.0)
    rtol = rounding if given.rtol is None else given.rtol
    return Tolerance(given.inputs, rtol, bound + (rounding * scale if given.atol is None else given.atol))


def _huge(array: Array) -> float:
    """Its square overflows, but a small multiple does not."""
    return float(array.dtype.type(float(ml_dtypes.finfo(array.dtype).max) ** 0.75))


def _starts_huge(array: Array) -> bool:
    return array.dtype in dtypes.FLOATS and array.size > 0 and abs(float(array.flat[0])) == _huge(array)


def _special_calls(call: Call) -> Iterator[tuple[str, Call]]:
    """NaN, inf, zero or a huge number in each operand, then inf or zero in each pair of them."""
    floats = [i for i, array in enumerate(call.arrays) if array.dtype in dtypes.FLOATS and array.size]
    plans: list[dict[int, float]] = []
    for i in floats:
        huge = _huge(call.arrays[i])
        plans += [{i: number} for number in (*_SPECIAL, huge, -huge)]
    for i, j in itertools.combinations(floats, 2):
        plans += [{i: a, j: b} for a, b in itertools.product(_SPECIAL[1:], repeat=2)]
    for plan in plans:
        arrays = [array.copy() for array in call.arrays]
        for i, number in plan.items():
            arrays[i].flat[0] = number
        yield " and ".join(f"x{i} = {number:g}" for i, number in plan.items()), call.with_arrays(arrays)


def _compare_special(rewrite: Rewrite, before: Program, after: Program, call: Call) -> None:
    try:
        expected = _results(before, call)
    except PirError:
        return  # outside the op's domain
    results = _results(after, call)
    if rewrite.exactness == "bitwise":
        return _compare(rewrite, results, expected, Tolerance(call.arrays, None, None))
    # An identity may avoid an overflow, and with it the NaN that inf - inf or inf / inf would give.
    may_overflow = all(np.isfinite(x).all() for x in call.arrays) and any(map(_starts_huge, call.arrays))
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        is_finite, was_finite = np.isfinite(result), np.isfinite(wanted)
        same = (is_finite == was_finite) | (may_overflow & is_finite)
        _expect(same, result, wanted, f"result {position} is not finite in the same places")


def _expect(same: Array, result: Array, wanted: Array, problem: str) -> None:
    if not same.all():
        first = tuple(map(int, np.unravel_index(np.argmin(same), same.shape)))
        raise Mismatch(f"{problem}: at {list(first)} it is {result[first]}, but was {wanted[first]}")
