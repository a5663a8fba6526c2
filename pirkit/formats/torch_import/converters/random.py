"""Ops that draw random numbers. They have PyTorch's distributions, but not its stream."""

from __future__ import annotations

from typing import Any

import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from pir import Tensor, dtypes
from pir.errors import UnsupportedError
from pir.ops.random import next_key
from pirkit import ops as pk
from pirkit.formats.torch_import.keys import KeyedRandom, drawing_from
from pirkit.formats.torch_import.table import Call, Conversion, converts, fitting, signed_dim
from prim_rules.precision import computed_in

_KEY_BYTES = 8
_NO_GENERATOR = "pirkit cannot draw from a torch.Generator"


def _draws(*names: str) -> Any:
    """Register a converter of an op that may be handed a generator."""

    def register(function: Conversion) -> Conversion:
        def without_generator(call: Call, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
            if generator is not None:
                raise UnsupportedError(_NO_GENERATOR)
            return function(call, *args, **kwargs)

        converts(*names)(without_generator)
        return function

    return register


@converts("native_dropout")
def dropout(call: Call, x: Tensor, p: float, training: bool | None) -> Any:
    return pk.dropout(x, p, training=training is not False, return_mask=True)


@_draws("rand", "rand_like")
def rand(call: Call, _: Any) -> Tensor:
    return pk.rand(call.shape, call.dtype)


@_draws("randn", "randn_like")
def randn(call: Call, _: Any) -> Tensor:
    return pk.randn(call.shape, call.dtype)


@_draws("uniform")
def uniform(call: Call, x: Tensor, low: float, high: float) -> Tensor:
    return pk.uniform(x.shape, x.dtype, low, high)


@_draws("normal_functional")
def normal_like(call: Call, x: Tensor, mean: float, std: float) -> Tensor:
    return normal(call, mean, std)


@_draws("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", "normal.float_float")
def normal(call: Call, mean: Any, std: Any, _: Any = None) -> Tensor:
    mean, std = call.operands(mean, std)
    return pk.stop_gradient(pk.normal(mean, std, call.shape))


@converts("rrelu_with_noise_functional")
def rrelu(call: Call, x: Tensor, noise: Tensor, low: float, high: float, training: bool, generator: Any) -> Any:
    """The second result holds each element's slope, for the backward op."""
    if generator is not None:
        raise UnsupportedError(_NO_GENERATOR)
    if not training:
        return pk.leaky_relu(x, (low + high) / 2), noise
    slopes = pk.where(x <= 0, pk.uniform(x.shape, x.dtype, low, high), 1)
    return x * slopes, slopes


@_draws("exponential")
def exponential(call: Call, x: Tensor, rate: float) -> Tensor:
    return -pk.log1p(-pk.rand(x.shape, dtypes.FLOAT64)) / rate


@_draws("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(call: Call, x: Tensor, p: Any = None) -> Tensor:
    dtype = computed_in(dtypes.to_float(x.dtype))
    return pk.bernoulli(pk.full(x.shape, x if p is None else p, dtype))


@_draws("randint.low")
def randint(call: Call, low: Any, high: Any, _: Any = None) -> Tensor:
    low, high = signed_dim(low), signed_dim(high)
    if call.dtype in dtypes.INTEGERS:
        low, high = fitting(low, call.dtype), fitting(high - 1, call.dtype) + 1
    return pk.randint(low, high, call.shape)


_draws("randint")(lambda call, high, shape: randint(call, 0, high))
_draws("randint_like")(lambda call, x, high: randint(call, 0, high))
_draws("randint_like.low_dtype")(lambda call, x, low, high: randint(call, low, high))
_draws("randperm")(lambda call, count: pk.randperm(count))
_draws("multinomial")(lambda call, x, count, replacement: pk.multinomial(x, count, replacement))


def _drawn_with(key: Tensor, call: Call, place: int, kwargs: Any, example: Any) -> Any:
    target, *args = call.arguments[place:]
    with drawing_from(KeyedRandom(lambda: key.value)):
        return call.importer.call(target, args, kwargs, example)


def _byte_shifts() -> Tensor:
    return pk.arange(0, 8 * _KEY_BYTES, 8, dtypes.UINT64)


@converts(run_and_save_rng_state)
def draw_and_save_key(call: Call, *_: Any, **kwargs: Any) -> list[Any]:
    """For activation checkpointing. The bytes that PyTorch reserves for its generator's state carry our key."""
    key = next_key()
    saved = pk.pad(pk.cast(key >> _byte_shifts(), "uint8"), [0, torch.get_rng_state().numel() - _KEY_BYTES])
    return [saved, _drawn_with(key, call, 0, kwargs, call.example[1])]


@converts(run_with_rng_state)
def draw_again(call: Call, saved: Tensor, *_: Any, **kwargs: Any) -> Any:
    key = pk.sum(pk.cast(saved[:_KEY_BYTES], dtypes.UINT64) << _byte_shifts())
    return _drawn_with(key, call, 1, kwargs, call.example)
