"""Whether a composite op means what the built-in rule of its name means. Only then may it become a format's op."""

from __future__ import annotations

from pir import Block, Operation, PirError, Value
from pir.attributes import attribute_key
from pir.composite import COMPOSITE_TABLE
from pir.ir import RuleBody


def has_built_in_meaning(op: Operation) -> bool:
    """False after `override=True`, and for a file that was saved with another rule of this name."""
    if op.body is None or (body := _traced(op)) is None:
        return False
    if body is not op.body and not _same(body.block, op.body.block, {}):
        return False
    return all(has_built_in_meaning(inner) for inner in op.body.block.walk() if inner.body and not inner.body.takes_key)


def retrace(original: Block, copy: Block) -> None:
    """For a copy with sizes filled in: a rule may go another way for those, and its ops must not lose their meaning."""
    is_built_in: dict[RuleBody, bool] = {}
    for old, new in zip(original.walk(), copy.walk(), strict=True):
        if old.body is None or old.body.takes_key or old.defines:
            continue
        if old.body not in is_built_in:
            is_built_in[old.body] = has_built_in_meaning(old)
        body = _traced(new) if is_built_in[old.body] else None
        if body and [x.type for x in body.block.results] == [x.type for x in new.results] and not body.defines:
            new.body = body


def _traced(op: Operation) -> RuleBody | None:
    """What the built-in rule of the op's name gives for its arguments."""
    composite = COMPOSITE_TABLE.get(op.name)
    if op.body is None or composite is None or not composite.is_built_in:
        return None
    given = {**op.body.tensor_arguments, **op.attributes}
    if given.keys() != composite.signature.parameters.keys():
        return None
    arguments = {name: given[name] for name in composite.signature.parameters}
    operands = op.operands[:-1] if op.body.takes_key else op.operands
    try:
        return composite.trace(arguments, [operand.type for operand in operands]).body
    except PirError:
        return None


def _same(a: Block, b: Block, twins: dict[Value, Value]) -> bool:
    if len(a.arguments) != len(b.arguments) or len(a.ops) != len(b.ops):
        return False
    twins.update(zip(a.arguments, b.arguments, strict=True))
    for x, y in zip((*a.ops, a.terminator), (*b.ops, b.terminator), strict=True):
        if x.name != y.name or tuple(twins.get(operand) for operand in x.operands) != y.operands:
            return False
        if attribute_key(sorted(x.attributes.items())) != attribute_key(sorted(y.attributes.items())):
            return False
        regions = zip(x.regions, y.regions, strict=False)
        if x.name != "custom_vjp" and not all(_same(first, second, twins) for first, second in regions):
            return False
        twins.update(zip(x.results, y.results, strict=False))
    return True
