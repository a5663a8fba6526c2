"""The arguments of a call to a rule, by name, with a `Slot` in place of each tensor."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from inspect import BoundArguments, Parameter, Signature
from typing import Any, NoReturn

from pir.attributes import Slot, attribute_key, frozen, map_nested, nested_items
from pir.errors import RuleError
from pir.ir import Operation, Value
from pir.tensor import Tensor

_TENSOR_ANNOTATION = re.compile(r"(\w+\.)*Tensor( \| None)?")


def has_slot(value: Any) -> bool:
    return any(isinstance(item, Slot) for item in nested_items(value))


def fill_slots(arguments: Any, operands: Sequence[Any]) -> Any:
    return map_nested(lambda item: operands[item.index] if isinstance(item, Slot) else item, arguments)


def call_arguments(op: Operation, operands: Sequence[Any]) -> dict[str, Any]:
    """The arguments, by name, of the call that made a composite op, with `operands` for its tensors."""
    assert op.body is not None
    return {**fill_slots(op.body.tensor_arguments, operands), **op.attributes}


def refuse_writes(who: str, arguments: Mapping[str, Any], handles: Sequence[Tensor], state: Collection[int]) -> None:
    """Make it an error to write to the handles at the positions `state`, since the update would not leave the rule."""
    for position in state:
        handles[position]._on_write = functools.partial(_refuse_write, who, arguments, Slot(position))


def _refuse_write(who: str, arguments: Mapping[str, Any], slot: Slot, _: Value) -> NoReturn:
    name = next(name for name, value in arguments.items() if slot in nested_items(value))
    raise RuleError(
        f"{who} writes to its argument {name!r}, which is a parameter or buffer, and a rule cannot update state; "
        "return the new value and assign it outside the rule, or write to a .copy()"
    )


def tensor_parameters(signature: Signature) -> list[str]:
    """The parameters that are annotated as a Tensor, or as one or None."""
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        and _TENSOR_ANNOTATION.fullmatch(getattr(parameter.annotation, "__name__", str(parameter.annotation)))
    ]


def rebound(arguments: Mapping[str, Any], own: Signature | None, other: Signature, *leading: Any) -> BoundArguments:
    """The arguments of a rule, as a call of a function that stands in for it: a vjp, or another rule.

    The first tensors go by position, after `leading`, and the rest by name. The function may lack a parameter
    that is at its default, or have other names in the same order. `own` is None for a rule known from a file.
    """
    if own is None or own.parameters.keys() != arguments.keys():
        own = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in arguments])
        if arguments.keys() <= other.parameters.keys():
            return other.bind(*leading, **arguments)
    positional, keywords = _split(arguments, own)
    needed = {
        name: value
        for name, value in keywords.items()
        if name in other.parameters or name not in own.parameters or not _is_default(value, own.parameters[name])
    }
    in_order = BoundArguments(own, dict(arguments))
    attempts = [(positional, keywords), (in_order.args, in_order.kwargs), (positional, needed)]
    if not other.parameters.keys().isdisjoint(keywords):  # the names say more than the order
        del attempts[1]
    for args, kwargs in attempts[:-1]:
        try:
            return other.bind(*leading, *args, **kwargs)
        except TypeError:
            continue
    return other.bind(*leading, *positional, **needed)


def _is_default(value: Any, parameter: Parameter) -> bool:
    return attribute_key(frozen(value)) == attribute_key(frozen(parameter.default))


def _split(arguments: Mapping[str, Any], signature: Signature) -> tuple[list[Any], dict[str, Any]]:
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        value = arguments[name]
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional += [*keywords.values(), *value]
            keywords.clear()
        elif parameter.kind is Parameter.VAR_KEYWORD:
            keywords.update(value)
        elif has_slot(value) and not keywords and parameter.kind is not Parameter.KEYWORD_ONLY:
            positional.append(value)
        else:
            keywords[name] = value
    return positional, keywords
