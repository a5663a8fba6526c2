"""The backward sweep: from the cotangents of results to those of operands, one op at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from passes.autodiff.accumulation import added
from passes.autodiff.control import CONTROL_GRADIENTS, Contributions, Cotangents
from passes.autodiff.flow import GradientFlow
from passes.autodiff.replay import Replay, replay
from passes.recomputation import is_recompute_marker
from pir import Block, Operation, Tensor, Value, scope
from pir.errors import Location, UnsupportedError
from pir.ops import with_shape, zeros_like
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import uniform_value
from pir.tensor import emit


class Sweep:
    """Emits the gradient with respect to `sources`. A cotangent that is absent is zero.

    A composite's body is copied next to its gradient, which needs the values inside it; once the program is
    lowered, `simplify` shares the copy with the forward part. All levels add into one table of cotangents,
    so the sums come in the same order whether or not the program was lowered first.
    """

    def __init__(self, sources: Iterable[Value], flow: GradientFlow, is_in_loop: bool = False) -> None:
        self.flow, self.is_in_loop = flow, is_in_loop
        self._sources = frozenset(sources)
        self.active = set(self._sources)
        """The values whose gradient reaches a source."""
        self.cotangents: dict[Value, Tensor] = {}
        self._carried: set[Value] = set()
        self._bypassed: set[Operation] = set()

    def run(self, ops: Sequence[Operation], results: Sequence[Value], cotangents: Cotangents) -> None:
        """Send the cotangents of `results` back through `ops`."""
        dependent = {op: set(self._activate(op)) for op in ops}
        self._add(zip(results, cotangents, strict=True))
        for op in reversed(ops):
            arriving = [self.cotangents.get(result) if result in dependent[op] else None for result in op.results]
            if any(cotangent is not None for cotangent in arriving):
                with scope.at_location(op.location):
                    self._step(op, arriving)

    def pull_back(
        self,
        region: Block,
        arguments: Sequence[Tensor],
        cotangents: Cotangents,
        wanted: Sequence[Value],
        totals: Mapping[Value, Tensor],
        is_loop: bool = False,
    ) -> list[Tensor]:
        """Run a region again, and give the gradient of each of `wanted`, its arguments and outer values.

        Those of outer values are added to their `totals`.
        """
        given = {own: tensor.value for own, tensor in zip(region.arguments, arguments, strict=True)}
        sources = [given.get(value, value) for value in wanted]
        inner = Sweep(sources, self.flow, self.is_in_loop or is_loop)
        inner.cotangents, inner._carried = dict(totals), set(totals)
        inner.run(*replay(region, arguments), cotangents)
        return [inner.gradient(source) for source in sources]

    def take_totals(self, values: Iterable[Value]) -> dict[Value, Tensor]:
        """In a loop, hand a region the cotangents so far of the values that it uses, for it to add to in place."""
        return {value: self.cotangents.pop(value) for value in values if self.is_in_loop and value in self.cotangents}

    def gradient(self, source: Value) -> Tensor:
        return self.cotangents[source] if source in self.cotangents else zeros_like(source)

    def _activate(self, op: Operation) -> list[Value]:
        """The results whose gradient goes on through `op` to a source."""
        if is_recompute_marker(op) and self._encloses_source(op):
            self._bypassed.add(op)
            reached = [frozenset([output]) for output in op.operands[: len(op.results)]]
        else:
            reached = self.flow.of_op(op)
        found = [result for result, each in zip(op.results, reached, strict=True) if not self.active.isdisjoint(each)]
        self.active.update(found)
        return found

    def _encloses_source(self, op: Operation) -> bool:
        """Whether a gradient is wanted for a value inside a recomputed function, which its copy would not reach."""
        pending, seen = list(op.operands[: len(op.results)]), set(op.operands[len(op.results) :])
        while pending:
            value = pending.pop()
            if value in self.active and value not in seen:
                if value in self._sources:
                    return True
                seen.add(value)
                pending += [*value.op.operands, *value.op.captures()] if value.op else []
        return False

    def _add(self, contributions: Contributions) -> None:
        for value, gradient in contributions:
            if gradient is not None and value in self.active:
                gradient = with_shape(gradient, value.shape, "a gradient")
                if (total := self.cotangents.get(value)) is None:
                    self.cotangents[value] = gradient
                elif self.is_in_loop:
                    self.cotangents[value] = added(total, gradient, is_carried=value in self._carried)
                else:
                    self.cotangents[value] = total + gradient

    def _step(self, op: Operation, cotangents: Cotangents) -> None:
        if op.body:
            self._through_body(op, replay(op.body.block, op.operands, op), cotangents)
        elif op in self._bypassed:
            self._add(zip(op.operands, cotangents, strict=False))
        elif op.name == "custom_vjp":
            self._through_custom_vjp(op, cotangents)
        elif op.name in CONTROL_GRADIENTS:
            self._add(CONTROL_GRADIENTS[op.name](op, cotangents, self))
        else:
            vjp = PRIMITIVE_TABLE[op.name].vjp
            assert vjp is not None
            with scope.at_location(Location().within(op.location, f"grad({op.name})")):
                gradients = vjp(cotangents[0], Tensor(op.results[0]), *map(Tensor, op.operands), **op.attributes)
            self._add(zip(op.operands, [gradients] if isinstance(gradients, Tensor) else gradients, strict=True))

    def _through_body(self, op: Operation, body: Replay, cotangents: Cotangents) -> None:
        self.run(*body, cotangents)
        for copy, result in zip(body.results, op.results, strict=True):
            copy.replace_uses(result)

    def _through_custom_vjp(self, op: Operation, cotangents: Cotangents) -> None:
        (region,), inputs = op.regions, op.operands[len(op.results) :]
        if reason := op.attributes.get("refusal"):
            raise UnsupportedError(f"grad: {reason}")
        if is_recompute_marker(op):
            fenced = [x if uniform_value(x) is not None else emit("barrier", Tensor(x)).value for x in inputs]
            fences = [value.op for value, x in zip(fenced, inputs, strict=True) if value.op and value is not x]
            again = replay(region, fenced)
            self.run([*fences, *again.ops], again.results, cotangents)
        else:
            filled = [zeros_like(y) if g is None else g for y, g in zip(op.results, cotangents, strict=True)]
            gradients = replay(region, [*filled, *op.results, *inputs], prints=True).results
            self._add((x, Tensor(g)) for x, g in zip(inputs, gradients, strict=True) if uniform_value(g) != 0)
