"""Choosing among proposals, largest first, and putting each that is solved and confirmed in place."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from passes.raising.canonical import NUMBER, Canonical, Node
from passes.raising.confirming import Confirmer
from passes.raising.matching import Matcher, Proposal
from passes.raising.sites import Site
from passes.raising.solving import Solution, Solver
from passes.raising.templates import Arguments, Formula, Template, Trace, traced
from passes.raising.terms import OPAQUE, Literals, Term, Terms
from pir import Block, Operation, PirError, Tensor, Value
from pir.attributes import attribute_key
from pir.composite import COMPOSITE_TABLE
from pir.copying import Copier
from pir.primitives.reductions import REDUCTIONS
from pir.rewrite import Custom, Driver, Match, Replacement, Rewrite, Transaction
from pir.rewrite.replacement import needed_ops, requirements_of
from pir.types import TensorType

Accepts = Callable[[Sequence[Operation], Sequence[Operation]], bool]
"""Has the last word on the ops of a raise, given those that they would replace."""

_MOST_SOLUTIONS = 12
_MOST_ROUNDS = 3
_PRODUCTS = ("matmul", "conv")
_HEAVY = frozenset({*_PRODUCTS, *REDUCTIONS, "unfold", "fold", "gather", "scatter", "argsort", "cumsum"})


class Raiser:
    def __init__(
        self,
        formulas: Sequence[Formula],
        literals: Literals,
        edits: Transaction,
        is_wanted: Callable[[Template], bool],
        accepts: Accepts,
    ) -> None:
        self._formulas, self._literals, self._edits = formulas, literals, edits
        self._is_wanted, self._accepts = is_wanted, accepts
        self._order = {formula: place for place, formula in enumerate(formulas)}
        self.raised: dict[Operation, None] = {}
        self.relied_on: set[Value] = set()
        """The weights whose numbers are now built in."""
        self._confirmer = Confirmer()
        self._traces: dict[Hashable, Trace | None] = {}
        self._solutions: dict[Hashable, Iterator[Solution]] = {}
        self._respelt = False

    def run(self, entry: Block) -> None:
        for block in entry.nested_blocks():
            is_gradient = any(each.parent and each.parent.name == "custom_vjp" for each in block.ancestors())
            for _ in range(0 if is_gradient else _MOST_ROUNDS):
                self._respelt = False
                self._round(block)
                if not self._respelt:  # otherwise a larger rule may now find its own body
                    break

    def _round(self, block: Block) -> None:
        terms, canonical = Terms(block.ops, self._literals), Canonical()
        terms.required = requirements_of(op for op in block.ops if op.name == "require")
        values: dict[Node, list[Value]] = {}
        for op in block.ops:
            for value in op.results:
                values.setdefault(canonical[terms[value]], []).append(value)
        matcher = Matcher(self._templates({node.kind for node in canonical.all_nodes()}))
        groups: dict[tuple[int, Node], list[Proposal]] = {}
        for node in values:
            for proposal in matcher.proposals(node) if node.kind not in (NUMBER, OPAQUE) else ():
                groups.setdefault((proposal.size, node), []).append(proposal)
        done: set[Operation] = set()
        for size, node in sorted(groups, key=lambda group: (-group[0], -group[1].serial)):
            for value in reversed(values[node]):
                if value.block and value.user_count:
                    self._raise_at(value, groups[size, node], terms, canonical, done)

    def _templates(self, kinds: set[str]) -> Iterator[Template]:
        """Those whose ops the block has. A flag may change which functions a rule uses, but seldom its heavy ops."""
        for formula in self._formulas:
            needs = [outline.kinds & _HEAVY for _, outline in formula.bases]
            if not formula.rule.is_built_in or any(each <= kinds for each in needs):
                yield from (each for each in formula.templates if each.outline.kinds <= kinds and self._is_wanted(each))

    def _raise_at(
        self, value: Value, proposals: Sequence[Proposal], terms: Terms, canonical: Canonical, done: set[Operation]
    ) -> None:
        views, term = set(), terms[value]
        while viewed := canonical.viewed(term):
            views.add(term.name)
            term = viewed
            if term.type.dtype.itemsize < value.dtype.itemsize:
                return  # the result is rounded before this cast
        views -= {"identity", "cast"}
        sites: dict[Hashable, Site | None] = {}
        viable = []
        for proposal in proposals:
            # The result of a composite is taken as it is, whatever views its body ends with.
            if views <= proposal.template.last_views or (
                value.op and value.op.body and not _is_view(value, terms, canonical)
            ):
                if (key := tuple(proposal.holes.items())) not in sites:
                    site = Site(terms, canonical, value, proposal.holes)
                    sites[key] = site if site.is_closed and done.isdisjoint(site.ops) and _is_worthwhile(site) else None
                if site_at_hand := sites[key]:
                    viable.append((site_at_hand, proposal))
        for site, proposal in sorted(viable, key=lambda each: self._rank(*each)):
            for solution in itertools.islice(self._solved(site, proposal.template), _MOST_SOLUTIONS):
                if op := self._applied(site, proposal.template, solution):
                    done.add(op)
                    return

    def _rank(self, site: Site, proposal: Proposal) -> tuple[int, ...]:
        """Among proposals of one size: a user's rule, one in the site's own primitives, one with few parameters."""
        formula = proposal.template.formula
        own, used = (
            {x.name for x in terms if _computes(x)} for terms in (proposal.template.outline.trace.terms, site.covered)
        )
        is_built_in = COMPOSITE_TABLE[formula.name].is_built_in
        count = len(COMPOSITE_TABLE[formula.name].signature.parameters)
        return proposal.absorbed, is_built_in, own != used, count, self._order[formula]

    def _solved(self, site: Site, template: Template) -> Iterator[Solution]:
        """Layers are alike, so the search for one serves them all."""
        key = template, site.key
        if key not in self._solutions:
            solver = Solver(site, template, functools.partial(self._trace, template.formula))
            self._solutions[key] = itertools.tee(solver.solutions(), 1)[0]
        return copy.copy(self._solutions[key])

    def _trace(self, formula: Formula, arguments: Arguments) -> Trace | None:
        key = formula, *(x if isinstance(x, TensorType) else attribute_key(x) for x in arguments.values())
        if key not in self._traces:
            self._traces[key] = traced(formula.rule, arguments)
        return self._traces[key]

    def _applied(self, site: Site, template: Template, solution: Solution) -> Operation | None:
        formula, root = template.formula, site.value.op
        assert root is not None
        choices = {name: site.choices(template, name)[place] for name, place in solution.operands.items()}
        made: list[Operation] = []

        def build() -> Tensor | None:
            arguments = {**template.arguments, **solution.attributes}
            arguments |= {name: site.tensor(choice) for name, choice in choices.items()}
            site.computed.clear()
            try:
                result = formula.build(site, **arguments) if formula.build else _called(formula.name, arguments)
            except PirError:
                return None
            return result if result is not None and result.type == site.value.type else None

        def is_sound(replacement: Replacement) -> bool:
            ops = needed_ops(replacement.ops, replacement.new)
            op = next((each for each in reversed(ops) if each.name == formula.name), None)
            if (
                op is None
                or not site.implies(ops)
                or not self._accepts(ops, [each for each, does in site.ops.items() if does])
            ):
                return False
            site.terms.add(replacement.ops)
            constants = self._confirmer.confirm(site.root, site.terms[replacement.new[0]], site.is_operand)
            if constants is not None:
                made.append(op)
                self.relied_on.update(term.weight for term in constants if term.weight)
                site.terms[replacement.new[0]] = site.root
            return constants is not None

        covered = [
            *site.ops,
            *(
                x.op
                for x in site.values.values()
                if x.op and x.op not in site.ops and _is_view(x, site.terms, site.canonical)
            ),
        ]
        match = Match((site.value,), root, (), {}, covered)
        rewrite = Rewrite(build, [Custom(None, lambda _: [match])])
        rewrite.name = f"raise {formula.name}"
        Driver([rewrite], self._edits, erase_dead=True, once=True, accepts=is_sound).run([root])
        if not made:
            return None
        self._release(site)
        self.raised[made[0]] = None
        self._respelt |= formula.build is not None and formula.name in _PARTS
        return made[0]

    def _release(self, site: Site) -> None:
        """An op that takes a covered value only for its shape would keep it alive, so it is taken apart."""
        for op in site.ops:
            for user in [user for x in op.results for user in x.users if _only_measures(user, x)] if op.block else ():
                Driver([_INLINE], self._edits, erase_dead=True, once=True).run([user])


_PARTS = ("softmax", "log_softmax", "softplus", "gelu", "layer_norm")


def _inlined(op: Operation) -> list[Value]:
    assert op.body is not None and op.block is not None
    copier = Copier(dict(zip(op.body.block.arguments, op.operands, strict=True)))
    for inner in op.body.block.ops:
        copier.op(inner, op.block, op)
    return [copier.values[result] for result in op.body.block.results]


_INLINE = Rewrite(_inlined, [Custom(None, lambda op: (Match(op.results, op, (op,)),))], bitwise=True)


def _called(name: str, arguments: Mapping[str, Any]) -> Tensor:
    composite = COMPOSITE_TABLE[name]
    result: Tensor = composite.apply(composite, arguments)
    return result


def _computes(term: Term) -> bool:
    return bool(term.operands) and term.name not in ("reshape", "broadcast", "stretch", "identity", "cast", "transpose")


def _is_view(value: Value, terms: Terms, canonical: Canonical) -> bool:
    node = canonical.nodes.get(terms[value])
    return bool(value.op) and any(canonical.nodes.get(terms[x]) is node for x in value.op.operands)  # type: ignore[union-attr]


def _only_measures(user: Operation, value: Value) -> bool:
    arguments = user.body.block.arguments if user.body else ()
    return bool(arguments) and not any(
        own.user_count for own, x in zip(arguments, user.operands, strict=True) if x is value
    )


def _is_worthwhile(site: Site) -> bool:
    """Whether it is more than one composite already, and most of its work ends with it. No product is done twice."""
    computing = [op for op, computes in site.ops.items() if computes]
    if len(computing) == 1 and computing[0].body and not site.is_regrouped(computing[0]):
        return False
    staying: set[Operation] = set()
    pending = [
        op
        for op in site.ops
        for x in op.results
        if x is not site.value and any(user not in site.ops and not _only_measures(user, x) for user in x.users)
        if op is not site.value.op or len(op.results) == 1
    ]
    for op in pending:
        if op not in staying:
            staying.add(op)
            pending += [x.op for x in op.operands if x.op in site.ops and x.op]
    kept = [op for op in computing if op in staying]
    repeats_product = any(site.canonical.nodes[site.terms[x]].kind in _PRODUCTS for op in kept for x in op.results)
    return bool(computing) and 2 * len(kept) <= len(computing) and not repeats_product
