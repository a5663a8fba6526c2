"""The submodules for ops that have regions. Each takes all that its regions use from outside as further arguments.

Control flow is Python's in eager mode, and PyTorch's higher-order ops under an export or `torch.compile`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop_op
from torch.nn import Module

from pir.errors import UnsupportedError


def _separate(values: Sequence[Any]) -> tuple[Any, ...]:
    """A higher-order op refuses operands or results that share memory, or whose strides change."""
    return tuple(x.clone(memory_format=torch.contiguous_format) if isinstance(x, torch.Tensor) else x for x in values)


class Cond(Module):
    def __init__(self, if_true: Any, if_false: Any) -> None:
        super().__init__()
        self.if_true, self.if_false = if_true, if_false

    def forward(self, predicate: Any, *outer: Any) -> Any:
        if not torch.compiler.is_compiling():
            return (self.if_true if predicate else self.if_false)(*outer)
        return cond_op(
            predicate,
            lambda *xs: _separate(self.if_true(*xs)),
            lambda *xs: _separate(self.if_false(*xs)),
            _separate(outer),
        )


class While(Module):
    def __init__(self, test: Any, body: Any, carried: int, limit: int | None) -> None:
        super().__init__()
        self.test, self.body, self.carried, self.limit = test, body, carried, limit

    def forward(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            given, count = _separate(arguments), torch.zeros((), dtype=torch.int64)
            return while_loop_op(self._goes_on, self._step, (count, *given[: self.carried]), given[self.carried :])[1:]
        variables, outer, count = arguments[: self.carried], arguments[self.carried :], 0
        while count != self.limit and self.test(*variables, *outer)[0]:
            variables, count = self.body(*variables, *outer), count + 1
        return variables

    def _goes_on(self, count: Any, *arguments: Any) -> Any:
        (holds,) = self.test(*arguments)
        return holds.clone() if self.limit is None else holds & (count < self.limit)

    def _step(self, count: Any, *arguments: Any) -> Any:
        return count + 1, *_separate(self.body(*arguments))


class Scan(Module):
    def __init__(self, body: Any, carried: int, reverse: bool) -> None:
        super().__init__()
        self.body, self.carried, self.reverse = body, carried, reverse

    def forward(self, steps: Any, operands: Sequence[Any], empty_stacks: Sequence[Any], *outer: Any) -> Any:
        """`steps` has an element for each. `empty_stacks` are the results if there is none."""
        carry, xs = operands[: self.carried], operands[self.carried :]
        xs = [x.flip(0) for x in xs] if self.reverse else xs
        if torch.compiler.is_compiling():
            carry, stacks = self._traced(steps, carry, xs, outer)
        else:
            rows = []
            for _, *items in zip(range(len(steps)), *(x.unbind() for x in xs), strict=True):
                results = self.body(*carry, *items, *outer)
                carry = results[: self.carried]
                rows.append(results[self.carried :])
            stacks = [torch.stack(each) for each in zip(*rows, strict=True)] if rows else empty_stacks
        return *carry, *([y.flip(0) for y in stacks] if self.reverse else stacks)

    def _traced(self, steps: Any, carry: Sequence[Any], xs: Sequence[Any], outer: Sequence[Any]) -> Any:
        """PyTorch's scan needs a carry and a sequence, so it gets one more of each."""

        def step(state: Sequence[Any], items: Sequence[Any]) -> Any:
            results = _separate([state[0], *self.body(*state[1:], *items[1:], *outer)])
            return results[: len(state)], results[len(state) :]

        outer = _separate(outer)
        (_, *last), stacks = scan(step, _separate([torch.zeros(()), *carry]), _separate([steps, *xs]))
        return last, stacks


class CustomGradient(Module):
    """Gives the first `count` of `operands` back, and sends their gradient to the others."""

    def __init__(self, vjp: Any, count: int, refusal: str) -> None:
        super().__init__()
        self.vjp, self.count, self.refusal = vjp, count, refusal

    def forward(self, operands: Sequence[Any], *outer: Any) -> Any:
        if torch.compiler.is_exporting():  # an export keeps no backward, and would otherwise cut the gradient off
            return tuple(operands[: self.count])
        outputs = [y.detach() for y in operands[: self.count]]
        return _WithGradient.apply(self, outer, *outputs, *operands[self.count :])


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, module: CustomGradient, outer: Sequence[Any], *operands: Any) -> Any:
        results = tuple(y.clone() for y in operands[: module.count])
        context.module, context.outer = module, outer
        context.save_for_backward(*results, *operands[module.count :])
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        module, saved = context.module, context.saved_tensors
        if module.refusal:
            raise UnsupportedError(module.refusal)
        gradients = module.vjp(*cotangents, *saved, *context.outer)
        return None, None, *[None] * module.count, *(x if x.is_floating_point() else None for x in gradients)
