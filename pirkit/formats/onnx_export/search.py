"""Finding, among an op's forms, the first that the target can have. Forms use other ops, so this is a search."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pir import Block, Tensor, dtypes
from pir.attributes import attribute_key
from pir.composite import COMPOSITE_TABLE, fill_slots
from pir.dtypes import Array
from pir.errors import Location, PirError
from pir.types import TensorType
from pirkit.formats.onnx_export.builder import Builder
from pirkit.formats.onnx_export.folding import constant_data, folded, uniform_data
from pirkit.formats.onnx_export.forms import COPY, FORMS, NARROWING, Form, traced
from pirkit.formats.onnx_export.gaps import FIX_SIZES, Gap
from pirkit.formats.onnx_export.graph import Node, Term, Wire, as_term
from pirkit.formats.onnx_export.target import Lacking, Target
from pirkit.formats.user_rewrites import USER_REWRITES

_MOST_REENTRIES = 2
_GIVE_REAL_TENSORS = frozenset({"broadcast", "stretch", COPY, NARROWING})
"""Their result must have the whole shape, not be an implicit broadcast."""
_RANKS = {"row": 0, "user": 1, "rewrite": 2}


class Call(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    """For a composite, all its arguments, with a `Slot` for each operand."""
    results: tuple[TensorType, ...]
    is_composite: bool = False


class _Job(NamedTuple):
    """A call on these operands."""

    call: Call
    terms: Sequence[Term]
    uniform: tuple[Array | None, ...]
    """For each operand, the number that its forms may take every element to be."""
    signature: Hashable
    """All that the trace of a form depends on."""


class Approximated(NamedTuple):
    op: str
    form: Form
    location: Location


class _Mode(NamedTuple):
    target: Target
    portable: bool
    approximate: bool


class Search:
    def __init__(
        self, builder: Builder, run_block: Callable[[Block, Sequence[Term]], list[Term]], allow_approximate: bool
    ) -> None:
        self.builder, self.allow_approximate = builder, allow_approximate
        self.approximated: dict[Wire, list[Approximated]] = {}
        self.diagnoses = True
        """Whether to work out what would close each gap, which takes many searches."""
        self.depth = 0
        """How many forms are being tried."""
        self.opset_for_whole = builder.target.opset
        """The first opset in which every composite could stay whole that the user wants to."""
        self._run_block = run_block
        self._approximate = False
        self._active_calls: set[Hashable] = set()
        self._active_forms: Counter[Form] = Counter()
        self._traces: dict[Hashable, Block | None] = {}
        self._chosen: dict[Hashable, Form] = {}
        self._failed: dict[Hashable, Lacking] = {}
        self._asked_for: dict[str, None] = {}
        self._placeholders: list[Node] = []
        self._gaps: dict[Hashable, Gap] = {}

    def settle(self, call: Call, terms: Sequence[Term]) -> list[Term]:
        """The call's results. Inside a form a failure raises; outside, a placeholder notes it, to report them all."""
        if self.depth:
            return self._first_fitting(call, terms, self._forms(call))
        if results := self.try_settling(call, terms):
            return results
        forms = self._forms(call)
        if not self.diagnoses:
            return self.placeholder(Gap(call.name), terms, call.results)
        key = call.name, tuple((term.type.dtype, bool(term.type.symbols)) for term in terms)
        if key not in self._gaps or not self._closes(call, terms, forms, self._gaps[key].add):
            self._gaps[key] = self._diagnosed(call, terms, forms)
        return self.placeholder(self._gaps[key], terms, call.results)

    def try_settling(self, call: Call, terms: Sequence[Term]) -> list[Term] | None:
        for approximate in (False, True) if self.allow_approximate else (False,):
            for portable in (True, False):
                with suppress(Lacking), self._in_mode(_Mode(self.builder.target, portable, approximate)):
                    return self._first_fitting(call, terms, self._forms(call))
        return None

    def composite(
        self, call: Call, terms: Sequence[Term], built_in: bool, body: Callable[[], list[Term]]
    ) -> list[Term]:
        """A composite's results by one of its forms, or else by its `body`."""
        forms = [form for form in self._forms(call) if built_in or form.kind == "user"]
        with suppress(Lacking):
            return self._first_fitting(call, terms, forms)
        if self.allow_approximate and not self.depth and any(form.bound for form in forms):
            with suppress(Lacking), self._trying():
                return body()
            with suppress(Lacking), self._in_mode(_Mode(self.builder.target, True, True)):
                return self._first_fitting(call, terms, forms)
        fitting = (f.whole_as for f in forms if f.whole_as and self._closes(call, terms, [f], [f.whole_as]))
        with self.offering_whole(fitting):
            return body()

    @contextmanager
    def offering_whole(self, op_types: Iterable[str]) -> Iterator[None]:
        """Let the gaps found inside tell that the first of these would keep their composite whole."""
        gaps_before = len(self._placeholders)
        yield
        made = self._placeholders[gaps_before:]
        if made and self.diagnoses and (whole_as := next(iter(op_types), "")):
            for node in made:
                node.gap = node.gap._replace(whole_as=whole_as) if node.gap else None

    def placeholder(self, gap: Gap, terms: Sequence[Term], results: Sequence[TensorType]) -> list[Term]:
        stored = [self.builder.target.stored(result.dtype) for result in results]
        node = self.builder.new_node(gap.op, [term.wire for term in terms], stored, {})
        node.gap = gap
        self._placeholders.append(node)
        return list(map(as_term, node.outputs, results))

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """For a job that cannot lead back to the forms that are being tried, so may use them again."""
        active, self._active_forms = self._active_forms, Counter()
        try:
            yield
        finally:
            self._active_forms = active

    def _forms(self, call: Call) -> list[Form]:
        kept = self.builder.target.kept
        forms = [f for f in FORMS.get(call.name, ()) if not f.whole_as or kept is None or f.whole_as in kept]
        forms += [_user_form(*rewrite) for rewrite in USER_REWRITES.get(call.name, ())]
        return sorted(forms, key=lambda form: (form.bound is not None, _RANKS[form.kind]))

    def _first_fitting(self, call: Call, terms: Sequence[Term], forms: Sequence[Form]) -> list[Term]:
        if not forms:
            raise Lacking(call.name, f"ONNX has no form of {call.name}")
        uniform = tuple(None if call.name in _GIVE_REAL_TENSORS else uniform_data(term) for term in terms)
        signature = call.name, attribute_key((call.attributes, uniform)), call.results, *(term.type for term in terms)
        mode = _Mode(self.builder.target, self.builder.portable, self._approximate)
        key = signature, mode, *((term.stored, term.wire.data is None) for term in terms)
        if key in self._active_calls:
            raise Lacking(call.name, f"every form of {call.name} leads back to it", about_dtype=True)
        if key in self._failed:
            raise self._failed[key].with_traceback(None)
        remembered = [self._chosen[key]] if key in self._chosen else []
        lacks: list[Lacking] = []
        failures_before = len(self._failed)
        self._active_calls.add(key)
        try:
            found = self._in_turn([*remembered, *forms], _Job(call, terms, uniform, signature), lacks)
        finally:
            self._active_calls.remove(key)
        if found:
            while len(self._failed) > failures_before:  # they may have failed only for want of this call
                self._failed.popitem()
            self._chosen[key], results = found
            return results
        if not call.is_composite:
            constant = folded(self.builder, call.name, call.attributes, terms, call.results[0], forced=True)
            if constant and _serves(call, constant):
                return [constant]
        none_applies = Lacking(call.name, f"ONNX has no form of {call.name} for these operands", about_dtype=True)
        main_lack = min(lacks, key=lambda lack: (not lack.is_addable, lack.about_dtype), default=none_applies)
        if self.depth:
            self._failed[key] = main_lack
        else:
            self._failed.clear()
        raise main_lack

    def _in_turn(self, pending: list[Form], job: _Job, lacks: list[Lacking]) -> tuple[Form, list[Term]] | None:
        """The first form that works, and its results. What those before it lacked is added to `lacks`."""
        while pending:
            form = pending.pop(0)
            try:
                if (results := self._attempt(form, job)) is not None:
                    return form, results
            except Lacking as lack:
                lacks.append(lack)
                if lack.opset and lack.op_type == form.whole_as and self.builder.target.names(lack.op_type):
                    self.opset_for_whole = max(self.opset_for_whole, lack.opset)
                if lack.is_addable:
                    self._asked_for[lack.op_type] = None
                if lack.about_dtype and form.kind == "row":
                    pending.sort(key=lambda later: not later.widens)
        return None

    def _attempt(self, form: Form, job: _Job) -> list[Term] | None:
        call, terms, uniform, signature = job
        if (form.bound and not self._approximate) or self._active_forms[form] >= _MOST_REENTRIES:
            return None
        builder, outer = self.builder, self.builder.location
        if form.whole_as and not _may_stay_whole(form.whole_as, call, terms, builder.target):
            return None
        if form.label:
            builder.location = Location(outer.source, (*outer.rules, f"{call.name} by {form.label}"))
        self._active_forms[form] += 1
        try:
            if (form, signature) not in self._traces:
                types = [term.type for term in terms]
                block = traced(form, _caller(call), types, uniform, call.results, builder.target)
                self._traces[form, signature] = block
            if (block := self._traces[form, signature]) is None:
                return None
            with self._trying():
                results = self._run_block(block, terms)
        except PirError as error:
            error.location = builder.location
            raise
        finally:
            self._active_forms[form] -= 1
            builder.location = outer
        if not _serves(call, results[0]):
            return None
        if form.bound:
            self.approximated.setdefault(results[0].wire, []).append(Approximated(call.name, form, outer))
        return results

    @contextmanager
    def _trying(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @contextmanager
    def _in_mode(self, mode: _Mode) -> Iterator[None]:
        builder = self.builder
        before = builder.target, builder.portable, self._approximate
        builder.target, builder.portable, self._approximate = mode
        try:
            yield
        finally:
            builder.target, builder.portable, self._approximate = before

    def _lack(
        self, call: Call, terms: Sequence[Term], forms: Sequence[Form], added: Sequence[str], approximate: bool = False
    ) -> Lacking | None:
        """What would still be lacking if the target had these ops too."""
        target = self.builder.target
        richer = replace(target, ops=None if target.ops is None else target.ops.union(added))
        try:
            with self._in_mode(_Mode(richer, False, approximate)):
                self._first_fitting(call, terms, forms)
        except Lacking as lack:
            return lack
        return None

    def _closes(self, call: Call, terms: Sequence[Term], forms: Sequence[Form], added: Sequence[str]) -> bool:
        return bool(added) and self._lack(call, terms, forms, added) is None

    def _diagnosed(self, call: Call, terms: Sequence[Term], forms: Sequence[Form]) -> Gap:
        wanted_opset = self.builder.wanted_opset
        self._asked_for = {}
        lack = self._lack(call, terms, forms, ())
        candidates = list(self._asked_for)
        add: list[str] = []
        while lack and lack.is_addable and lack.op_type not in add:
            add.append(lack.op_type)
            lack = self._lack(call, terms, forms, add)
        if lack:
            reason = lack.reason + (f"; pass --opset {lack.opset} or later" if lack.opset else "")
            return Gap(call.name, reason=reason, opset=lack.opset, hint=self._approximations(call, terms, forms))
        for op_type in add[::-1]:
            if self._closes(call, terms, forms, rest := [other for other in add if other != op_type]):
                add = rest
        others = [other for other in candidates if [other] != add and self._closes(call, terms, forms, [other])]
        hint = self._approximations(call, terms, forms) or (FIX_SIZES if "Shape" in add else "")
        self.builder.wanted_opset = wanted_opset
        return Gap(call.name, tuple(add), tuple(others), hint=hint)

    def _approximations(self, call: Call, terms: Sequence[Term], forms: Sequence[Form]) -> str:
        """The hint that an approximation would close the gap, if one would."""
        hint, wanted_opset = "", self.builder.wanted_opset
        approximated, self.approximated = self.approximated, {}
        if self._lack(call, terms, forms, (), approximate=True) is None:
            used = {use.form: use.op for uses in self.approximated.values() for use in uses}
            offers = "; ".join(f"{op} by {form.label}, {form.bound}" for form, op in used.items())
            hint = f"or pass --allow-approximate, for {offers}"
        self.approximated, self.builder.wanted_opset = approximated, wanted_opset
        return hint


def _serves(call: Call, result: Term) -> bool:
    if call.name == COPY and result.wire.node is None:  # a copy is wanted for its node
        return False
    return call.name not in _GIVE_REAL_TENSORS or result.stored == call.results[0].shape


def _may_stay_whole(op_type: str, call: Call, terms: Sequence[Term], target: Target) -> bool:
    """The conditions that all composites share. Unless the op is named, only the dtypes that every runtime has."""
    types = [*(term.type for term in terms), *call.results]
    floats = {each.dtype for each in types} & dtypes.FLOATS
    is_usual = floats <= {dtypes.FLOAT16, dtypes.FLOAT32} or target.names(op_type)
    is_constant = all(constant_data(term) is not None and not term.type.symbols for term in terms)
    is_empty = any(0 in each.shape for each in types)
    return target.has(op_type) and len(floats) <= 1 and is_usual and not is_empty and not is_constant


def _caller(call: Call) -> Callable[[Callable[..., Any], list[Tensor]], Any]:
    if call.is_composite:
        return lambda function, operands: COMPOSITE_TABLE[call.name].apply(
            function, fill_slots(call.attributes, operands)
        )
    return lambda function, operands: function(*operands, **call.attributes)


@functools.cache
def _user_form(function: Callable[..., Any], error_bound: float | None) -> Form:
    bound = None if error_bound is None else f"absolute error at most {error_bound:g}"
    return Form(function, "user", bound, getattr(function, "__name__", "a rewrite"))
