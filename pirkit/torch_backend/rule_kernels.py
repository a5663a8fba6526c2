"""Running a traced call of a rule on PyTorch's tensors, as they lie in memory."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from passes import grad
from passes.splitting import split_gradient
from pir import Program, Tensor, dtypes, scope
from pir.errors import Location
from pir.forks import ForkSafe
from pir.ops import broadcast_to
from pir.ops.movement import inverse_permutation, transposed
from pir.types import TensorType
from pirkit.backend.budget import costs_at
from pirkit.backend.executable import Executable
from pirkit.backend.preparation import lowered_copy
from pirkit.backend.rewriting.scores.regions import regions_in
from pirkit.formats.torch_import.rule_calls import TracedCall, inlined, traced_call
from pirkit.formats.torch_import.tensors import adopted, borrowed
from pirkit.torch_backend import ports

_USUAL_SIZE = 128
"""What a symbolic size counts as, in choosing what to save."""
_is_contiguous = torch.Tensor.is_contiguous


class _Layout(NamedTuple):
    order: tuple[int, ...]
    """The axes from the largest stride to the smallest."""
    repeated: tuple[int, ...]
    """Those that `expand` made."""


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> _Layout | None:
    """None for a tensor that is read in order: it is contiguous, or it has gaps and is copied."""
    moving = [axis for axis, size in enumerate(shape) if size != 1 and strides[axis]]
    ordered, step = sorted(moving, key=strides.__getitem__), 1
    for axis in ordered:
        if strides[axis] != step:
            return None
        step *= shape[axis]
    order = tuple(ordered.pop() if axis in moving else axis for axis in range(len(shape)))
    repeated = tuple(axis for axis, size in enumerate(shape) if size > 1 and not strides[axis])
    return _Layout(order, repeated) if repeated or order != tuple(range(len(shape))) else None


_executables: weakref.WeakSet[Executable] = weakref.WeakSet()
_turns = ForkSafe()


def _executable(program: Program, threads: int) -> Executable:
    """The others let go of their working memory, or an attribute that changes at every step would pile it up."""
    executable = Executable(lowered_copy(program), threads)
    with _turns.lock:
        for earlier in _executables:
            earlier.release_memory()
        _executables.add(executable)
    return executable


class Kernels:
    """A function of Tensors, compiled for each way in which its operands are laid out."""

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor]], types: Sequence[TensorType]) -> None:
        self._function, self._types = function, types
        self._inputs = [(str(place), each.dtype) for place, each in enumerate(types)]
        self._variants: dict[Any, tuple[Executable, list[ports.Reader]]] = {}

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        threads = torch.get_num_threads()
        layouts = None if all(map(_is_contiguous, tensors)) else tuple([_layout(x.shape, x.stride()) for x in tensors])
        run, readers = self._variants.get((layouts, threads)) or self._compiled(layouts, threads)
        if layouts:
            tensors = [read(x) for read, x in zip(readers, tensors, strict=True)]  # copies have to outlive the run
        feed = {name: borrowed(x, dtype) for (name, dtype), x in zip(self._inputs, tensors, strict=True)}
        return list(map(adopted, run(feed).values()))

    def _compiled(
        self, layouts: Sequence[_Layout | None] | None, threads: int
    ) -> tuple[Executable, list[ports.Reader]]:
        each_layout = [
            layout or _Layout(tuple(range(each.ndim)), ())
            for layout, each in zip(layouts or [None] * len(self._types), self._types, strict=True)
        ]
        with Program() as program, scope.at_location(Location()):
            operands = []
            for place, (each, (order, repeated)) in enumerate(zip(self._types, each_layout, strict=True)):
                # A symbol has to come from some input, so such an axis is given as a copy.
                ones = [
                    axis
                    for axis in repeated
                    if isinstance(each.shape[axis], int) or self._is_given(each.shape[axis], each_layout)
                ]
                each_layout[place] = _Layout(order, tuple(ones))
                stored = each.with_shape(1 if axis in ones else each.shape[axis] for axis in order)
                x = transposed(program.declare("input", str(place), stored), inverse_permutation(order))
                operands.append(broadcast_to(x, each.shape).copy())
            for place, result in enumerate(self._function(operands)):
                program.output(str(place), result)
        readers = [ports.tensor_reader(*layout) for layout in each_layout]
        variant = self._variants[layouts, threads] = _executable(program, threads), readers
        return variant

    def _is_given(self, size: Any, layouts: Sequence[_Layout]) -> bool:
        stored = (
            own
            for each, layout in zip(self._types, layouts, strict=True)
            for axis, own in enumerate(each.shape)
            if axis not in layout.repeated
        )
        return size.symbols <= set(stored)


class Passes(NamedTuple):
    """`forward` gives the results and then the saved activations. `backward` takes operands, cotangents and those."""

    forward: Kernels
    backward: Kernels
    reached: tuple[int, ...]


class CompiledCall:
    def __init__(self, call: TracedCall) -> None:
        self.call, self.run = call, Kernels(call.emit, call.operand_types)
        self.reached = tuple(place for place, each in enumerate(call.result_types) if each.dtype in dtypes.FLOATS)
        """The results that had cotangents last time, and so probably will again."""
        self._passes: dict[Any, Passes] = {}

    def passes(self, wanted: tuple[int, ...]) -> Passes:
        key = wanted, self.reached
        return self._passes.get(key) or self._passes.setdefault(key, self._split(*key))

    def _split(self, wanted: tuple[int, ...], reached: tuple[int, ...]) -> Passes:
        call = self.call
        if call.depends_on_data or not reached:  # an activation could not say where its sizes came from
            backward = compiled_call(call.vjp(wanted, reached).text).run if reached else self.run
            return Passes(self.run, backward, reached)
        with Program() as joint, scope.at_location(Location()):
            operands = [joint.declare("input", f"x{place}", each) for place, each in enumerate(call.operand_types)]
            results = {f"y{place}": y for place, y in enumerate(call.emit(operands))}
            cotangents = {
                f"dy{place}": joint.declare("input", f"dy{place}", call.result_types[place]) for place in reached
            }
            ys = [results[f"y{place}"] for place in reached]
            gradients = grad(ys, [operands[place] for place in wanted], list(cotangents.values()))
            for name, y in (results | {f"dx{place}": dx for place, dx in enumerate(gradients)}).items():
                joint.output(name, y)
        lowered, costs = lowered_copy(joint), costs_at(defaultdict(lambda: _USUAL_SIZE))
        # The backend computes these a block of rows at a time, and skips what a mask hides.
        scores = {value for region in regions_in(lowered.entry, ()) for value in region.scores}
        forward, backward = (
            Kernels(functools.partial(inlined, part), [x.type for x in part.inputs.values()])
            for part in split_gradient(lowered, cotangents, results, costs, scores)
        )
        return Passes(forward, backward, reached)


@functools.lru_cache(256)
def compiled_call(text: str) -> CompiledCall:
    return CompiledCall(traced_call(text))
