"""Dims as PyTorch's sizes: ints, SymInts, or the proxies of a graph that computes them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from pir import dims
from pir.dims import Atom, Dim, SymDim


def evaluated(dim: Dim, sizes: Mapping[SymDim, Any]) -> Any:
    """`dims.evaluate` without a branch on any size, which would add a guard."""
    if isinstance(dim, int):
        return dim
    terms = (
        functools.reduce(operator.mul, [*(_atom(atom, sizes) for atom in atoms), *[scale] * (scale != 1 or not atoms)])
        for atoms, scale in dim.terms.items()
    )
    return functools.reduce(operator.add, terms)


def _atom(atom: Atom, sizes: Mapping[SymDim, Any]) -> Any:
    if atom.kind == "symbol":
        return sizes[dims.from_atom(atom)]
    operands = [evaluated(operand, sizes) for operand in atom.operands]
    if atom.kind == "positive_part":
        return torch.sym_max(operands[0], 0)
    if atom.kind == "broadcast":  # each is 1 or one and the same number, which may be 0
        largest, least = (functools.reduce(extreme, operands) for extreme in (torch.sym_max, torch.sym_min))
        return largest * torch.sym_min(least, 1)
    top, bottom = operands
    may_be_zero = dims.is_nonnegative(atom.operands[1]) and not dims.is_nonnegative(atom.operands[1] - 1)
    return top // torch.sym_max(bottom, 1) * torch.sym_min(bottom, 1) if may_be_zero else top // bottom


open_sizes: ContextVar[dict[SymDim, Any]] = ContextVar("pirkit_torch_sizes")
"""The proxy of each size that the open graph has so far."""


def size(dim: Dim) -> Any:
    known = open_sizes.get()
    if isinstance(dim, SymDim) and dim not in known:
        known[dim] = evaluated(dim, known)
    return dim if isinstance(dim, int) else known[dim]


def sizes(shape: Iterable[Dim]) -> list[Any]:
    return list(map(size, shape))
