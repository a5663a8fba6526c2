"""Whether a composite op means what the built-in rule of its name means. Only then may it become a format's op."""

from __future__ import annotations

from pir import Block, Operation, PirError, Value
from pir.attributes import attribute_key
from pir.composite import COMPOSITE_TABLE


def has_built_in_meaning(op: Operation) -> bool:
    """False after `override=True`, and for a file that was saved with another rule of this name."""
    composite = COMPOSITE_TABLE.get(op.name)
    if op.body is None or composite is None or not (composite.rule.__module__ or "").startswith("prim_rules."):
        return False
    given = {**op.body.tensor_arguments, **op.attributes}
    if given.keys() != composite.signature.parameters.keys():
        return False
    arguments = {name: given[name] for name in composite.signature.parameters}
    operands = op.operands[:-1] if op.body.takes_key else op.operands
    try:
        body = composite.trace(arguments, [operand.type for operand in operands]).body
    except PirError:
        return False
    if body is not op.body and not _same(body.block, op.body.block, {}):
        return False
    return all(has_built_in_meaning(inner) for inner in op.body.block.walk() if inner.body and not inner.body.takes_key)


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
