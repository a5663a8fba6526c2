"""What `pk.torch_op` returns, and how each of PyTorch's tracers sees a call of it."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch._library.custom_ops import CustomOpDef
from torch.fx import Proxy

from pir import trees
from pir.attributes import map_nested, nested_items
from pir.composite import COMPOSITE_TABLE, op_name_of
from pir.errors import ArgumentError, did_you_mean
from pir.forks import ForkSafe
from pirkit.capture.guards import Guards
from pirkit.formats.torch_import.rule_calls import op_identifier
from pirkit.torch_backend.rule_dispatch import dispatch, is_unwatched, register_kernels, run_directly
from pirkit.torch_backend.rule_variants import Variants, key_of

_RULES: list[Variants] = []
"""A graph can hold only plain data, so it names a rule by its place here."""
_STRUCTURES: dict[str, Any] = {}
_latest, _turns = threading.local(), ForkSafe()


@torch.compiler.disable
def _call(number: int, args: tuple[Any, ...], kwargs: dict[str, Any], may_go_directly: bool = True) -> Any:
    if torch.is_autocast_enabled("cpu"):
        args, kwargs = _promoted((args, kwargs))
    tensors: list[Any] = []
    variants, key = _RULES[number], key_of(args, kwargs, tensors)
    is_direct = may_go_directly and is_unwatched(tensors)
    if is_direct:
        variant = variants.known(key, tensors) or variants.find(args, kwargs, tensors)
    elif proxies := [x for x in tensors if isinstance(x, Proxy)]:
        return proxies[0].tracer.create_proxy("call_function", _call, (number, args, kwargs), {})
    else:
        variant = variants.find(args, kwargs, tensors)
        _guard_compiled_code(variants.name, variant.guards)
    if variant.draws:
        tensors.append(torch.randint(2**53, (), device="cpu"))
    results = run_directly(variant.compiled, tensors) if is_direct else dispatch(variant.compiled.call, tensors)
    return results[0] if variant.results is None else trees.rebuild(variant.results, results)


def _promoted(arguments: Any) -> Any:
    """Autocast leaves some tensors in half precision and others not. They meet in the widest of their dtypes."""
    kinds = {x.dtype for x in nested_items(arguments) if isinstance(x, torch.Tensor)}
    if len(kinds & {torch.float16, torch.bfloat16, torch.float32}) < 2:
        return arguments
    halves = torch.float16, torch.bfloat16
    return map_nested(lambda x: x.float() if isinstance(x, torch.Tensor) and x.dtype in halves else x, arguments)


def _guard_compiled_code(name: str, guards: Guards) -> None:
    """TorchDynamo does not look into the rule, so it is told when to compile again."""

    def add(builder: Any, guard: Any) -> None:
        text = f"what the rule {name!r} reads is unchanged"
        builder.guard_manager.root.add_lambda_guard(lambda _: guards.hold(), [text], None)

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(add))


@torch.compiler.allow_in_graph
def _call_in_graph(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """TorchDynamo takes only a list of tensors from a node, so it asks for their structure apart."""
    results = _call(number, args, kwargs)
    structure = trees.map_leaves(lambda _: 0, results)
    _latest.structure = f"{number} {structure!r}"
    _STRUCTURES.setdefault(_latest.structure, structure)
    return trees.leaves(results)


@torch.compiler.assume_constant_result
def _latest_structure() -> str:
    return str(_latest.structure)


class _CheckedOverload(torch._ops.OpOverload):
    """The registered op, but called with the rule's arguments."""

    def __init__(self, op: Any, number: int) -> None:
        self.__dict__.update(vars(op), _number=number)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._number, args, kwargs, may_go_directly=False)


class RuleFunction(CustomOpDef):
    """Its base class is what lets `torch.library.opcheck` take it."""

    def __init__(self, rule: Callable[..., Any], name: str, is_registered: bool) -> None:
        self.__name__, self.__doc__, self.__signature__ = name, rule.__doc__, inspect.signature(rule)
        self._given = name if is_registered else rule
        with _turns.lock:
            self._number = len(_RULES)
            _RULES.append(Variants(name, None if is_registered else rule))
            self._opoverload = _CheckedOverload(register_kernels(op_identifier(name)), self._number)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            results = _call_in_graph(self._number, args, kwargs)
            return trees.rebuild(_STRUCTURES[_latest_structure()], results)
        return _call(self._number, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return rule_function, (self._given,)

    def __repr__(self) -> str:
        return f"<PyTorch op of rule {self.__name__!r}>"


@torch.compiler.disable
def rule_function(rule: Any) -> RuleFunction:
    if isinstance(rule, RuleFunction):
        return rule
    name = found if isinstance(found := op_name_of(rule), str) and found in COMPOSITE_TABLE else None
    if name is None and isinstance(rule, str):
        raise ArgumentError(f"torch_op: no rule is named {rule!r}{did_you_mean(rule, COMPOSITE_TABLE)}")
    if name is None and (not callable(rule) or isinstance(rule, type | torch.nn.Module)):
        raise ArgumentError(f"torch_op takes a rule, its name, or a function of pirkit's ops, but got {rule!r}")
    if name is None:
        return _rule_function(rule, getattr(rule, "__name__", type(rule).__name__), False)
    return _rule_function(COMPOSITE_TABLE[name].rule, name, True)


_rule_function = functools.cache(RuleFunction)
