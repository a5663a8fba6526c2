"""The elementwise ops that have built-in rewrites: their cases, what NumPy gives in float64, and the errors."""

import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import scipy.special

import pirkit as pk
from pir import dtypes
from pir.composite import COMPOSITE_TABLE
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from prim_rules.rewrites.catalogue import BUILT_IN
from tests.ir.programs import program_of
from tests.rewrites.built_in import WITHOUT_BOOL, rewritten

X, FLAG = "x", "flag"
"""In a case, an operand that takes every value of the dtype, and one that takes both truths."""
INF, NAN = math.inf, math.nan
STRIDE = 65_521
"""A sample of float32 has every so-manyth bit pattern."""


def _softplus(x, beta=1, threshold=20):
    return np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0) / beta)


def _power(x, y):
    if x.dtype.kind == "f":
        return np.power(x, y.copy())
    bits = 8 * x.itemsize  # a negative power is truncated
    whole = [pow(a, abs(b), 2**bits) * (b >= 0 or abs(a) == 1) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    return np.array(whole, np.uint64).astype(x.dtype)


def _with(*constants):
    return [(X, X), *((X, c) for c in constants), *((c, X) for c in constants[:2])]


UNARY, BINARY = [(X,)], [(X, X)]
_BOUNDS = [(X, -1, 2), (X, None, 3), (X, 1, None), (X, 3, 1)]
# For each op, NumPy's function and the arguments of each case.
OPS = {
    "add": (np.add, BINARY),
    "sub": (np.subtract, BINARY),
    "mul": (np.multiply, _with(2, -1, 3, 1e-4, 6e4, 1e-38, 3e38)),
    "div": (np.divide, _with(1, 3, 0.25, 1e-4, 6e4, 1e-38, 3e38)),
    "floordiv": (np.floor_divide, _with(3, -3, 1, 63, 127)),
    "mod": (np.remainder, _with(3, -1)),
    "pow": (_power, _with(2, 0.5, 0, 1, 3, -1, -2, 7, 64, -64, -0.5, 1.5, 2.5, -2.5, 0.3, INF)),
    "atan2": (np.arctan2, _with(1)),
    "maximum": (np.maximum, _with(0, 2, -INF, NAN)),
    "minimum": (np.minimum, _with(0, 2, INF, NAN)),
    "eq": (np.equal, BINARY),
    "ne": (np.not_equal, _with(0)),
    "lt": (np.less, BINARY),
    "le": (np.less_equal, _with(0, 1.5, INF)),
    "and": (np.bitwise_and, _with(0, 1, 15, 127, 6)),
    "or": (np.bitwise_or, _with(0, 1)),
    "xor": (np.bitwise_xor, BINARY),
    "shift_left": (np.left_shift, _with(1, 7, 8, 31, 64, -1)),
    "shift_right": (np.right_shift, _with(1, 7, 8, 31, 64, -1)),
    "select": (np.where, [(FLAG, X, X), (FLAG, X, 0), (FLAG, 0, X), (FLAG, 2, 3), (FLAG, X, -INF)]),
    "cast": (lambda x, dtype: x.astype(dtype), [(X, np.dtype(bool)), (FLAG, np.dtype("int8")), (FLAG, np.dtype("f2"))]),
    "neg": (np.negative, UNARY),
    "abs": (np.abs, UNARY),
    "not": (np.invert, UNARY),
    "floor": (np.floor, UNARY),
    "round": (np.rint, UNARY),
    "sqrt": (np.sqrt, UNARY),
    "rsqrt": (lambda x: 1 / np.sqrt(x), UNARY),
    "exp": (np.exp, UNARY),
    "expm1": (np.expm1, UNARY),
    "log": (np.log, UNARY),
    "log1p": (np.log1p, UNARY),
    "tanh": (np.tanh, UNARY),
    "logistic": (scipy.special.expit, UNARY),
    "erf": (scipy.special.erf, UNARY),
    "sin": (np.sin, UNARY),
    "cos": (np.cos, UNARY),
    "clip": (np.clip, _BOUNDS),
    "hardtanh": (np.clip, [(X, -1, 2)]),
    "relu6": (lambda x: np.clip(x, 0, 6), UNARY),
    "relu": (lambda x: np.maximum(x, 0), UNARY),
    "leaky_relu": (lambda x, a: np.where(x > 0, x, a * x), [(X, 0.01), (X, 1), (X, 0), (X, -0.5), (X, 3), (X, INF)]),
    "prelu": (lambda x, a: np.where(x > 0, x, a * x), [(X, X), (X, 0.25), (X, -3), (X, INF)]),
    "elu": (lambda x, a: np.where(x > 0, x, a * np.expm1(x)), [(X, 1), (X, 0), (X, -2.5)]),
    "celu": (lambda x, a: np.where(x > 0, x, a * np.expm1(x / a)), [(X, 1), (X, 0.25), (X, -2)]),
    "selu": (lambda x, scale, a: scale * np.where(x > 0, x, a * np.expm1(x)), [(X, 1.0507, 1.67326)]),
    "softplus": (_softplus, [(X, 1, 40), (X, 3, 40), (X, 0.5, 20), (X, -2, 40), (X, 1, 2)]),
    "log_sigmoid": (lambda x: -np.logaddexp(-x, 0), UNARY),
    "mish": (lambda x: x * np.tanh(np.logaddexp(x, 0)), UNARY),
}


def ways_of(name):
    """The rank and dtype adapters are left to the tests of structure."""
    return [way for way in BUILT_IN[name] if way.role in ("identity", "widening")]


def _quiet(x):
    """Without signalling NaNs, for which `pow` differs between C libraries."""
    with np.errstate(all="ignore"):
        return np.where(x != x, np.array(NAN).astype(x.dtype), x) if x.dtype in dtypes.FLOATS else x


@functools.cache
def values(dtype, count):
    """Numbers of every magnitude, for an op that takes `count` of them: for one, all if the dtype has up to 16 bits."""
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    bits = f"u{dtype.itemsize}"
    if dtype.itemsize == 1 or (dtype.itemsize == 2 and count == 1):
        return _quiet(np.arange(256**dtype.itemsize).astype(bits).view(dtype))
    step = {2: 331, 4: STRIDE if count == 1 else 21_474_811, 8: 2**64 // (8191 if count == 1 else 61)}[dtype.itemsize]
    spread = np.array(range(0, 256**dtype.itemsize, step), bits).view(dtype)
    if dtype in dtypes.INTEGERS:
        ends = np.array([dtypes.lowest(dtype), dtypes.lowest(dtype) + 1, dtypes.highest(dtype)], dtype)
        return np.concatenate([spread[:: len(spread) // 20], ends, np.arange(-9, 67).astype(dtype)])
    info = ml_dtypes.finfo(dtype)
    edges = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 10, 41, 1 + float(info.eps), 1 - float(info.epsneg), math.pi]
    edges += [float(info.smallest_subnormal), float(info.tiny), float(info.max), 2.0**info.nmant - 0.5, INF, NAN]
    edges += [*np.linspace(0.01, 12, 4001 if count == 1 else 13)]
    return np.concatenate([_quiet(spread), np.array([*edges, *np.negative(edges)]).astype(dtype)])


class Case(NamedTuple):
    name: str
    arguments: tuple
    dtype: np.dtype

    def operands(self):
        """Every combination of the values of the operands that vary."""
        kinds = [each for each in self.arguments if isinstance(each, str)]
        axes = [values(self.dtype if kind == X else dtypes.BOOL, kinds.count(X)) for kind in kinds]
        return [grid.ravel() for grid in np.meshgrid(*axes)]

    def _filled(self, operands, constant):
        given, are_tensors = iter(operands), self.name == "prelu" or self.name not in (*COMPOSITE_TABLE, "cast")
        return [
            next(given)
            if isinstance(each, str)
            else constant(np.array(each).astype(self.dtype))
            if are_tensors
            else each
            for each in self.arguments
        ]

    def program(self, operands):
        def function(*tensors):
            arguments = self._filled(tensors, lambda number: pk.full(tensors[0].shape, number))
            if self.name == "cast":
                return emit("cast", arguments[0], dtype=arguments[1])
            if self.name == "prelu":
                return pk.prelu(*arguments, "NHWC")
            return (
                COMPOSITE_TABLE[self.name](*arguments) if self.name in COMPOSITE_TABLE else emit(self.name, *arguments)
            )

        return program_of(function, *operands)[0]

    def wide_arguments(self, operands):
        return self._filled(map(widened, operands), lambda number: np.full(operands[0].shape, widened(number)))

    def truth(self, operands):
        return OPS[self.name][0](*self.wide_arguments(operands))


def widened(x):
    return x.astype(np.float64) if x.dtype in dtypes.FLOATS else x


def _holds(dtype, argument):
    if not isinstance(argument, int | float):
        return True
    if dtype in dtypes.FLOATS:
        return not math.isfinite(argument) or abs(argument) <= float(ml_dtypes.finfo(dtype).max)
    return isinstance(argument, int) and dtypes.lowest(dtype) <= argument <= dtypes.highest(dtype)


def _takes(name, dtype):
    if name in COMPOSITE_TABLE:
        return dtype in dtypes.FLOATS or (dtype != dtypes.BOOL and name in ("clip", "hardtanh", "relu6", "relu"))
    samples = PRIMITIVE_TABLE[name].samples(np.random.default_rng(0))
    return name in ("select", "cast") or any(sample.operands[0].dtype == dtype for sample in samples)


def cases(name, among):
    return [
        Case(name, arguments, dtype)
        for dtype in map(dtypes.as_dtype, among)
        if _takes(name, dtype)
        for arguments in OPS[name][1]
        if all(_holds(dtype, each) for each in arguments)
    ]


def each_rewritten(case, operands, is_wanted=None):
    """Each rewrite that takes the case, with the program that it gives. Some are only for a target without bool."""
    prog = case.program(operands)
    is_logic = case.name in ("eq", "lt") or case.dtype == dtypes.BOOL
    for way in filter(is_wanted, ways_of(case.name)):
        if way.role == "identity" or case.arguments == OPS[case.name][1][0]:
            for target in (None, WITHOUT_BOOL) if is_logic else (None,):
                if after := rewritten(prog, way, target):
                    yield way, after


def interpreted(prog, operands):
    feed = {name: x.astype(given.dtype) for (name, given), x in zip(prog.inputs.items(), operands, strict=True)}
    return pk.interpret(prog, feed)["y0"]


class Errors(NamedTuple):
    """For each element. They are infinite where NaN or inf is out of place, or an integer or a bool is wrong."""

    ulps: np.ndarray
    """In units in the last place of the true result."""
    scaled: np.ndarray
    """Absolute, but relative where the true result is beyond 1."""


def errors(found, truth):
    if found.dtype not in dtypes.FLOATS or truth.dtype == bool:
        wrong = np.where(found == truth, 0, INF)
        return Errors(wrong, wrong)
    info, found, truth = ml_dtypes.finfo(found.dtype), widened(found), widened(truth)
    # A result within its error of the largest number may overflow, so inf counts as that, unless it is the true one.
    largest = float(info.max)
    near, true = (np.clip(x, -largest, largest) for x in (found, truth))
    distance = np.where(np.isnan(found) & np.isnan(truth), 0, np.abs(near - true))
    distance[np.isnan(distance) | ((np.abs(truth) / 2 > largest) & (found != np.sign(truth) * INF))] = INF
    size = np.nan_to_num(np.abs(true), nan=1)
    ulp = np.ldexp(float(info.eps) / 2, np.frexp(np.maximum(size, float(info.tiny)))[1])
    return Errors(distance / ulp, distance / np.maximum(size, 1))
