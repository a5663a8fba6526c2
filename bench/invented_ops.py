"""Six ops that no library has a kernel for, forward and backward: as a rule in `pk.torch_op`, and in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import inductor, normal, torch_call

_CAP, _WINDOW = 30.0, 128
_CHOICES, _SPARE_CAPACITY = 2, 1.25
_ITERATIONS, _TEMPERATURE = 10, 0.5
_GROUP, _LEVELS = 128, 7
_CHUNKS = 4


def _scan_rule(pk: Any, u: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    """Mamba's. u and delta are [batch, time, channels], a is [channels, states], b and c [batch, time, states]."""

    def step(state: Any, now: Any) -> Any:
        u, delta, b, c = now
        state = pk.exp(delta[:, :, None] * a) * state + (delta * u)[:, :, None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    _, y = pk.scan(step, pk.zeros([u.shape[0], *a.shape], u.dtype), [x.swapaxes(0, 1) for x in (u, delta, b, c)])
    return y.swapaxes(0, 1)


def _scan_in_torch(torch: Any, u: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    state, ys = u.new_zeros(len(u), *a.shape), []
    for u_t, delta_t, b_t, c_t in zip(*(x.unbind(1) for x in (u, delta, b, c)), strict=True):
        state = torch.exp(delta_t[:, :, None] * a) * state + (delta_t * u_t)[:, :, None] * b_t[:, None]
        ys.append((state * c_t[:, None]).sum(-1))
    return torch.stack(ys, 1)


def _attention(ops: Any, q: Any, k: Any, v: Any) -> Any:
    """Gemma 2's: the scores are capped by tanh, and a token sees only those just before it."""
    scores = _CAP * ops.tanh(q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 / _CAP))
    distance = ops.arange(q.shape[-2])[:, None] - ops.arange(k.shape[-2])
    return ops.softmax(ops.where((distance >= 0) & (distance < _WINDOW), scores, -math.inf), -1) @ v


def _experts(ops: Any, x: Any, router: Any, up: Any, down: Any, index_add: Callable[..., Any]) -> Any:
    """GShard's routing: each expert takes a fixed number of tokens, and drops those that come after."""
    (tokens, width), experts = x.shape, up.shape[0]
    capacity = int(_SPARE_CAPACITY * _CHOICES * tokens / experts)
    logits, chosen = ops.topk(x @ router, _CHOICES)
    is_chosen = chosen.reshape([-1, 1]) == ops.arange(experts)
    place = (is_chosen.cumsum(0) * is_chosen).sum(1).reshape(chosen.shape) - 1
    fits = place < capacity
    slot = ops.where(fits, chosen * capacity + place, 0)
    sent = ops.where(fits[:, :, None], x[:, None], 0).reshape([-1, width])
    inbox = index_add(ops.zeros([experts * capacity, width]), slot.reshape([-1]), sent)
    answers = (ops.relu(inbox.reshape([experts, capacity, width]) @ up) @ down).reshape([-1, width])
    return (answers[slot] * (ops.softmax(logits, -1) * fits)[:, :, None]).sum(1)


def _sinkhorn(ops: Any, scores: Any) -> Any:
    """Towards a doubly stochastic matrix, in logarithms."""
    plan = scores / _TEMPERATURE
    for _ in range(_ITERATIONS):
        plan = plan - ops.logsumexp(plan, -1, keepdim=True)
        plan = plan - ops.logsumexp(plan, -2, keepdim=True)
    return ops.exp(plan)


def _quantiser(ops: Any, w: Any, step: Any, stop_gradient: Callable[..., Any]) -> Any:
    """Four bits, with a learned step for each group. The gradient goes straight through the rounding."""
    levels = ops.clip(w.reshape([*step.shape, _GROUP]) / step[..., None], -_LEVELS - 1, _LEVELS)
    return ((levels + stop_gradient(ops.round(levels) - levels)) * step[..., None]).reshape(w.shape)


def _chunked_loss(
    hidden: Any, weight: Any, labels: Any, loss: Callable[..., Any], recompute: Callable[..., Any]
) -> Any:
    """A language model's loss, with the logits of only one chunk of tokens in memory at a time."""
    size = hidden.shape[0] // _CHUNKS
    chunks = [slice(start, start + size) for start in range(0, size * _CHUNKS, size)]
    losses = [recompute(lambda x, w, y: loss(x @ w.T, y), hidden[each], weight, labels[each]) for each in chunks]
    return sum(losses) / _CHUNKS


def _checkpoint(*arguments: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    return checkpoint(*arguments, use_reentrant=False)


@dataclass(frozen=True)
class InventedOp:
    """`rule` takes pirkit's namespace and then the operands, and `twin` takes PyTorch's."""

    name: str
    rule: Callable[..., Any]
    twin: Callable[..., Any]
    operands: Callable[[], Sequence[np.ndarray]]
    result: tuple[int, ...]

    def _both_passes(self, function: Callable[..., Any]) -> Call:
        import torch

        def with_gradients(cotangent: Any, *operands: Any) -> list[Any]:
            leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]
            y = function(*operands)
            return [y, *torch.autograd.grad(y, leaves, cotangent)]

        return torch_call(with_gradients, [normal(self.result, seed=99), *self.operands()], gradients=True)

    def pirkit(self) -> Call:
        import pirkit as pk

        return self._both_passes(pk.torch_op(lambda *operands: self.rule(pk, *operands)))

    def eager(self) -> Call:
        import torch

        return self._both_passes(lambda *operands: self.twin(torch, *operands))

    def inductor(self) -> Call:
        import torch

        return self._both_passes(inductor(lambda *operands: self.twin(torch, *operands)))

    def case(self) -> Case:
        setups = {name: getattr(self, name) for name in ("pirkit", "eager", "inductor")}
        return Case(self.name, "Invented ops", setups, must_reach=0.9)


def _normals(*shapes: Sequence[int]) -> list[np.ndarray]:
    return [normal(shape, seed) for seed, shape in enumerate(shapes)]


def _scan_operands() -> list[np.ndarray]:
    u, delta, a, b, c = _normals(*[(4, 48, 256)] * 2, (256, 16), *[(4, 48, 16)] * 2)
    return [u, np.exp(delta - 3), -np.exp(a), b, c]


def _expert_operands() -> list[np.ndarray]:
    """On a coarse grid, so that products are exact and every library routes and rectifies alike."""
    x, router, up, down = _normals((1024, 256), (256, 8), (8, 256, 512), (8, 512, 256))
    x[:, 0], router = 1, np.round(router * 16) / 256
    router[0] = np.arange(8) / 2**14  # which breaks the ties
    return [np.round(x * 8) / 8, router, np.round(up * 16) / 256, down / 22]


def _quantiser_operands() -> list[np.ndarray]:
    w, step = _normals((2048, 2048), (2048, 2048 // _GROUP))
    return [w, np.exp(step / 4 - 1)]


def _loss_operands() -> list[np.ndarray]:
    hidden, weight = _normals((1024, 256), (8192, 256))
    return [hidden, weight / 16, np.random.default_rng(0).integers(8192, size=1024)]


OPS = [
    InventedOp("selective scan, 4×48×256×16", _scan_rule, _scan_in_torch, _scan_operands, (4, 48, 256)),
    InventedOp(
        "soft-capped window attention, 2×8×512×64",
        _attention,
        _attention,
        lambda: _normals(*[(2, 8, 512, 64)] * 3),
        (2, 8, 512, 64),
    ),
    InventedOp(
        "routing to 2 of 8 experts, 1024×256×512",
        lambda pk, *operands: _experts(pk, *operands, lambda x, rows, values: pk.index_add(x, rows, 0, values)),
        lambda torch, *operands: _experts(torch, *operands, lambda x, rows, values: x.index_add(0, rows, values)),
        _expert_operands,
        (1024, 256),
    ),
    InventedOp("Sinkhorn, 16×128×128", _sinkhorn, _sinkhorn, lambda: _normals((16, 128, 128)), (16, 128, 128)),
    InventedOp(
        "straight-through quantiser, 2048×2048",
        lambda pk, *operands: _quantiser(pk, *operands, pk.stop_gradient),
        lambda torch, *operands: _quantiser(torch, *operands, torch.detach),
        _quantiser_operands,
        (2048, 2048),
    ),
    InventedOp(
        "chunked cross-entropy, 1024×256×8192",
        lambda pk, *operands: _chunked_loss(*operands, pk.cross_entropy, pk.recompute),
        lambda torch, *operands: _chunked_loss(*operands, torch.nn.functional.cross_entropy, _checkpoint),
        _loss_operands,
        (),
    ),
]

CASES = [op.case() for op in OPS]
