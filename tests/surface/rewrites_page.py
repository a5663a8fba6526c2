"""The reference page of the built-in rewrites, with their measured errors."""

import math
from collections import defaultdict

import numpy as np

import pirkit as pk
from pir.primitive import PRIMITIVE_TABLE
from prim_rules.rewrites.catalogue import BUILT_IN
from tests.rewrites.elementwise import OPS, STRIDE, cases, each_rewritten, errors

_MEASURED = ("float16", "float32")
_FROM_LIBM = {"exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "sin", "cos", "pow", "atan2"}
_MOST_ULPS = 500

_PAGE = f"""# Built-in rewrites

[`pk.legalize`](legalize.md) and [ONNX export](targets.md) try these on an op that the target refuses. `make reference`
writes this page.

An *exact* rewrite is an identity of real numbers that keeps finite results finite, and NaN and inf in place. Rounding
may differ, also at the brink of overflow, and so may the sign of a zero. An *approximate* one is used only with
`allow_approximate`.

## Exact, elementwise

The error is the largest found against NumPy in float64, in units in the last place; 0.5 is correct rounding. With
"abs" it is an absolute error: that formula loses the digits of a result near 0. A dash says that the rewrite does not
take the dtype. On integers and bools every result is the same.

One operand takes every float16 value, and in float32 every {STRIDE:,}st bit pattern, a grid from -12 to 12 and the edge
cases. Two operands take about 70,000 pairs. Each step of a formula is rounded correctly, so a backend's own `exp` or
`log` adds its error.

| op | written as | float16 | float32 |
| --- | --- | --- | --- |
{{elementwise}}

## Exact, other ops

These move elements, or combine them in another order.

| op | written as |
| --- | --- |
{{others}}

## Approximate

| op | written as | bound |
| --- | --- | --- |
{{approximate}}

## The same op at another rank or dtype

| written | class | ops |
| --- | --- | --- |
{{adapters}}
"""

_FAMILIES = {
    "rank": ("on merged axes or added ones, at a rank up to 5", "exact"),
    "axis": ("along the last axis, as it is or at rank 2, 3 or 4; or along axis 1 at rank 4", "exact"),
    "a wider dtype": ("in a wider dtype, between casts", "exact"),
    "bool as a float": ("bool in float32", "exact"),
    "int32 indices": ("with int32 indices", "exact"),
    "int32": ("int64 in int32, as a last resort; also `pow` of 8 or 16 bits", "exact for what fits in 32 bits"),
    "float16": ("float32 in float16", "approximate: 11 bits of precision, and inf beyond 65504"),
}


def _correctly_rounded(prog, operands):
    """The result, with the functions whose last bits depend on the CPU computed in float64."""
    pk.to_prim(prog)
    arrays = dict(zip(prog.inputs.values(), operands, strict=True))
    for op in prog.entry:
        given = [arrays[x].astype(np.float64) if op.name in _FROM_LIBM else arrays[x] for x in op.operands]
        result = PRIMITIVE_TABLE[op.name].evaluate(*given, **op.attributes)
        arrays[op.result] = np.asarray(result).astype(op.result.dtype, copy=False)
    return arrays[prog.outputs["y0"]]


def _is_exact_formula(way):
    return way.role == "identity" and not way.bound


def _measured(name, dtype):
    """For each label, the largest error in ulps and the largest scaled one."""
    worst = {}
    for case in cases(name, [dtype]):
        operands = case.operands()
        truth = case.truth(operands)
        for way, prog in each_rewritten(case, operands, _is_exact_formula):
            found = [each.max() for each in errors(_correctly_rounded(prog, operands), truth)]
            worst[way.name] = np.maximum(worst.get(way.name, 0), found)
    return worst


def _figure(measured):
    """Rounded up, with a margin for the last bits of the float64 functions."""
    if measured is None:
        return "-"
    ulps, scaled = measured[0] - 1e-4, measured[1] * (1 - 1e-4)
    if ulps <= _MOST_ULPS:
        return "0" if ulps <= 0 else "0.5" if ulps <= 0.5 else str(math.ceil(ulps))
    unit = 10.0 ** math.floor(math.log10(scaled))
    return f"{math.ceil(scaled / unit) * unit:.0e} abs"


def _elementwise_rows(name):
    with np.errstate(all="ignore"):
        measured = [_measured(name, dtype) for dtype in _MEASURED]
    alike = defaultdict(list)
    for label in dict.fromkeys(way.name for way in BUILT_IN[name] if _is_exact_formula(way)):
        alike[tuple(_figure(each.get(label)) for each in measured)].append(label)
    return [(f"`{name}`", "; ".join(labels), *figures) for figures, labels in alike.items()]


def _family(way):
    key = way.name.split()[0] if way.role == "shape" else way.name
    return _FAMILIES.get(key) if way.role != "identity" else None


def _names(names):
    elementwise = {name for name, primitive in PRIMITIVE_TABLE.items() if primitive.scalar}
    if elementwise <= set(names):
        return "the elementwise primitives, " + _names(set(names) - elementwise)
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(rows):
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def rewrites_page():
    others, approximate, adapters = defaultdict(dict), {}, defaultdict(set)
    for name in sorted(BUILT_IN):
        for way in BUILT_IN[name]:
            if family := _family(way):
                adapters[family].add(name)
            elif way.bound:
                approximate[f"`{name}`", way.name, way.bound] = None
            elif name not in OPS:
                others[name][way.name] = None
    return _PAGE.format(
        elementwise=_table(row for name in sorted(OPS) for row in _elementwise_rows(name)),
        others=_table((f"`{name}`", "; ".join(labels)) for name, labels in others.items()),
        approximate=_table(approximate),
        adapters=_table((*family, _names(adapters[family])) for family in _FAMILIES.values()),
    )
