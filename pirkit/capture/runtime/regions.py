"""Tracing Python's branches and loops into cond and while ops. Either raises `Abandon` and leaves no op behind."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pir import Block, Tensor, dims, dtypes, ops, scope
from pir.ops.control import Region
from pirkit.capture.breaks import GraphBreakError, UnsetVariableError
from pirkit.capture.runtime.merging import Merger, Outcome, Slot
from pirkit.capture.runtime.session import Abandon, Capture

_MAX_REENTRIES = 12
_MAX_LOOP_TRACES = 32


@contextmanager
def _speculation(capture: Capture, body: Callable[..., Any]) -> Iterator[None]:
    code = body.__code__
    if not capture.builds_regions:
        raise Abandon("the graph raised an error, which Python is to see in its place")
    if id(code) in capture.failed_regions:
        raise capture.failed_regions[id(code)]
    if sum(each is code for each in capture.open_regions) >= _MAX_REENTRIES:
        raise Abandon("the depth of a recursion depends on a tensor")
    capture.open_regions.append(code)
    try:
        with capture.aliases.following(False):
            yield
    except (UnsetVariableError, GraphBreakError):
        raise
    except Exception as error:
        # Whether it is an error depends on the path that a call takes.
        summary = str(error).partition("\n")[0]
        raise Abandon(f"it raises {type(error).__name__}: {summary}") from None
    finally:
        capture.open_regions.pop()


def _results(filled: Iterable[tuple[Slot, Tensor, Any]]) -> list[Tensor]:
    results = []
    for slot, tensor, tag in filled:
        results += [tensor, ops.constant(tag, dtypes.INT64)] if slot.kind == "array" else [tensor]
    return results


def branch(
    capture: Capture, origin: Callable[..., Any], predicate: Tensor, arms: Sequence[Callable[[], Outcome]]
) -> Outcome:
    """The variables after `arms[0]` if the predicate holds, else after `arms[1]`. `origin` identifies the branch."""
    merger = Merger(capture, is_loop=False)
    regions = [Region(Block(), scope.current_scope().random) for _ in arms]
    with _speculation(capture, origin):
        try:
            outcomes = []
            for region, arm in zip(regions, arms, strict=True):
                with region.opened(), capture.region(merger.made):
                    outcomes.append(arm())
            for outcome in outcomes:
                merger.add(outcome)
            written = list(regions[0].written | regions[1].written)
            for region, outcome in zip(regions, outcomes, strict=True):
                with region.opened():
                    for handle, value in region.written.items():
                        handle._write(value)
                    values = [tensor.value for tensor in (*_results(merger.flatten(outcome)), *written)]
                region.finish(values)
            blocks = [region.block for region in regions]
            pairs = zip(blocks[0].results, blocks[1].results, strict=True)
            differing = sum(a != b for x, y in pairs for a, b in zip(x.shape, y.shape, strict=True))
            defines = tuple(dims.fresh_symbol() for _ in range(differing))
            op = scope.append_primitive("cond", [predicate.value], {"defines": defines}, blocks)
        except BaseException:
            for region in regions:
                region.block.discard()
            raise
        for handle, result in zip(written, op.results[len(op.results) - len(written) :], strict=True):
            handle._write(result)
    return merger.rebuild(map(Tensor, op.results))


class _Retrace(BaseException):
    """The body has shown that the loop carries more than was assumed."""


def loop(
    capture: Capture,
    origin: Callable[..., Any],
    initial: Outcome,
    goes_on: Callable[[Outcome], Any],
    iteration: Callable[[Outcome], Outcome],
    max_iterations: int | None,
) -> Outcome:
    """The variables after `iteration` has been repeated while `goes_on` holds."""
    merger = Merger(capture, is_loop=True)
    with _speculation(capture, origin):
        merger.add(initial)
        for _ in range(_MAX_LOOP_TRACES):
            try:
                results = _trace_loop(capture, merger, initial, goes_on, iteration, max_iterations)
            except _Retrace:
                continue
            return merger.rebuild(iter(results))
        raise Abandon("the types of its variables do not converge")


def _trace_loop(
    capture: Capture,
    merger: Merger,
    initial: Outcome,
    goes_on: Callable[[Outcome], Any],
    iteration: Callable[[Outcome], Outcome],
    max_iterations: int | None,
) -> list[Tensor]:
    start = _results(merger.flatten(initial))
    first_tag = capture.aliases.reserve_tags(len(start))

    def body(*carried: Tensor) -> list[Tensor]:
        assumed, writes = _aliasing(merger), capture.aliases.writes
        with capture.region(merger.made):
            outcome = iteration(merger.rebuild(iter(carried)))
        if merger.add(outcome):
            raise _Retrace
        filled = merger.flatten(outcome)
        if capture.aliases.writes != writes and _aliasing(merger) != assumed:
            raise _Retrace
        return _results(_retagged(filled, first_tag))

    def test(*carried: Tensor) -> Any:
        wanted = goes_on(merger.rebuild(iter(carried)))
        return wanted if capture.fault is None else wanted & (capture.fault == 0)  # a wrapped number may never end it

    return list(ops.while_loop(test, body, start, max_iterations))


def _aliasing(merger: Merger) -> list[Hashable]:
    """For each slot, what else it may be: other slots, and tensors from outside the loop."""
    groups = [slot.group.find() for slot in merger.slots()]
    return [
        (
            groups.index(group),
            group.has_view,
            group.has_constant,
            frozenset(id(handle) for handle in group.handles() if handle._serial < merger.first_serial),
        )
        for group in groups
    ]


def _retagged(filled: Sequence[tuple[Slot, Tensor, Any]], first_tag: int) -> Iterator[tuple[Slot, Tensor, Any]]:
    """Name each array that the loop made after the first slot that holds it, which frees its tag for the next one."""
    for position, (slot, tensor, tag) in enumerate(filled):
        if slot.kind != "array":
            yield slot, tensor, tag
            continue
        new = ops.constant(first_tag + position)
        for earlier, (other, _, other_tag) in reversed(list(enumerate(filled[:position]))):
            if other.group.find() is slot.group.find():
                new = ops.where(ops.equal(tag, other_tag), first_tag + earlier, new)
        yield slot, tensor, ops.where(ops.less(tag, first_tag), tag, new)


def fall_back(capture: Capture, origin: Callable[..., Any], construct: str, failure: Abandon, deciding: Tensor) -> Any:
    """A graph break: the value that decides a branch or loop which could not be traced."""
    if capture.in_region:
        raise failure
    capture.failed_regions[id(origin.__code__)] = failure.with_traceback(None)
    return capture.data(deciding, f"{construct} that cannot be captured ({failure.cause})").item()
