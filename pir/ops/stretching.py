"""Broadcasting as ONNX and Paddle define it, where a dynamic size may turn out to be 1.

The calling layer takes a symbolic size to equal its partner. A front end stretches its operands first, so that it does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pir import dims
from pir.dims import Dim, SymDim
from pir.ops.operands import may_equal, simplest
from pir.tensor import Tensor, emit


def joint_size(sizes: Iterable[Dim]) -> Dim:
    """What these sizes broadcast to."""
    distinct = [size for size in dict.fromkeys(sizes) if size != 1] or [1]
    if len(distinct) == 1:
        return distinct[0]
    deciding = [size for size in distinct if not any(_is_one_with(size, other) for other in _simpler(size, distinct))]
    never_one = [size for size in deciding if not may_equal(size, 1)]
    return simplest(never_one) if never_one else dims.broadcast_size(deciding)


def stretched_to(x: Tensor, shape: Sequence[Dim | None]) -> Tensor:
    """`x`, with each dynamic axis that may be 1 repeated to its size in `shape`. The shapes align at their ends.

    None leaves an axis as it is. So does a size that needs no more than the calling layer's broadcasting.
    """
    wanted = [*[None] * x.ndim, *shape][len(shape) :]
    sizes = tuple(
        want if want is not None and _may_grow(have, want) else have for have, want in zip(x.shape, wanted, strict=True)
    )
    return x if sizes == x.shape else emit("stretch", x, shape=sizes)


def stretched_together(tensors: Sequence[Tensor], core: int = 0) -> list[Tensor]:
    """Stretch the tensors against each other, on all but their last `core` axes."""
    if len({x.shape for x in tensors if x.ndim}) <= 1:
        return list(tensors)
    axes = range(-max((x.ndim for x in tensors), default=0), -core)
    shape = [joint_size(x.shape[axis] for x in tensors if x.ndim >= -axis) for axis in axes]
    return [stretched_to(x, [*shape, *[None] * core]) for x in tensors]


def _may_grow(have: Dim, want: Dim) -> bool:
    if not isinstance(have, SymDim) or have == want or want == 1 or not may_equal(have, 1):
        return False
    return not _is_one_with(have, want)


def _simpler(size: Dim, sizes: Sequence[Dim]) -> list[Dim]:
    return [other for other in sizes if other != size and simplest(sorted((size, other), key=str)) == other]


def _is_one_with(a: Dim, b: Dim) -> bool:
    """Whether each is 1 only if the other is, as n and min(n, 512) are. Then they broadcast only if they are equal."""
    if not dims.symbols(a) or dims.symbols(a) != dims.symbols(b):
        return False
    return all(dims.is_nonnegative(x - dims.dim_min(y, 2)) for x, y in ((a, b), (b, a)))
