"""Optimisers. Each appends the gradient and the update as ordinary ops, so a whole step compiles into one program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from passes.autodiff import gradients
from passes.autodiff.versions import versions_read
from pir import Program, Tensor, Value, dtypes, scope
from pir.dtypes import DType
from pir.errors import ArgumentError, DTypeError, ShapeError, TraceError, did_you_mean
from pir.ops import as_tensor, constant, sqrt, stop_gradient
from pir.ops.operands import located
from pir.tensor import current_host, history

__all__ = ["adamw", "sgd"]


def sgd(
    loss: Tensor,
    params: Iterable[Tensor | Value | str],
    lr: float | Tensor,
    momentum: float = 0.0,
    *,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> None:
    """Make each run a step of gradient descent, as `torch.optim.SGD` computes it.

    `lr` may be a 0-d tensor. With momentum, each parameter gets a buffer named "<its name>.momentum".
    Parameters that are frozen, or that the loss does not depend on, stay as they are.
    """
    momentum, weight_decay = _setting(momentum, "sgd: momentum"), _setting(weight_decay, "sgd: weight_decay")
    if nesterov and not momentum:
        raise located(ArgumentError("sgd: nesterov needs a momentum above 0"))
    step = _Step("sgd", loss, params, lr, ["momentum"] if momentum else [])
    for parameter in step.parameters:
        weight, direction = parameter.weight, parameter.gradient
        if weight_decay:
            direction = direction + weight_decay * weight
        if momentum:
            velocity = step.state(parameter, "momentum", lambda old, new: momentum * old + new, direction)
            direction = direction + momentum * velocity if nesterov else velocity
        step.assign(parameter, weight - step.lr.astype(weight.dtype) * direction)


def adamw(
    loss: Tensor,
    params: Iterable[Tensor | Value | str],
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> None:
    """Make each run a step of Adam with decoupled weight decay, as `torch.optim.AdamW` computes it.

    `lr` may be a 0-d tensor. Each parameter gets buffers named "<its name>.exp_avg" and "<its name>.exp_avg_sq",
    and the first one's "<its name>.step" counts the steps; under `to_static` each has its own. Parameters that are
    frozen, or that the loss does not depend on, stay as they are.
    """
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise located(ArgumentError(f"adamw: betas must be a pair of numbers, but is {betas!r}"))
    first, second = (_setting(beta, f"adamw: betas[{place}]", below=1) for place, beta in enumerate(betas))
    eps, weight_decay = _setting(eps, "adamw: eps"), _setting(weight_decay, "adamw: weight_decay")
    step = _Step("adamw", loss, params, lr, ["exp_avg", "exp_avg_sq", "step"])
    factors: tuple[Tensor, ...] = ()
    for parameter in step.parameters:
        # A captured function keeps its counts while parameters are frozen and thawed, so there they can differ.
        if not factors or current_host.get():
            count = step.program.buffer(f"{parameter.name}.step", np.zeros((), np.int64))
            count += 1
            time = count.astype(dtypes.FLOAT64)  # in float32, 1 - 0.999 would keep four digits
            factors = 1 - step.lr * weight_decay, step.lr / (1 - first**time), 1 / sqrt(1 - second**time)
        gradient = parameter.gradient
        decay, rate, correction = (factor.astype(gradient.dtype) for factor in factors)
        mean = step.state(parameter, "exp_avg", lambda old, g: old + (g - old) * (1 - first), gradient)
        square = step.state(parameter, "exp_avg_sq", lambda old, g: old * second + (1 - second) * g * g, gradient)
        step.assign(parameter, parameter.weight * decay - rate * mean / (sqrt(square) * correction + eps))


class _Parameter(NamedTuple):
    """The weight and its gradient are in the precision of the update, which is float32 at least."""

    name: str
    weight: Tensor
    gradient: Tensor


class _Step:
    """What optimisers share. It checks everything before it edits the program."""

    def __init__(self, optimiser: str, loss: Any, params: Any, lr: Any, slots: Sequence[str]) -> None:
        self._optimiser = optimiser
        block = scope.current_scope().block
        if block.program is None or block is not block.program.entry:
            raise located(TraceError(f"{optimiser} cannot be called inside a rule, a branch or a loop"))
        self.program: Program = block.program
        if not isinstance(loss, Tensor | Value) or loss.type.size != 1:
            raise located(ShapeError(f"{optimiser}: the loss must be a tensor of one element, but is {loss!r}"))
        present = self._trainable(params)
        taken = {*self.program.inputs, *self.program.parameters, *self.program.buffers}
        if clash := next((f"{name}.{slot}" for name in present for slot in slots if f"{name}.{slot}" in taken), None):
            raise located(ArgumentError(f"{optimiser}: the program already has {clash!r}; is it optimised twice?"))
        with scope.all_or_nothing():
            self.lr = self._learning_rate(lr)
            self.parameters = self._with_gradients(loss, present)

    def state(self, parameter: _Parameter, slot: str, rule: Callable[[Tensor, Tensor], Tensor], new: Tensor) -> Tensor:
        """Declare a buffer of zeros that becomes `rule(itself, new)` at each run, and give that."""
        zeros = np.zeros(parameter.weight.shape, parameter.weight.dtype)
        buffer = self.program.buffer(f"{parameter.name}.{slot}", zeros)
        self.program.update(buffer, updated := rule(buffer, new))
        return updated

    def assign(self, parameter: _Parameter, new: Tensor) -> None:
        """A write to the parameter, which no later gradient passes through, unless it starts from `updates`."""
        handle = self.program.state_handle(parameter.name)
        new = new.astype(handle.dtype)
        handle._write(stop_gradient(new).value)
        self.program.update(handle, new)

    def _learning_rate(self, lr: Any) -> Tensor:
        if not isinstance(lr, Tensor | Value):
            return constant(_setting(lr, f"{self._optimiser}: lr"), dtypes.FLOAT64)
        if lr.type.size != 1:
            raise located(ShapeError(f"{self._optimiser}: lr must have one element, but is {lr.type}"))
        return stop_gradient(as_tensor(lr).reshape(())).astype(dtypes.FLOAT64)

    def _trainable(self, params: Any) -> dict[str, Value]:
        """The name and the present value of each parameter that is not frozen."""
        declared, updates = self.program.parameters, self.program.updates
        names = {value: name for name, value in declared.items()}
        if isinstance(params, Mapping):
            params = params.values()
        present = {}
        for item in params if isinstance(params, Iterable) and not isinstance(params, Tensor | str) else [params]:
            if isinstance(item, str) and item not in declared:
                raise located(
                    ArgumentError(f"{self._optimiser}: no parameter is {item!r}{did_you_mean(item, declared)}")
                )
            given = declared[item] if isinstance(item, str) else item
            value = given.value if isinstance(given, Tensor) else given
            origin = getattr(given._on_write, "declared", value) if isinstance(given, Tensor) else value
            if not isinstance(origin, Value) or origin not in names:
                raise located(ArgumentError(f"{self._optimiser}: {item!r} is no parameter of the open program"))
            name = names[origin]
            if name in self.program.frozen:
                continue
            if value.dtype not in dtypes.FLOATS:
                raise located(DTypeError(f"{self._optimiser}: {name!r} is {value.type}, so cannot be trained"))
            present[name] = value if isinstance(given, Tensor) else updates.get(name, value)
        return present

    def _values_read(self, loss: Tensor | Value, present: Mapping[str, Value]) -> dict[str, Value]:
        """Where to take each gradient: at the present value, or where the run or the last step left the parameter.

        Only if the loss depends on none of those, at what else was written to it.
        """
        declared, ys = self.program.parameters, [as_tensor(loss).value]
        pasts = {name: history(self.program.state_handle(name)) for name in present}
        steps = {name: [x for x in past if x.op and x.op.name == "stop_gradient"] for name, past in pasts.items()}
        starts = [[value, declared[name], *steps[name]] for name, value in present.items()]
        found = dict(zip(present, versions_read(ys, starts), strict=True))
        unread = [name for name, read in found.items() if not read and len(pasts[name]) > 1]
        found.update(zip(unread, versions_read(ys, [pasts[name] for name in unread]), strict=True))
        for name, read in found.items():
            if len(read) > 1:
                raise located(
                    ArgumentError(
                        f"{self._optimiser}: the loss reads {name!r} both before and after a write to it, so it has "
                        "no one gradient; write to it before its first use, or after its last"
                    )
                )
        return {name: read[0] for name, read in found.items() if read}

    def _with_gradients(self, loss: Any, present: Mapping[str, Value]) -> list[_Parameter]:
        declared, updates = self.program.parameters, self.program.updates
        read = self._values_read(loss, present)
        parameters = []
        for name, gradient in zip(read, gradients(loss, list(read.values())), strict=True):
            if gradient is not None:
                wide: DType = dtypes.promote(gradient.dtype, dtypes.FLOAT32)
                weight = Tensor(updates.get(name, declared[name]))
                parameters.append(_Parameter(name, weight.astype(wide), gradient.astype(wide)))
        if not parameters:
            raise located(
                ArgumentError(f"{self._optimiser}: the loss depends on none of the trainable parameters given")
            )
        return parameters


def _setting(value: Any, what: str, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise located(ArgumentError(f"{what} must be a number in [0, {below}), but is {value!r}"))
    return float(value)
