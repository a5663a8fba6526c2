"""A model's inner values, each under the source node that it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pir import Operation
from pir.dtypes import Array
from pir.errors import Location
from pir.interpreter import Interceptor
from pirkit.check.arithmetic import as_written
from pirkit.check.model import Model
from pirkit.formats.onnx_import.ordering import label
from pirkit.formats.onnx_nodes import names_read, origin_of

_MOST_ELEMENTS = 1 << 23


class Probe(NamedTuple):
    """A value that one source node hands to others."""

    keys: tuple[str, ...]
    """What it may be known by in the other model, the source node first."""
    array: Array


@dataclass
class Probed:
    probes: list[Probe] = field(default_factory=list)
    rules: defaultdict[str, list[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(list))
    """For each source node, the chains of rules that made its ops."""
    is_cut_short: bool = False
    """Whether the later values were left out, to bound the memory."""

    @property
    def sources(self) -> set[str]:
        return {probe.keys[0] for probe in self.probes}


def probe_model(model: Model, feed: Mapping[str, Array], sources: Set[str] | None) -> Probed:
    """The values of these source nodes, or of all."""
    if not model.in_onnxruntime or not model.file:
        return probe_program(model, feed)
    graph, probed = model.file.model.graph, Probed()
    origins = [origin_of(node) if model.is_written_by_pirkit else Location(label(node)) for node in graph.node]
    readers: defaultdict[str, set[str | None]] = defaultdict(set, {x.name: {None} for x in graph.output})
    for node, origin in zip(graph.node, origins, strict=True):
        probed.rules[origin.source].append(origin.rules)
        for name in names_read(node):
            readers[name].add(origin.source)
    keys = {
        name: (origin.source, label(node) if model.is_written_by_pirkit else f"the tensor {name}")
        for node, origin in zip(graph.node, origins, strict=True)
        for name in node.output
        if name and readers[name] - {origin.source} and (sources is None or origin.source in sources)
    }
    arrays = model.values(feed, keys)
    probed.probes = [Probe(keys[name], arrays[name]) for name in keys if name in arrays]
    return probed


def probe_program(model: Model, feed: Mapping[str, Array], arithmetic: Interceptor = as_written) -> Probed:
    probed, held = Probed(), 0

    def observe(op: Operation, arrays: Sequence[Array]) -> None:
        nonlocal held
        source = op.location.source
        probed.rules[source].append((*op.location.rules, op.name) if op.body else op.location.rules)
        for result, array in zip(op.results, arrays, strict=True):
            if any(user.location.source != source for user in result.users):
                held += array.size
                probed.is_cut_short = held > _MOST_ELEMENTS
                probed.probes += [] if probed.is_cut_short else [Probe((source,), np.asarray(array))]

    model.interpret(feed, arithmetic, observe)
    return probed
