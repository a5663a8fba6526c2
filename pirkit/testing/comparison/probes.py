"""A model's inner values, each under the source node that it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from pir import Operation, Program
from pir.dtypes import Array
from pir.errors import Location
from pir.interpreter import run_observed
from pirkit.formats.onnx_export.protos import PRODUCER, origin_of
from pirkit.formats.onnx_import.ordering import label, names_read
from pirkit.testing.comparison.session import Session, without_external_data


class Probe(NamedTuple):
    """A value that one source node hands to others."""

    keys: tuple[str, ...]
    """What it may be known by in the other model, the source node first."""
    array: Array


class Probed(NamedTuple):
    probes: list[Probe]
    rules: Mapping[str, list[tuple[str, ...]]]
    """For each source node, the chains of rules that made its ops."""


def probe_program(prog: Program, feed: Mapping[str, Array]) -> Probed:
    probes: list[Probe] = []
    rules: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)

    def observe(op: Operation, arrays: Sequence[Array]) -> None:
        source = op.location.source
        rules[source].append((*op.location.rules, op.name) if op.body else op.location.rules)
        for result, array in zip(op.results, arrays, strict=True):
            if any(user.location.source != source for user in result.users):
                probes.append(Probe((source,), np.asarray(array)))

    run_observed(prog.clone(), feed, observe)
    return Probed(probes, rules)


def probe_session(session: Session, feed: Mapping[str, Array]) -> Probed:
    model = without_external_data(session.path)
    is_lowered = model.producer_name == PRODUCER
    origins = [origin_of(node) if is_lowered else Location(label(node)) for node in model.graph.node]
    readers: defaultdict[str, set[str | None]] = defaultdict(set, {x.name: {None} for x in model.graph.output})
    rules: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for node, origin in zip(model.graph.node, origins, strict=True):
        rules[origin.source].append(origin.rules)
        for name in names_read(node):
            readers[name].add(origin.source)
    keys = {
        name: (origin.source, label(node) if is_lowered else f"the tensor {name}")
        for node, origin in zip(model.graph.node, origins, strict=True)
        for name in node.output
        if name and readers[name] - {origin.source}
    }
    returned = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in keys if name not in returned)
    arrays = session.run(feed, edited=model)
    return Probed([Probe(keys[name], arrays[name]) for name in keys if name in arrays], rules)
