"""A caller may write to one output without changing another, an input or the state."""

from __future__ import annotations

from passes.window_writes import before_reshapes
from pir import Block, Tensor, insert_before
from pir.tensor import emit


def separate_results(entry: Block, count: int) -> None:
    """Give each of the first `count` results memory of its own. A kernel copies faster than the host does."""
    results = list(entry.results)
    taken = {before_reshapes(result) for result in results[count:]}
    for place, result in enumerate(results[:count]):
        if (source := before_reshapes(result)) in taken or source.op is None:
            with insert_before(entry.terminator):
                results[place] = emit("identity", Tensor(result)).value
        taken.add(source)
    entry.results = results
