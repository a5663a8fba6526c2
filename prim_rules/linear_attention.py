"""Attention without a softmax, as a `scan` over a running state."""

from __future__ import annotations

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ShapeError
from pir.ops import broadcast_to, exp, expand_dims, scan, swapaxes, with_shape, zeros
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast
from prim_rules.arguments import divided
from prim_rules.precision import computed_in

__all__: list[str] = []


def _repeated_heads(x: Tensor, heads: Dim) -> Tensor:
    batch, length, have, size = x.shape
    group = divided(heads, have, "linear_attention: the number of value heads")
    return reshaped(broadcast_to(expand_dims(x, 3), [batch, length, have, group, size]), [batch, length, heads, size])


@register_composite("linear_attention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    return_states: bool = False,
) -> tuple[Tensor, ...]:
    """Attention by a running state[batch, heads, key size, value size], on [batch, length, heads, size].

    At each step the state is multiplied by exp(decay[batch, length, heads, key size or 1]) and gains key ⊗ value, or
    with beta[batch, length, heads or 1] key ⊗ beta * (value - key @ state); y is scale * query @ state.
    Returns (y, the last state), and with `return_states` each step's state too.
    """
    if not query.ndim == key.ndim == value.ndim == 4 or query.dtype not in dtypes.FLOATS:
        raise ShapeError(
            f"linear_attention: query, key and value must be floating-point [batch, length, heads, size], "
            f"but are {query.type}, {key.type} and {value.type}"
        )
    (batch, length, heads, width), depth = value.shape, key.shape[-1]
    wide, of_state = computed_in(query.dtype), (query if state is None else state).dtype
    if query.shape[2] == key.shape[2] or dims.is_nonnegative(heads - 1 - query.shape[2]):
        query = _repeated_heads(query, heads)
    group = divided(query.shape[2], heads, "linear_attention: the number of query heads")
    query = with_shape(query, [batch, length, heads * group, depth], "linear_attention: query")
    key = with_shape(_repeated_heads(key, heads), [batch, length, heads, depth], "linear_attention: key")
    steps = {
        "query": reshaped(query, [batch, length, heads, group, depth]),
        "key": expand_dims(key, 3),
        "value": expand_dims(value, 3),
    }
    if decay is not None:
        steps["decay"] = expand_dims(broadcast(decay, (batch, length, heads, depth), "linear_attention: decay"), 4)
    if beta is not None:
        steps["beta"] = expand_dims(broadcast(beta, (batch, length, heads), "linear_attention: beta"), (3, 4))

    def step(memory: Tensor, now: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        memory = memory * exp(now["decay"]) if "decay" in now else memory
        update = now["beta"] * (now["value"] - now["key"] @ memory) if "beta" in now else now["value"]
        memory = memory + swapaxes(now["key"], -1, -2) * update
        return memory, [now["query"] @ memory, *([memory] if return_states else [])]

    shape = [batch, heads, depth, width]
    first = zeros(shape, wide) if state is None else with_shape(state, shape, "linear_attention: state").astype(wide)
    last, (y, *states) = scan(step, first, {name: swapaxes(x, 0, 1).astype(wide) for name, x in steps.items()})
    y = reshaped(swapaxes(y, 0, 1), [batch, length, heads * group, width]) * (depth**-0.5 if scale is None else scale)
    return y.astype(query.dtype), last.astype(of_state), *(swapaxes(each, 0, 1).astype(of_state) for each in states)
