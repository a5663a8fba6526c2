"""Checking the options of an export against the program, and making its target of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pir import Operation, Program
from pir.composite import COMPOSITE_TABLE
from pir.errors import ArgumentError, did_you_mean
from pirkit.formats.exporting import check_options
from pirkit.formats.onnx_export.nodes import WHOLE_AS
from pirkit.formats.onnx_export.target import OnnxTarget
from pirkit.formats.onnx_foreign import written_ops
from pirkit.formats.onnx_functions import user_rule
from pirkit.formats.onnx_limits import Description, Limits, OpList, described, op_type_of
from pirkit.formats.onnx_nodes import SOURCE
from pirkit.formats.onnx_schemas import NEWEST_OPSET, OLDEST_OPSET, first_opset, opset_for, standard_op
from pirkit.formats.onnxruntime_ops import RETIRED, RETIRED_IN, onnxruntime_op

DEFAULT_OPSET = 18

_OPTIONS = [
    "target",
    "opset",
    "keep",
    "shape",
    "narrow",
    "allow_approximate",
    "freeze",
    "fallback",
    "raising",
    "limits",
    "metadata",
    "external_data",
]


def check_onnx_options(unknown: Iterable[str], shape: object, metadata: object, **switches: object) -> None:
    check_options("ONNX", _OPTIONS, unknown, shape, **switches)
    is_text = isinstance(metadata, Mapping) and all(isinstance(x, str) for pair in metadata.items() for x in pair)
    if metadata is not None and not is_text:
        raise ArgumentError(f"metadata must map strings to strings, but is {metadata!r}")


@dataclass(frozen=True)
class Goal:
    """All of a target but its final opset."""

    description: Description
    opset: int
    is_pinned: bool
    narrow: bool = False
    keep: Mapping[str, list[str]] | None = None
    present: frozenset[str] = frozenset()
    """The op types that the model's nodes and composites could stay as."""
    older: int | None = None
    """The source's opset, if it has a node that can stay as it is only there."""

    def target(self, opset: int) -> OnnxTarget:
        ops, limits, on_every_tensor = self.description
        kept = None if self.keep is None else frozenset(itertools.chain(*self.keep.values()))
        ops = None if ops is None else ops | (kept or frozenset())
        return OnnxTarget(ops, opset, self.narrow, None if ops else kept, limits, **on_every_tensor)

    def unkept(self, written: Collection[str], opset: int) -> list[str]:
        notes = []
        for name, kinds in (self.keep or {}).items():
            first = min((later for each in kinds if (later := first_opset(each, opset))), default=opset)
            if not any(each.rpartition(".")[2] in written for each in kinds):
                why = f"it needs opset {first}" if first > opset else "the model has no op that fits it"
                notes.append(f"kept no {name}: {'the model has none' if self.present.isdisjoint(kinds) else why}")
        return notes


def goal_of(
    prog: Program,
    target: OpList | None,
    opset: int | None,
    keep: Iterable[str] | None,
    narrow: bool,
    predicates: Mapping[str, Callable[[Operation], object]] | None,
    fallback: bool,
) -> Goal:
    ops = list(prog.walk())
    foreign = [each for op in ops if op.name == "foreign" for each in written_ops(op.attributes)]
    own_types = [op_type for _, op_type, _ in foreign]
    if target is None and fallback:
        raise ArgumentError("a fallback needs a target")
    description = Description(None, {}, {}) if target is None else described(target, own_types)
    if predicates is not None and not (isinstance(predicates, Mapping) and all(map(callable, predicates.values()))):
        raise ArgumentError(f"limits must map op types to predicates, but is {predicates!r}")
    for name, predicate in (predicates or {}).items():
        op_type = op_type_of(name, own_types, "limits: ")
        description.limits[op_type] = replace(description.limits.get(op_type, Limits()), predicate=predicate)
    pinned = opset if opset is not None else next((version for domain, _, version in foreign if not domain), None)
    if pinned is not None and (type(pinned) not in (int, np.int64) or not OLDEST_OPSET <= pinned <= NEWEST_OPSET):
        raise ArgumentError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, but is {pinned!r}")
    sources = [(op, op.attributes["source"]) for op in ops if op.name == SOURCE]
    inside = [inner for op, _ in sources if op.body for inner in op.body.block]
    present = frozenset(x.op_type for _, x in sources).union(*(WHOLE_AS.get(op.name, ()) for op in ops + inside))
    kept = None if keep is None else kept_op_types(keep, own_types)
    goal = Goal(description, int(pinned or DEFAULT_OPSET), pinned is not None, narrow, kept, present)
    if goal.is_pinned:
        return goal
    named = goal.target(DEFAULT_OPSET)
    staying = [(op, each) for op, each in sources if fallback or named.names(each.op_type)]
    opset = max([opset_for(ops, DEFAULT_OPSET, named.dtypes), *(each.version for _, each in staying)])
    are_current = all(each.attributes_in(opset, op) is not None for op, each in staying)
    own = max([OLDEST_OPSET, *(each.version for _, each in sources)])
    if own < RETIRED_IN and any(map(named.names, present.intersection(RETIRED))):
        opset = RETIRED_IN - 1
    return replace(goal, opset=opset, older=None if are_current else own)


def kept_op_types(keep: Iterable[str], own_types: Collection[str] = ()) -> dict[str, list[str]]:
    """For each name in `keep`, which is ONNX's, a composite's or among `own_types`, the op types that it stands for."""
    found = {}
    keep = keep.replace(",", " ").split() if isinstance(keep, str) else keep
    for name in keep if isinstance(keep, Iterable) else [keep]:
        if not isinstance(name, str):
            raise ArgumentError(f"keep must hold the names of ops, but holds {name!r}")
        if (own := name.replace("::", ".").rpartition(".")[2]) in own_types:
            found[name] = [own]
        elif name in WHOLE_AS or (not standard_op(name) and name.lower() in WHOLE_AS):
            found[name] = WHOLE_AS[name.lower()]
        elif op_type := standard_op(name) or onnxruntime_op(name):
            found[name] = [op_type]
        elif "." in (listed := name.replace("::", ".")) and user_rule(*listed.rsplit(".", 1)):
            found[name] = [listed]
        elif name in COMPOSITE_TABLE:
            raise ArgumentError(f"cannot keep {name}: ONNX has no op for it")
        else:
            known = [*WHOLE_AS, *itertools.chain(*WHOLE_AS.values()), *own_types]
            raise ArgumentError(f"cannot keep {name!r}: no op has that name{did_you_mean(name, known)}")
    return found
