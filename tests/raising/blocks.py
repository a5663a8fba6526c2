"""PyTorch blocks as people write them, each with the composites that an export of it must give back."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, SIZE = 32, 4, 8


def heads(x, count=HEADS):
    return x[..., : count * SIZE].reshape(x.shape[0], x.shape[1], count, SIZE).transpose(1, 2)


def repeated(x, times):
    batch, count, length, size = x.shape
    return x[:, :, None].expand(batch, count, times, length, size).reshape(batch, count * times, length, size)


def angles(x):
    return torch.arange(x.shape[1])[:, None].float() * 0.5 ** torch.arange(SIZE // 2)


class Blocks(nn.Module):
    """Each method takes x[batch, length, WIDTH] and keep[batch, length]."""

    def __init__(self, names):
        super().__init__()
        self.names = names
        self.norm, self.rms, self.groups = nn.LayerNorm(WIDTH, eps=1e-6), nn.RMSNorm(WIDTH), nn.GroupNorm(4, WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.dense, self.multihead = nn.Linear(WIDTH, 12), nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x, keep):
        return tuple(getattr(self, name)(x.sin() * (2 + place) + x, keep) for place, name in enumerate(self.names))

    def qkv(self, x, shared=HEADS):
        return heads(self.q(x)), heads(self.k(x), shared), heads(self.v(x), shared)

    def layer_norm(self, x, keep):
        return self.norm(x)

    def layer_norm_by_var(self, x, keep):
        deviation = torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)
        return self.norm.weight * (x - x.mean(-1, keepdim=True)) / deviation + self.norm.bias

    def layer_norm_of_two_axes(self, x, keep):
        return F.layer_norm(x.reshape(x.shape[0], -1, HEADS, SIZE), (HEADS, SIZE))

    def rms_norm(self, x, keep):
        return self.rms(x)

    def rms_norm_as_llama(self, x, keep):
        return self.rms.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def group_norm(self, x, keep):
        return self.groups(x.transpose(1, 2)[..., None] * torch.arange(1.0, 4))

    def group_norm_without_factors(self, x, keep):
        return F.group_norm(x.transpose(1, 2)[..., None] * torch.arange(1.0, 4), 8)

    def gelu(self, x, keep):
        return F.gelu(x)

    def gelu_by_tanh(self, x, keep):
        return F.gelu(x, approximate="tanh")

    def gelu_as_bloom(self, x, keep):
        return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))

    def silu(self, x, keep):
        return F.silu(x)

    def swiglu(self, x, keep):
        return F.silu(self.q(x)) * self.k(x)

    def swiglu_of_halves(self, x, keep):
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    def hardswish(self, x, keep):
        return F.hardswish(x)

    def hardswish_by_relu6(self, x, keep):
        return x * F.relu6(x + 3) / 6

    def mish(self, x, keep):
        return F.mish(x)

    def softmax(self, x, keep):
        return x.softmax(1)

    def softmax_by_hand(self, x, keep):
        weights = (x - x.amax(1, keepdim=True)).exp()
        return weights / weights.sum(1, keepdim=True)

    def log_softmax(self, x, keep):
        return x - x.logsumexp(-1, keepdim=True)

    def linear(self, x, keep):
        return self.dense(x)

    def rotary_embedding(self, x, keep):
        both, x = torch.cat([angles(x)] * 2, -1), heads(x)
        return x * both.cos() + torch.cat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1) * both.sin()

    def rotary_embedding_of_halves(self, x, keep):
        cos, sin, (a, b) = angles(x).cos(), angles(x).sin(), heads(x).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def rotary_embedding_as_gptj(self, x, keep):
        cos, sin = (each.repeat_interleave(2, 1) for each in (angles(x).cos(), angles(x).sin()))
        x = heads(x)
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin

    def attention(self, x, keep):
        return F.scaled_dot_product_attention(*self.qkv(x))

    def attention_with_flags(self, x, keep):
        return F.scaled_dot_product_attention(*self.qkv(x), keep[:, None, None])

    def attention_causal(self, x, keep):
        return F.scaled_dot_product_attention(*self.qkv(x), is_causal=True)

    def attention_grouped(self, x, keep):
        return F.scaled_dot_product_attention(*self.qkv(x, 2), enable_gqa=True)

    def attention_grouped_by_hand(self, x, keep):
        q, k, v = self.qkv(x, 2)
        scores = q @ repeated(k, 2).transpose(2, 3) * 0.3 + (1 - keep[:, None, None].float()) * -1e4
        return scores.softmax(-1) @ repeated(v, 2)

    def attention_filled(self, x, keep):
        q, k, v = self.qkv(x)
        scores = q / math.sqrt(SIZE) @ k.transpose(2, 3)
        return scores.masked_fill(~keep[:, None, None], -1e9).softmax(-1) @ v

    def attention_causal_by_hand(self, x, keep):
        q, k, v = self.qkv(x)
        positions = torch.arange(x.shape[1])
        scores = (q @ k.transpose(2, 3) / math.sqrt(SIZE)).masked_fill(positions > positions[:, None], -math.inf)
        return scores.softmax(-1) @ v

    def attention_as_a_module(self, x, keep):
        return self.multihead(x, x, x, key_padding_mask=~keep, need_weights=False)[0]


COMPOSITES = [
    "layer_norm",
    "rms_norm",
    "group_norm",
    "gelu",
    "silu",
    "swiglu",
    "hardswish",
    "mish",
    "softmax",
    "log_softmax",
    "linear",
    "rotary_embedding",
    "attention",
]
BLOCKS = {name: op for name in vars(Blocks) for op in COMPOSITES if name.startswith(op)}
