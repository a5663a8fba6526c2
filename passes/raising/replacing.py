"""Putting a composite in the place of a site, through the rewrite engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from passes.raising.confirming import Confirmer
from passes.raising.operands import built, choices
from passes.raising.sites import Site
from passes.raising.solving import Solution
from passes.raising.templates import Template
from passes.raising.terms import cone
from pir import Operation, PirError, Tensor, Value
from pir.composite import COMPOSITE_TABLE
from pir.ops.movement import reshaped
from pir.rewrite import INLINE, Custom, Driver, Match, Replacement, Rewrite, Transaction
from pir.rewrite.replacement import needed_ops
from pir.silencing import silence

Accepts = Callable[[Sequence[Operation], Sequence[Operation]], bool]
"""Has the last word on the ops of a raise, given those that they would replace."""

_PRODUCTS = ("matmul", "conv")


class Replacer:
    def __init__(self, edits: Transaction, accepts: Accepts) -> None:
        self._edits, self._accepts, self._confirmer = edits, accepts, Confirmer()
        self.relied_on: set[Value] = set()
        """The weights whose numbers are now built in."""

    def replace(self, site: Site, template: Template, solution: Solution) -> Operation | None:
        """The new composite; None if its builder declines, or it is not accepted or confirmed."""
        made: list[Operation] = []

        def is_sound(replacement: Replacement) -> bool:
            ops, (new,) = needed_ops(replacement.ops, replacement.new), replacement.new
            if not site.implies(ops) or not self._accepts(ops, site.computing):
                return False
            site.terms.add(replacement.ops)
            constants = self._confirmer.confirm(site, site.terms[new], template.formula.is_spelling)
            if constants is not None:
                made.extend(op for op in ops if op.name == template.formula.name)
                self.relied_on.update(term.weight for term in constants if term.weight)
                site.terms[new] = site.root
            return constants is not None

        root = site.value.op
        assert root is not None
        views = (x.op for x in site.values.values() if x.op and site.graph.is_view(x))
        match = Match((site.value,), root, (site, template, solution), {}, [*dict.fromkeys([*site.ops, *views])])
        rewrite = Rewrite(_composite, [Custom(None, lambda _: [match])])
        Driver([rewrite], self._edits, erase_dead=True, once=True, accepts=is_sound).run([root])
        # An op that takes a covered value only for its shape would keep it alive.
        readers = [user for op in site.ops for x in op.results for user in x.users if _only_measures(user, x)]
        Driver([INLINE], self._edits, erase_dead=True, once=True).run(readers if made else [])
        return made[-1] if made else None


def _composite(site: Site, template: Template, solution: Solution) -> Tensor | None:
    formula, arguments = template.formula, {**template.arguments, **solution.attributes}
    arguments |= {name: built(site, choices(site, template, name)[place]) for name, place in solution.operands.items()}
    site.computed.clear()
    composite = COMPOSITE_TABLE[formula.name]
    try:
        result = formula.build(site, **arguments) if formula.build else composite.apply(composite, arguments)
    except PirError:  # the composite may ask more of its operands than a spelling does
        return None
    if result is not None and result.value.op:
        silence([result.value.op])  # the program has its own prints, if it is meant to have any
    return reshaped(result, site.value.shape) if result is not None and site.fits(result.type) else None


def _only_measures(user: Operation, value: Value) -> bool:
    read = zip(user.body.block.arguments, user.operands, strict=True) if user.body else None
    return read is not None and not any(argument.user_count for argument, x in read if x is value)


def is_worthwhile(site: Site) -> bool:
    """Whether it is more than one composite already, and most of its work ends with it. No product is done twice."""
    computing = site.computing
    if not computing or (len(computing) == 1 and computing[0].body and not site.is_regrouped(computing[0])):
        return False
    staying = _staying(site)
    work = [op for op in computing if not all(site.graph.node(x).scales for x in op.results)]
    kept = [op for op in work if op in staying]
    repeats_product = any(site.graph.node(x).kind in _PRODUCTS for op in kept for x in op.results)
    return 2 * len(kept) <= len(work) and not repeats_product


def _staying(site: Site) -> list[Operation]:
    """The covered ops that something else needs."""

    def is_used_outside(value: Value) -> bool:
        return any(user not in site.ops and not _only_measures(user, value) for user in value.users)

    used = [op for op in site.ops if any(x is not site.value and is_used_outside(x) for x in op.results)]
    return cone(used, lambda op: [x.op for x in op.operands if x.op and x.op in site.ops])
