"""Cutting a program that computes results and gradients in two, for a caller that has the cotangents only later."""

from __future__ import annotations

from collections.abc import Collection, Container

import networkx as nx

from passes.checkpoints import Costs
from passes.pruning import prune
from pir import Operation, Program, Value, dtypes
from pir.program import copy_program
from pir.silencing import silence

_PRICE = 12
"""What it costs to write a byte now and read it later, in units of work."""


def split_gradient(
    joint: Program, cotangents: Collection[str], results: Collection[str], costs: Costs, unsaved: Container[Value] = ()
) -> tuple[Program, Program]:
    """The forward and the backward part of a lowered program, in which no size depends on data.

    The first lacks the inputs `cotangents`, and gives the outputs `results` and then the saved activations. The second
    takes those after all the inputs, and gives the other outputs. What is cheaper to compute again is not saved,
    nor are the values in `unsaved`, if there is any other way. `joint` itself becomes the first part.
    """
    forward, backward = joint, copy_program(joint, joint.state)
    late = _dependents(forward, cotangents)
    saved = _worth_saving(forward, late, results, costs, unsaved)
    twins = {
        mine: other
        for a, b in zip(forward.entry.ops, backward.entry.ops, strict=True)
        for mine, other in zip(a.results, b.results, strict=True)
    }
    silence(twin for op, twin in zip(forward.entry.ops, backward.entry.ops, strict=True) if op not in late)
    forward.remove_results("output", joint.outputs.keys() - results)
    backward.remove_results("output", results)
    for number, value in enumerate(saved):
        forward.set_result("output", f"saved {number}", value)
        twins[value].replace_uses(backward.declare("input", f"saved {number}", value.type))
    for op in reversed(late):
        op.erase()
    forward.remove_arguments(cotangents)
    prune(forward)
    prune(backward)
    return forward, backward


def _used(op: Operation) -> list[Value]:
    return [*op.operands, *op.captures()]


def _dependents(prog: Program, inputs: Collection[str]) -> dict[Operation, None]:
    values, found = {prog.inputs[name] for name in inputs}, dict[Operation, None]()
    for op in prog.entry.ops:
        if not values.isdisjoint(_used(op)):
            found[op] = None
            values.update(op.results)
    return found


def _leading_to(prog: Program, values: Collection[Value]) -> list[Operation]:
    needed, found = set(values), []
    for op in reversed(prog.entry):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(_used(op))
    return found[::-1]


def _worth_saving(
    prog: Program, late: Collection[Operation], results: Collection[str], costs: Costs, unsaved: Container[Value]
) -> list[Value]:
    """A minimum cut. On the sink's side are the ops that the backward part runs, and the values that it has."""
    early = {op: None for op in _leading_to(prog, [prog.outputs[name] for name in results]) if op not in late}
    values = [value for op in early for value in op.results]
    nodes = {thing: number for number, thing in enumerate([*early, *values])}  # numbers make the cut repeatable
    source, sink = -1, -2
    network = nx.DiGraph()
    network.add_nodes_from([source, sink])
    for op in early:
        is_slow = op.regions or len(op.results) != 1 or op.name == "argsort"
        work = None if is_slow else costs.work(op)
        network.add_edge(source, nodes[op], **({} if work is None else {"capacity": work}))
        network.add_edges_from((nodes[value], nodes[op]) for value in _used(op) if value in nodes)
        for value in op.results:
            price = _PRICE * costs.memory(value) + (work == 0)  # of equal cuts, the one that copies no view
            is_barred = (value in unsaved or value.dtype in dtypes.NARROW) and not is_slow
            network.add_edge(nodes[op], nodes[value], **({} if is_barred else {"capacity": price}))
    gradients = [value for name, value in prog.outputs.items() if name not in results]
    others = (op for op in (*_leading_to(prog, gradients), *late) if op not in early)
    needed = [*gradients, *(value for op in others for value in _used(op))]
    network.add_edges_from((nodes[value], sink) for value in needed if value in nodes)
    _, (_, later) = nx.minimum_cut(network, source, sink, flow_func=nx.flow.boykov_kolmogorov)
    return [value for op in early if nodes[op] not in later for value in op.results if nodes[value] in later]
