"""An op that is called on arrays, with no program open, runs at once on the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pir import habits, scope, trees
from pir.attributes import nested_items
from pir.errors import DTypeError, PirError
from pir.interpreter import run_observed
from pir.ir import Value
from pir.program import Program
from pir.state import new_seed
from pir.tensor import Tensor


def emit_or_run(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if scope.open_scope():
        return op(*args, **kwargs)
    given = nested_items((args, kwargs))
    if any(isinstance(item, Tensor | Value) for item in given):
        return op(*args, **kwargs)  # it says that their program must be open
    if any(hasattr(item, "grad_fn") for item in given):
        raise DTypeError(
            "an op takes arrays, but got a PyTorch tensor; pass its .numpy(), or make a PyTorch op with pk.torch_op"
        ).at(scope.current_location())
    with Program() as prog:
        returned = op(*args, **kwargs)
        for position, result in enumerate(x for x in trees.leaves(returned) if isinstance(x, Tensor)):
            prog.output(str(position), result)
    if prog.random.argument:
        prog.seed = new_seed()
    arrays = iter(run_observed(prog, {}, None).values())
    return trees.map_leaves(lambda x: next(arrays) if isinstance(x, Tensor) else x, returned)


def for_users(op: Callable[..., Any], module: str) -> Callable[..., Any]:
    """A function that emits primitives, as `module` offers it: it runs on arrays, and explains a bad call."""

    @functools.wraps(op)
    def offered(*args: Any, **kwargs: Any) -> Any:
        try:
            return emit_or_run(op, args, kwargs)
        except TypeError as error:
            if not isinstance(error, PirError):
                habits.check_call(op, args, kwargs)
            raise

    offered.__module__ = module  # where pickle looks for it
    return offered
