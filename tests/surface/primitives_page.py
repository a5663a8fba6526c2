"""The reference of the primitives. Attributes, dtypes and gradients are read from the code, and meanings given here."""

import inspect

import numpy as np

import pirkit as pk
from pir import dtypes
from pir.primitive import PRIMITIVE_TABLE
from pir.types import TensorType

_INTRODUCTION = """# Primitive reference

<!-- `make reference` writes this page from the code. -->

These are the ops that [`to_prim`](passes.md) leaves, and that a [Target](legalize.md) names. Operands come before the
`;`, and the keys of `op.attributes` after it; one with a default may be absent. The set may change between versions.

- A primitive neither broadcasts nor promotes, and its axes count from 0.
- A size, start or amount of padding is an int or a [symbolic size](programs.md#symbolic-sizes). Steps, strides and
  dilations are ints.
- `defines` lists the symbols for sizes that the op finds in its data.
- Positions are int64. For a target without it, `legalize` makes them int32, and sets `dtype` where the op has that.
- *Dtypes* are those of the data. *Any* includes the [narrow dtypes](programs.md#narrow-dtypes).
"""

_REDUCED = "over the rising `axes`, which the result lacks"
_MEANINGS = {
    "Elementwise": {
        "abs": "The absolute value.",
        "add": "x + y. Integers wrap.",
        "and": "x & y.",
        "atan2": "The angle whose tangent is x / y, from -pi to pi.",
        "bitcast": "The same bits, as a `dtype` of the same width.",
        "cast": "Converts to `dtype`. A float to an integer truncates and saturates, and NaN gives 0.",
        "cos": "The cosine.",
        "div": "x / y.",
        "eq": "x == y, as a bool.",
        "erf": "The error function.",
        "exp": "e to the power of x.",
        "expm1": "exp(x) - 1.",
        "floor": "Rounds down.",
        "floordiv": "x / y, rounded down. An integer by 0 gives 0.",
        "identity": "x.",
        "le": "x <= y, as a bool.",
        "log": "The natural logarithm.",
        "log1p": "log(1 + x).",
        "logistic": "1 / (1 + exp(-x)).",
        "lt": "x < y, as a bool.",
        "maximum": "The larger, or NaN if either is.",
        "minimum": "The smaller, or NaN if either is.",
        "mod": "The remainder, with the sign of y. An integer by 0 gives 0.",
        "mul": "The product.",
        "ne": "x != y, as a bool.",
        "neg": "-x.",
        "not": "Inverts each bit, or a bool.",
        "or": "The inclusive or of each bit.",
        "pow": "x to the power of y. For integers, a negative power is the truncated quotient.",
        "random_bits": "Threefry-2x32 with 20 rounds, of the key x and the counter y.",
        "round": "Rounds to the nearest whole number, and a tie to the even one.",
        "rsqrt": "1 / sqrt(x).",
        "select": "x where the bool `condition` holds, else y.",
        "shift_left": "x << y.",
        "shift_right": "x >> y, which keeps the sign.",
        "sin": "The sine.",
        "sqrt": "The square root.",
        "stop_gradient": "x.",
        "sub": "x - y.",
        "tanh": "The hyperbolic tangent.",
        "xor": "The exclusive or of each bit.",
    },
    "Sources": {
        "constant": "The array `value`.",
        "dim_value": "The size `dim`, as a 0-d tensor.",
        "iota": "0, 1, and so on below `size`.",
    },
    "Movement": {
        "broadcast": "Repeats x to `shape`. Its axes are aligned at the end, and each is 1 or has its full size.",
        "concat": "Joins the parts along `axis`.",
        "pad": "Adds `low` and `high` copies of the 0-d `value` around each axis. A negative amount crops.",
        "reshape": "The same elements in row-major order, in `shape`.",
        "slice": "Along each axis, `sizes` elements from `starts` on, `steps` apart. A step may be negative.",
        "stretch": "A broadcast to a `shape` of the same rank, where only a run tells which sizes are 1.",
        "transpose": "Axis i of the result is axis `axes`[i] of x.",
        "update_slice": "x, with `update` written over the slice that has these `starts` and `steps`.",
    },
    "Indexing": {
        "gather": "Reads x at one index tensor for each of the rising `axes`. The indices have one shape, and "
        "share their "
        "first `batch` axes with x; their other axes stand where the first of `axes` was. With `wrap` a negative index "
        "counts from the end. One out of range is an error.",
        "nonzero": "The positions at which the bool x holds, as [rank, count], in row-major order.",
        "read_dim": "Makes a symbol of the 0-d integer `size`. The result is an empty bool[0, symbol].",
        "scatter": "x, with `updates` put where a gather with these `axes`, `batch` and `wrap` would read. "
        "`combine` is "
        '"set", where the last write wins, "add", "mul", "maximum" or "minimum".',
    },
    "Reductions and sorting": {
        "argsort": "The positions that sort x along `axis`, rising or `descending`. It is stable, and NaN is largest.",
        "cumsum": "Running sums along `axis`; with `reverse`, from its end.",
        "reduce_max": f"The largest {_REDUCED}. Of no elements, the dtype's lowest value.",
        "reduce_min": f"The smallest {_REDUCED}. Of no elements, the dtype's highest value.",
        "reduce_prod": f"The product {_REDUCED}.",
        "reduce_sum": f"The sum {_REDUCED}.",
    },
    "Products and windows": {
        "conv": "Cross-correlates x[n, c, ...] with w[out, c / `groups`, ...]. For each spatial axis `strides` and "
        "`dilations` have an int, and `padding` a pair of amounts of zeros, which may be negative.",
        "fold": "The adjoint of unfold with these `axes`, `strides` and `dilations`: adds the windows up, into axes of "
        "`sizes`.",
        "matmul": "x[..., m, k] times y[..., k, n], or times one matrix y[k, n].",
        "unfold": "Sliding windows, with no padding. Each of `axes` becomes the count of windows that fit with its "
        "`strides` and `dilations`, and the sizes `window` are appended to the shape.",
    },
    "Control flow": {
        "cond": "Runs its first region if the 0-d bool holds, else its second. Regions may use outer values.",
        "scan": "The first `carried` operands are the carry, and the rest have a first axis of `length`. Its "
        "region maps "
        "the carry and a slice of each to the next carry and to values that are stacked. With `reverse` it runs from "
        "the end.",
        "while": "Its first region maps the variables to a 0-d bool, and its second to their next values. It "
        "stops after `max_iterations`, unless that is None.",
    },
    "Checks and marks": {
        "assert_range": "x. A run fails, naming `what`, unless each element is from `low` to `high`, which may "
        "be None, or is a NaN and it `allows_nan`.",
        "barrier": "x. Nothing is shared, fused or moved across it.",
        "custom_vjp": "Gives back its first operands, one for each result. Their gradient goes to the other operands, "
        "through its region. With `recompute` the region is the forward part; with a `refusal` there is no gradient.",
        "debug_print": "Prints `text` and the operands. It has no result.",
        "foreign": "An ONNX node that pirkit has no meaning for, and can only write back: its `domain`, `op_type`, "
        "`version` and serialised `attributes`, which of its `inputs` and `outputs` are present, the results' `types`, "
        "the `inner_ops` and `captures` of its subgraphs, and which values are `opaque`, such as strings.",
        "require": 'A run fails with `message` unless the sizes `left` and `right` are in the `relation` "==", ">=", '
        '"indexes" or "broadcasts". An export keeps only one that is `assumed`.',
        "shard": "x, on the mesh of `ranks` in a `grid` with axis `names`. Each of `placements` is an axis of x, "
        '"replicate" or "partial". It `moves` the value if it is a reshard, or a gradient\'s mark.',
    },
}

