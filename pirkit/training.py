"""Optimisers. Each appends the gradient and the update as ordinary ops, so a whole step compiles into one program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from passes.autodiff import gradients
from passes.autodiff.versions import versions_read
from pir import Program, Tensor, Value, dtypes, scope, trees
from pir.dtypes import Array, DType
from pir.eager import emit_or_run
from pir.errors import ArgumentError, DTypeError, ShapeError, TraceError, did_you_mean
from pir.ops import as_tensor, cast, constant, sqrt, stop_gradient, where, with_shape
from pir.ops.operands import located
from pir.tensor import current_host, history

__all__ = ["adamw", "clip_by_global_norm", "sgd"]

Gradients = Sequence[Tensor | None] | Mapping[str, Tensor | None]


def sgd(
    loss: Tensor | None,
    params: Iterable[Tensor | Value | str],
    lr: float | Tensor,
    momentum: float = 0.0,
    *,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    grads: Gradients | None = None,
) -> None:
    """Make each run a step of gradient descent, as `torch.optim.SGD` computes it.

    `lr` may be a 0-d tensor. With momentum, each parameter gets a buffer named "<its name>.momentum".
    Parameters that are frozen, or that the loss does not depend on, stay as they are.
    `grads`, one for each of `params`, are taken instead of the gradient of `loss`, which may then be None.
    """
    momentum, weight_decay = _setting(momentum, "sgd: momentum"), _setting(weight_decay, "sgd: weight_decay")
    if nesterov and not momentum:
        raise located(ArgumentError("sgd: nesterov needs a momentum above 0"))
    step = _Step("sgd", loss, params, grads, lr, ["momentum"] if momentum else [])
    for parameter in step.parameters:
        weight, direction = parameter.weight, parameter.gradient
        if weight_decay:
            direction = direction + weight_decay * weight
        if momentum:
            velocity = step.state(parameter, "momentum", lambda old, new: momentum * old + new, direction)
            direction = direction + momentum * velocity if nesterov else velocity
        step.assign(parameter, weight - step.lr.astype(weight.dtype) * direction)


def adamw(
    loss: Tensor | None,
    params: Iterable[Tensor | Value | str],
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    *,
    grads: Gradients | None = None,
) -> None:
    """Make each run a step of Adam with decoupled weight decay, as `torch.optim.AdamW` computes it.

    `lr` may be a 0-d tensor. Each parameter gets buffers named "<its name>.exp_avg" and "<its name>.exp_avg_sq",
    and the first one's "<its name>.step" counts the steps; under `to_static` each has its own. Parameters that are
    frozen, or that the loss does not depend on, stay as they are. `grads` are as for `sgd`.
    """
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise located(ArgumentError(f"adamw: betas must be a pair of numbers, but is {betas!r}"))
    first, second = (_setting(beta, f"adamw: betas[{place}]", below=1) for place, beta in enumerate(betas))
    eps, weight_decay = _setting(eps, "adamw: eps"), _setting(weight_decay, "adamw: weight_decay")
    step = _Step("adamw", loss, params, grads, lr, ["exp_avg", "exp_avg_sq", "step"])
    factors: tuple[Tensor, ...] = ()
    for parameter in step.parameters:
        # A captured function keeps its counts while parameters are frozen and thawed, so there they can differ.
        if not factors or current_host.get():
            count = step.buffer(f"{parameter.name}.step", np.zeros((), np.int64))
            count += 1
            time = count.astype(dtypes.FLOAT64)  # in float32, 1 - 0.999 would keep four digits
            factors = 1 - step.lr * weight_decay, step.lr / (1 - first**time), 1 / sqrt(1 - second**time)
        gradient = parameter.gradient
        decay, rate, correction = (factor.astype(gradient.dtype) for factor in factors)
        mean = step.state(parameter, "exp_avg", lambda old, g: old + (g - old) * (1 - first), gradient)
        square = step.state(parameter, "exp_avg_sq", lambda old, g: old * second + (1 - second) * g * g, gradient)
        step.assign(parameter, parameter.weight * decay - rate * mean / (sqrt(square) * correction + eps))


def clip_by_global_norm(grads: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    """Scale all of `grads` by one factor, so that their joint 2-norm is at most `max_norm`.

    Returns them in the same structure, and their norm before: NaN or inf if any of them is not finite.
    """
    both: tuple[Any, Tensor] = emit_or_run(
        _clipped, [dict(grads) if isinstance(grads, Mapping) else grads, max_norm], {}
    )
    return both


def _clipped(grads: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    given = trees.leaves(grads := trees.map_leaves(as_tensor, grads))
    if not given or any(x.dtype not in dtypes.FLOATS for x in given):
        raise located(ArgumentError(f"clip_by_global_norm takes floating-point tensors, but got {given}"))
    if not isinstance(max_norm, Tensor | Value):
        max_norm = math.inf if max_norm == math.inf else _setting(max_norm, "clip_by_global_norm: max_norm")
    elif max_norm.shape:
        raise located(ShapeError(f"clip_by_global_norm: max_norm must be a number or 0-d, but is {max_norm.type}"))
    wide = [cast(x, dtypes.FLOAT64) for x in given]  # in float32 the square of 2e19 overflows
    norm = sqrt(sum((x * x).sum() for x in wide))
    fits = norm <= max_norm
    factor = where(fits, 1, max_norm / where(fits, 1, norm))

    def scaled(x: Tensor) -> Tensor:
        return (factor.astype(dtypes.promote(x.dtype, dtypes.FLOAT32)) * x).astype(x.dtype)

    clipped = trees.map_leaves(scaled, grads)
    return clipped, norm.astype(functools.reduce(dtypes.promote, (x.dtype for x in given), dtypes.FLOAT32))


class _Parameter(NamedTuple):
    """The weight and its gradient are in the precision of the update, which is float32 at least."""

    name: str
    weight: Tensor
    gradient: Tensor


class _Step:
    """What optimisers share. It checks everything before it edits the program."""

    def __init__(self, optimiser: str, loss: Any, params: Any, grads: Any, lr: Any, slots: Sequence[str]) -> None:
        self._optimiser = optimiser
        current = scope.current_scope()
        program = next(filter(None, (block.program for block in current.visible)), None)
        # Only a branch shares the program's source of random numbers; a loop has its own.
        self._is_in_branch = bool(program and current.first_serial and current.random is program.random)
        if program is None or not (self._is_in_branch or current.block is program.entry):
            raise located(TraceError(f"{optimiser} cannot be called inside a rule or a loop"))
        self.program: Program = program
        if grads is None and (not isinstance(loss, Tensor | Value) or loss.type.size != 1):
            raise located(ShapeError(f"{optimiser}: the loss must be a tensor of one element, but is {loss!r}"))
        listed = self._listed(params)
        present = self._trainable(listed)
        if clash := next((f"{n}.{slot}" for n in present for slot in slots if self._is_taken(f"{n}.{slot}")), None):
            raise located(ArgumentError(f"{optimiser}: the program already has {clash!r}; is it optimised twice?"))
        with scope.all_or_nothing():
            self.lr = self._learning_rate(lr)
            found = self._gradients(loss, present) if grads is None else self._given(grads, params, listed)
            updates = program.updates
            self.parameters = [
                self._parameter(name, gradient, updates) for name, gradient in found.items() if name in present
            ]
            if not self.parameters:
                problem = "the loss depends on" if grads is None else "grads has a gradient for"
                raise located(ArgumentError(f"{optimiser}: {problem} none of the trainable parameters given"))

    def buffer(self, name: str, zeros: Array) -> Tensor:
        return self.program.state_handle(name) if name in self.program.buffers else self.program.buffer(name, zeros)

    def state(self, parameter: _Parameter, slot: str, rule: Callable[[Tensor, Tensor], Tensor], new: Tensor) -> Tensor:
        """Declare a buffer of zeros that becomes `rule(itself, new)` at each step, and give that."""
        buffer = self.buffer(f"{parameter.name}.{slot}", np.zeros(parameter.weight.shape, parameter.weight.dtype))
        buffer._write((updated := rule(buffer, new)).value)
        return updated

    def assign(self, parameter: _Parameter, new: Tensor) -> None:
        """A write to the parameter, which no later gradient passes through, unless it starts from `updates`."""
        handle = self.program.state_handle(parameter.name)
        new = new.astype(handle.dtype)
        handle._write(stop_gradient(new).value)
        if not self._is_in_branch:
            self.program.update(handle, new)

    def _is_taken(self, name: str) -> bool:
        """A buffer that only the other branch has written is that of the same optimiser."""
        if name not in self.program.buffers:
            return name in self.program.inputs or name in self.program.parameters
        handle = self.program.state_handle(name)
        return not handle._earlier or handle.value is not self.program.buffers[name]

    def _learning_rate(self, lr: Any) -> Tensor:
        if not isinstance(lr, Tensor | Value):
            return constant(_setting(lr, f"{self._optimiser}: lr"), dtypes.FLOAT64)
        if lr.type.size != 1:
            raise located(ShapeError(f"{self._optimiser}: lr must have one element, but is {lr.type}"))
        return stop_gradient(as_tensor(lr).reshape(())).astype(dtypes.FLOAT64)

    def _listed(self, params: Any) -> list[tuple[str, Any]]:
        """Each of `params`, after its name."""
        declared = self.program.parameters
        names = {value: name for name, value in declared.items()}
        if isinstance(params, Mapping):
            params = params.values()
        listed = []
        for item in params if isinstance(params, Iterable) and not isinstance(params, Tensor | str) else [params]:
            if isinstance(item, str) and item not in declared:
                raise located(
                    ArgumentError(f"{self._optimiser}: no parameter is {item!r}{did_you_mean(item, declared)}")
                )
            given = declared[item] if isinstance(item, str) else item
            origin = getattr(given._on_write, "declared", given.value) if isinstance(given, Tensor) else given
            if not isinstance(origin, Value) or origin not in names:
                raise located(ArgumentError(f"{self._optimiser}: {item!r} is no parameter of the open program"))
            listed.append((names[origin], given))
        return listed

    def _trainable(self, listed: Iterable[tuple[str, Any]]) -> dict[str, Value]:
        """The name and the present value of each parameter that is not frozen."""
        present, updates = {}, self.program.updates
        for name, given in listed:
            if name in self.program.frozen:
                continue
            if given.dtype not in dtypes.FLOATS:
                raise located(DTypeError(f"{self._optimiser}: {name!r} is {given.type}, so cannot be trained"))
            present[name] = given.value if isinstance(given, Tensor) else self._latest(name, updates)
        return present

    def _latest(self, name: str, updates: Mapping[str, Value]) -> Value:
        """What the parameter would become if the run ended here."""
        declared, written = self.program.parameters[name], self.program.state_handle(name).value
        updated = updates.get(name, declared)
        if not self._is_in_branch:
            return updated
        if updated not in (x for past in history(self.program.state_handle(name)) for x in _with_source(past)):
            raise located(
                ArgumentError(
                    f"{self._optimiser}: a step in a branch would lose the earlier update() of {name!r}; "
                    "write to the parameter instead, as in w[...] = value"
                )
            )
        return written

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

    def _gradients(self, loss: Any, present: Mapping[str, Value]) -> dict[str, Tensor]:
        read = self._values_read(loss, present)
        return {name: g for name, g in zip(read, gradients(loss, list(read.values())), strict=True) if g is not None}

    def _given(self, grads: Any, params: Any, listed: Sequence[tuple[str, Any]]) -> dict[str, Tensor]:
        """`grads` are in the order of `params`, or under their keys or names."""
        what = f"{self._optimiser}: grads"
        if isinstance(grads, Mapping):
            keys = list(params) if isinstance(params, Mapping) else [name for name, _ in listed]
            if odd := grads.keys() ^ set(keys):
                raise located(ArgumentError(f"{what} and params must have the same names, but one lacks {odd.pop()!r}"))
            grads = [grads[key] for key in keys]
        grads = list(grads) if isinstance(grads, Iterable) and not isinstance(grads, Tensor) else [grads]
        if len(grads) != len(listed):
            raise located(ArgumentError(f"{what} must hold {len(listed)} gradients, like params, but has {len(grads)}"))
        found = {}
        for (name, given), gradient in zip(listed, grads, strict=True):
            if gradient is not None:
                found[name] = with_shape(as_tensor(gradient, given.dtype), given.shape, f"{what}: that of {name!r}")
                scope.check_visible(found[name].value, what)
                if found[name].dtype not in dtypes.FLOATS:
                    raise located(DTypeError(f"{what} must be floating-point, but that of {name!r} is not"))
        return found

    def _parameter(self, name: str, gradient: Tensor, updates: Mapping[str, Value]) -> _Parameter:
        weight = Tensor(self._latest(name, updates))
        wide: DType = dtypes.promote(weight.dtype, dtypes.FLOAT32)
        return _Parameter(name, weight.astype(wide), gradient.astype(wide))


def _with_source(value: Value) -> Sequence[Value]:
    """A step writes its result behind a stop_gradient."""
    return (value, *value.op.operands) if value.op and value.op.name == "stop_gradient" else (value,)


def _setting(value: Any, what: str, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise located(ArgumentError(f"{what} must be a number in [0, {below}), but is {value!r}"))
    return float(value)
