"""Batch normalisation. The rules are pure; the function that users call also writes the running statistics."""

from __future__ import annotations

import functools
from typing import Any

from pir import Tensor, Value, dims, dtypes, register_composite, scope
from pir.composite import COMPOSITE_TABLE
from pir.errors import ArgumentError
from pir.ops import constant, rsqrt, stop_gradient, sum, where
from prim_rules.arguments import has_dtype, number, share
from prim_rules.layouts import channel_axis, per_channel
from prim_rules.precision import real_valued

__all__ = ["batch_norm"]


@register_composite("batch_norm")
@real_valued
def normalised_batch(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Tensor:
    """Give each channel mean 0 and variance 1, then scale and shift it.

    In training the batch's statistics are used, and each running one, a buffer or None, becomes
    `momentum * running + (1 - momentum) * batch`, with the biased variance. Otherwise the running ones are used.
    `use_global_stats`, if given, makes that choice in place of `training`.
    """
    if not isinstance(epsilon, Tensor):
        epsilon = number(epsilon, "batch_norm: epsilon", at_least=0)
    axis = channel_axis(x, data_format, "batch_norm")
    if _uses_batch(training, use_global_stats):
        mean, variance = _moments(x, axis)
    elif running_mean is None or running_var is None:
        raise ArgumentError("batch_norm: running_mean and running_var are needed unless training is True")
    else:
        mean = _per_channel(running_mean, x, axis, "running_mean")
        variance = _per_channel(running_var, x, axis, "running_var")
    scale = rsqrt(variance + epsilon)
    if weight is not None:
        scale = scale * _per_channel(weight, x, axis, "weight")
    y = (x - mean) * scale
    return y if bias is None else y + _per_channel(bias, x, axis, "bias")


@register_composite("running_statistics")
def running_statistics(
    x: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float = 0.9, data_format: str = "NCHW"
) -> tuple[Tensor, Tensor]:
    """The running mean and variance after a training step on `x`. An empty batch leaves them as they are."""
    if not isinstance(momentum, Tensor):
        momentum = share(momentum, "batch_norm: momentum")
    axis = channel_axis(x, data_format, "batch_norm")
    x = x.astype(dtypes.promote(x.dtype, dtypes.FLOAT32))

    def moved(running: Tensor, batch: Tensor, name: str) -> Tensor:
        has_dtype(running, dtypes.FLOATS, f"batch_norm: {name}")
        old = _per_channel(running, x, axis, name)
        new = where(constant(x.size) > 0, old * momentum + batch * (1 - momentum), old)
        return new.reshape(running.shape).astype(running.dtype)

    mean, variance = _moments(x, axis)
    return moved(running_mean, mean, "running_mean"), moved(running_var, variance, "running_var")


@functools.wraps(normalised_batch)
def batch_norm(*args: Any, **kwargs: Any) -> Tensor:
    with scope.all_or_nothing():
        y: Tensor = normalised_batch(*args, **kwargs)
        call = COMPOSITE_TABLE["batch_norm"].signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        running = given["running_mean"], given["running_var"]
        if _uses_batch(given["training"], given["use_global_stats"]) and any(each is not None for each in running):
            if not any(block.program for block in scope.current_scope().visible):
                raise ArgumentError(
                    "batch_norm: a rule is pure, so it cannot update running statistics; "
                    "pass None for both, or call batch_norm outside the rule"
                )
            mean, variance = map(_writable, running)
            moved = running_statistics(given["x"], mean, variance, given["momentum"], given["data_format"])
            for handle, new in zip((mean, variance), moved, strict=True):
                handle._write(stop_gradient(new).value)
    return y


batch_norm.__name__ = batch_norm.__qualname__ = "batch_norm"


def _writable(statistic: Any) -> Tensor:
    """A handle whose writes reach the statistic, which may be given as an entry of `prog.buffers`."""
    if isinstance(statistic, Tensor):
        return statistic
    program = statistic.block.program if isinstance(statistic, Value) and statistic.block else None
    if program is None:
        raise ArgumentError(
            "batch_norm: training updates running_mean and running_var, so both must be buffers or both None, "
            f"but one is {type(statistic).__name__}"
        ).at(scope.current_location())
    name = next((name for name, value in {**program.parameters, **program.buffers}.items() if value is statistic), "")
    handle = Tensor(program.updates.get(name, statistic))
    handle._on_write = program.state_handle(name)._write if name else functools.partial(program.update, statistic)
    return handle


def _uses_batch(training: bool, use_global_stats: bool | None) -> bool:
    return bool(training) if use_global_stats is None else not use_global_stats


def _per_channel(values: Tensor, x: Tensor, axis: int, name: str) -> Tensor:
    return per_channel(constant(values, x.dtype), x, f"batch_norm: {name}", axis)


def _moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    others = [each for each in range(x.ndim) if each != axis]
    count = dims.dim_max(dims.product(x.shape[each] for each in others), 1)
    mean = sum(x, others, keepdim=True) / count
    centred = x - mean  # two passes: E[x²] - E[x]² would cancel
    return mean, sum(centred * centred, others, keepdim=True) / count
