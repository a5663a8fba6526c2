"""Composites as Paddle's models write them in smaller ops, for raising."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.paddle_in.cases.registry import case, real


@case(real("n", "t", 8), real("n", 1, 1, "t"), dense=lambda: nn.Linear(8, 8), heads=lambda: nn.MultiHeadAttention(8, 2))
def spelt_out(x, mask, dense, heads):
    centred = x - x.mean(-1, keepdim=True)
    weights = paddle.exp(x - x.max(1, keepdim=True))
    angles = paddle.concat([x[..., :4]] * 2, -1)
    y = dense(x)
    return [
        centred / paddle.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * dense.bias,
        paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x * dense.bias,
        0.5 * x * (1 + paddle.erf(x / 2**0.5)),
        0.5 * x * (1 + paddle.tanh(0.7978845608028654 * (x + 0.044715 * paddle.pow(x, 3)))),
        x * F.sigmoid(x),
        F.silu(y) * x,
        x * F.relu6(x + 3) / 6,
        x * paddle.tanh(F.softplus(x)),
        weights / weights.sum(1, keepdim=True),
        x - paddle.logsumexp(x, -1, keepdim=True),
        y * paddle.cos(angles) + paddle.concat([-y[..., 4:], y[..., :4]], -1) * paddle.sin(angles),
        heads(x, attn_mask=mask),
    ]
