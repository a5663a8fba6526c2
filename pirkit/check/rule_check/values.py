"""Comparing an op's results with its reference's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pir import dtypes
from pir.dtypes import Array, DType
from pirkit.check.rule_check.call import Mismatch

_RELATIVE = {dtypes.FLOAT64: 1e-8, dtypes.FLOAT32: 2e-5, dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 1.6e-2}
_FLOAT64_NOISE = 1e-11


@dataclass(frozen=True)
class Tolerance:
    """How near a result must be to the reference's, given the op's inputs. None follows from the dtypes."""

    inputs: Sequence[Array]
    rtol: float | None
    atol: float | None

    def check(self, results: Sequence[Array], expected: Sequence[Array]) -> None:
        self.check_types(results, expected)
        for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            self.check_elements(result, wanted, f"result {position}")

    def check_types(self, results: Sequence[Array], expected: Sequence[Array]) -> None:
        if len(results) != len(expected):
            raise Mismatch(f"it has {len(results)} results, but the reference has {len(expected)}")
        for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            if result.shape != wanted.shape:
                raise Mismatch(f"result {position} has shape {result.shape}, but the reference's has {wanted.shape}")
            if not self._dtype_fits(result.dtype, wanted.dtype):
                raise Mismatch(f"result {position} has dtype {result.dtype}, but the reference's has {wanted.dtype}")

    def is_lax_for(self, expected: Sequence[Array]) -> bool:
        """Whether the default `atol` comes from inputs that are far larger than a result."""
        largest = [_magnitudes(wanted).max(initial=0) for wanted in expected if wanted.dtype in dtypes.FLOATS]
        return self.atol is None and any(0 < size < self._input_scale() / 10 for size in largest)

    def scaled_to(self, wanted: Array) -> Tolerance:
        """For the same call in float64, where rounding is small even beside a small result."""
        rtol, _ = self._tolerances(wanted.dtype, wanted)
        atol = rtol / 2 * _magnitudes(wanted).max(initial=0) + _FLOAT64_NOISE * self._largest_input()
        return Tolerance(self.inputs, rtol, float(atol))

    def _largest_input(self) -> float:
        return float(max((_magnitudes(array).max(initial=0) for array in self.inputs), default=1))

    def _input_scale(self) -> float:
        return min(self._largest_input(), 1)

    def _float_dtypes(self) -> set[DType]:
        return {array.dtype for array in self.inputs} & dtypes.FLOATS

    def _dtype_fits(self, given: DType, wanted: DType) -> bool:
        """A reference may compute in more precision than its inputs have."""
        if given == wanted:
            return True
        widened = wanted in dtypes.FLOATS and wanted.itemsize > given.itemsize
        return widened and given in (self._float_dtypes() or {dtypes.FLOAT32})

    def _tolerances(self, dtype: DType, wanted: Array) -> tuple[float, float]:
        rtol = atol = 0.0
        if dtype in dtypes.FLOATS:
            rtol = max(_RELATIVE[each] for each in {dtype, *self._float_dtypes()})
            # What cancels leaves an error of the size of its terms, not of its result.
            typical = np.median(_magnitudes(wanted)) if np.isfinite(wanted).any() else 0
            atol = rtol / 2 * max(float(typical), self._input_scale())
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol

    def check_elements(self, result: Array, wanted: Array, what: str) -> None:
        rtol, atol = self._tolerances(result.dtype, wanted.astype(np.float64))
        with np.errstate(all="ignore"):
            wanted = wanted.astype(result.dtype)  # what overflows the op's dtype is inf
            have, want = result.astype(np.float64), wanted.astype(np.float64)
            exact = result.dtype not in dtypes.FLOATS and not (rtol or atol)
            wrong = result != wanted if exact else ~np.isclose(have, want, rtol, atol, equal_nan=True)
            errors = np.where(wrong, np.nan_to_num(np.abs(have - want), nan=np.inf), -1)
        if wrong.any():
            worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
            alike = [f"x{i} = {x[worst]}" for i, x in enumerate(self.inputs) if x.shape == result.shape]
            raise Mismatch(
                f"the values of {what} differ from the reference in {wrong.sum()} of {wrong.size} elements "
                f"(rtol={rtol:.3g}, atol={atol:.3g})\n"
                f"  worst at {list(worst)}: got {result[worst]}, expected {wanted[worst]}"
                + (f", where {', '.join(alike)}" if alike else "")
            )


def _magnitudes(array: Array) -> Array:
    wide = np.abs(array.astype(np.float64))
    return np.asarray(wide[np.isfinite(wide)])
