"""Arrays that another library has been given for tensors, and that it, or a view that it made, still holds.

In NumPy the two would be one memory, so a write to either is repeated on the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from pir import Tensor, ops
from pir.dtypes import Array


@dataclass
class _Loan:
    tensor: Tensor
    array: weakref.ref[Array]
    content: bytes
    version: int
    """`content` and `version` are the array's and the tensor's when they last agreed."""


class Loans:
    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def add(self, tensor: Tensor, array: Array) -> None:
        self._loans.append(_Loan(tensor, weakref.ref(array), array.tobytes(), tensor.inplace_version))

    def update_arrays(self, data: Callable[[Tensor], Array]) -> None:
        for loan, array in self._open():
            if loan.version != loan.tensor.inplace_version:
                array[...] = data(loan.tensor)
                loan.content, loan.version = array.tobytes(), loan.tensor.inplace_version

    def update_tensors(self) -> None:
        # Copied first, since the write to one tensor updates the arrays of its views.
        written = [(loan, array, array.copy()) for loan, array in self._open() if array.tobytes() != loan.content]
        for loan, array, content in written:
            array[...] = content
            loan.content, loan.version = content.tobytes(), loan.tensor.inplace_version + 1
            loan.tensor[...] = ops.constant(content)

    def _open(self) -> list[tuple[_Loan, Array]]:
        found = [(loan, array) for loan in self._loans if (array := loan.array()) is not None]
        self._loans = [loan for loan, _ in found]
        return found