_UNEXPLAINED = {"defines", "dtype"}
_KINDS = {"floats": dtypes.FLOATS, "integers": dtypes.INTEGERS, "bool": {dtypes.BOOL}}


def primitives_page():
    described = {name for family in _MEANINGS.values() for name in family}
    if odd := described ^ {name for name in pk.PRIMITIVES if not name.startswith("mesh_")}:
        raise LookupError(f"give {sorted(odd)} a meaning in {__file__}")
    parts = [_INTRODUCTION]
    for title, family in _MEANINGS.items():
        has_samples = all(PRIMITIVE_TABLE[name].samples for name in family) and title != "Sources"
        heads = ["Op", *["Dtypes", "Gradient"] * has_samples, "Meaning"]
        rows = [[_call(name, text), *_facts(name)[: 2 * has_samples], text] for name, text in family.items()]
        parts.append(
            f"## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows))
        )
    parts.append("The `mesh_` primitives are MPI's collectives. They occur only in a rank's private program.\n")
    return "\n".join(parts)


def _call(name, meaning):
    primitive = PRIMITIVE_TABLE[name]
    parameters = list(inspect.signature(primitive.infer).parameters.values())
    if name == "scatter":  # it hands the rest on to the gather's rule
        parameters += list(inspect.signature(PRIMITIVE_TABLE["gather"].infer).parameters.values())[2:]
    operands = [
        "*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters if each.kind < each.KEYWORD_ONLY
    ]
    if primitive.scalar and operands == ["*operands"]:
        operands = ["x", "y"][: 1 + ("{1}" in primitive.scalar)]
    attributes = [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name != "regions"]
    if missing := [
        each.name for each in attributes if f"`{each.name}`" not in meaning and each.name not in _UNEXPLAINED
    ]:
        raise LookupError(f"say in {__file__} what {missing} of {name} mean")
    listed = ", ".join(
        each.name + f"={_default(each.default)}" * (each.default is not each.empty) for each in attributes
    )
    return f"`{name}({', '.join(operands)}{'; ' * bool(listed)}{listed})`"


def _default(value):
    return str(value) if isinstance(value, np.dtype) else repr(value).replace("'", '"')


def _facts(name):
    primitive = PRIMITIVE_TABLE[name]
    samples = list(primitive.samples(np.random.default_rng(0))) if primitive.samples else []
    taken = {dtype for dtype in dtypes.STORABLE for sample in samples if _takes(primitive, sample, dtype)}
    kinds = [kind for kind, members in _KINDS.items() if members <= taken]
    rest = sorted(map(str, taken.difference(*(_KINDS[kind] for kind in kinds), dtypes.NARROW)))
    listed = "numbers" if name == "bitcast" else "any" if taken == dtypes.STORABLE else ", ".join(kinds + rest)
    return listed, "yes" if primitive.vjp else "zero"


def _takes(primitive, sample, dtype):
    """With `dtype` for the sample's data: its floats, or else all of its operands."""
    has_floats = any(x.dtype in dtypes.FLOATS for x in sample.operands)
    types = [
        TensorType(dtype if x.dtype in dtypes.FLOATS or not has_floats else x.dtype, x.shape) for x in sample.operands
    ]
    try:
        primitive.result_types(types, sample.attributes)
    except pk.PirError:
        return False
    return True
