"""op_check: one call that proves a rule."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from passes import to_prim
from pir import PRIMITIVES, PirError, Program, dims, dtypes, interpret, verify
from pir.attributes import nested_items
from pir.composite import COMPOSITE_TABLE, composite_of, op_name_of
from pir.dtypes import Array
from pir.errors import ArgumentError, did_you_mean
from pir.feed import bind_sizes
from pir.primitives.printing import muted
from pir.rewrite import Rewrite
from pirkit.check.rule_check.call import Call, Mismatch, Shapes
from pirkit.check.rule_check.derivatives import check_derivatives, narrowest_rounding
from pirkit.check.rule_check.draws import check_draws
from pirkit.check.rule_check.rewrites import check_rewrite
from pirkit.check.rule_check.values import Tolerance
from pirkit.check.rule_check.widening import first_widening
from pirkit.compile import compile
from pirkit.system import why_no_kernels

Reference = Callable[..., Any]

_DRAWN_ELEMENTS = 20_000
_FEWEST_RUNS, _MOST_RUNS = 100, 400


def op_check(
    op: Callable[..., Any] | str,
    *arrays: Any,
    attributes: Mapping[str, Any] | None = None,
    reference: Reference | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    surrogate: Reference | None = None,
) -> None:
    """Prove that `op(*arrays, **attributes)` is what `reference` computes, or raise AssertionError.

    The op must lower to primitives, and give the reference's shapes, dtypes and values on the interpreter and
    compiled, with static and with symbolic sizes. Its first and second derivatives must match finite differences.
    `reference` takes arrays or PyTorch tensors, and defaults to the rule's own. That of a random op draws too, or gives
    the expected value. With a `surrogate`, the gradient must be that function's derivative instead of the op's.
    A Rewrite is applied to its own pattern on `arrays`, and must keep what its class promises.
    """
    _check_options(attributes, {"reference": reference, "surrogate": surrogate}, rtol=rtol, atol=atol)
    if arrays and any(type(item) is float for item in nested_items(arrays[0])):  # data, written as a list
        arrays = (np.asarray(arrays[0]), *arrays[1:])
    if isinstance(op, Rewrite):
        if reference is not None or surrogate is not None:
            raise ArgumentError("op_check: a rewrite takes no reference, since it is compared with what it replaces")
        return check_rewrite(op, arrays, attributes or {}, rtol, atol)
    call = Call(_emitter(op), arrays, attributes or {})
    composite = composite_of(call.op)
    built_in = composite.is_built_in if composite else getattr(op, "__module__", None) == "pirkit"
    with _stage(call, "before it began"):
        if composite is None and not built_in:
            raise Mismatch("it emits no op of its own; register it with @register_composite")
        reference = reference or (composite and composite.reference)
        if reference is None and not built_in:
            raise Mismatch("it has no reference to compare with; pass reference= here or to register_composite")
    with _stage(call, "with static shapes, on the interpreter"):
        widening = None if built_in else first_widening(call)
    if widening:  # first, since it may be why a dtype differs
        warnings.warn(f"op_check: {call} {widening}", stacklevel=2)
    with muted():
        unchecked = check_call(
            call, reference, rtol=rtol, atol=atol, surrogate=surrogate, thorough=True, needs_symbols=not built_in
        )
    if unchecked:
        problem = f"is not smooth in {', '.join(unchecked)} near this sample, so those derivatives went unchecked"
        warnings.warn(f"op_check: {call} {problem}", stacklevel=2)


def _check_options(attributes: Any, functions: Mapping[str, Any], **tolerances: Any) -> None:
    if attributes is not None and not isinstance(attributes, Mapping):
        raise ArgumentError(f"op_check: attributes must map names to values, but is {attributes!r}")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ArgumentError(f"op_check: {name} must be a function, but is a {type(function).__name__}")
    for name, tolerance in tolerances.items():
        if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and tolerance >= 0):
            raise ArgumentError(f"op_check: {name} must be a number from 0 up, but is {tolerance!r}")


def _emitter(op: Callable[..., Any] | str) -> Callable[..., Any]:
    if isinstance(op, str) and op_name_of(op) in COMPOSITE_TABLE:
        return COMPOSITE_TABLE[op_name_of(op)].emitter()
    if isinstance(op, str) or not callable(op):
        raise ArgumentError(f"op_check takes an op or its name, not {op!r}{did_you_mean(str(op), COMPOSITE_TABLE)}")
    return op


def check_call(
    call: Call,
    reference: Reference | None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    surrogate: Reference | None = None,
    derivatives: int = 2,
    compiled: bool = True,
    thorough: bool = False,
    needs_symbols: bool = False,
) -> list[str]:
    """The stages of `op_check`. Without a reference, the op as it is interpreted before lowering stands for one.

    With `thorough`, the static program is compiled as well as the symbolic one.
    With `needs_symbols`, a rule fails if it needs a static size on every axis.
    Returns the inputs whose derivatives could not be checked.
    """
    if compiled and (reason := why_no_kernels()):
        warnings.warn(f"op_check: compiled kernels are not checked, since {reason}", stacklevel=3)
        compiled = False
    tolerance = Tolerance(call.arrays, rtol, atol)
    with _stage(call, "with static shapes, on the interpreter"):
        static = call.program()
        results = _first_run(static, call)
        _lower(call, static)
        is_random = "random_bits" in static.op_counts()
        if reference is None:
            expected = results
        elif is_random:
            expected = _check_random(call, static, reference, tolerance)
        else:
            expected = _check_values(call, results, reference, tolerance)
        tolerance.check(_first_run(static, call), expected)
    if reference is not None and not is_random and tolerance.is_lax_for(expected):
        with _stage(call, "in float64, where its small results stand out from rounding"):
            _check_small_results(call.in_float64(), reference, tolerance)
    shapes = call.symbolic_shapes()
    if compiled and (thorough or shapes is None):
        with _stage(call, "with static shapes, compiled"):
            tolerance.check(_first_run(static, call, compiled=True), expected)
    if shapes is not None:
        _check_symbolic(call, shapes, expected, None if is_random else reference, tolerance, compiled)
    elif needs_symbols and any(size != 1 for array in call.arrays for size in array.shape):
        with _stage(call, "with symbolic shapes, which it takes on no axis"):
            call.program([[size if size == 1 else f"n{size}" for size in array.shape] for array in call.arrays])
    with _stage(call, "in its gradient"):
        return check_derivatives(call, shapes, derivatives, surrogate)


@contextmanager
def _stage(call: Call, name: str) -> Iterator[None]:
    try:
        yield
    except PirError as error:
        problem = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
        cause = None if isinstance(error, Mismatch) else error
        raise Mismatch(f"op_check: {call} failed {name}:\n  {problem}") from cause


def _first_run(prog: Program, call: Call, *, compiled: bool = False) -> list[Array]:
    """The results, with the random stream started again."""
    prog.seed = 0
    return list((compile(prog)(call.feed) if compiled else interpret(prog, call.feed)).values())


def _lower(call: Call, prog: Program) -> None:
    if hasattr(call.op, "op_name") and call.name not in prog.op_counts():
        raise Mismatch(f"the call left no op named {call.name} in the program")
    to_prim(prog)
    if left := prog.op_counts().keys() - PRIMITIVES:
        raise Mismatch(f"to_prim left ops that are no primitives: {', '.join(sorted(left))}")
    verify(prog)


def _check_values(call: Call, results: Sequence[Array], reference: Reference, tolerance: Tolerance) -> list[Array]:
    """Return the reference's results. Where its own rounding is what differs, they are those from float64."""
    expected = call.expected(reference)
    tolerance.check_types(results, expected)
    try:
        tolerance.check(results, expected)
    except Mismatch:
        precise = call.in_float64().expected(reference)
        with np.errstate(all="ignore"):
            expected = [wide.astype(result.dtype) for wide, result in zip(precise, results, strict=True)]
        tolerance.check(results, expected)
    return expected


def _check_small_results(call: Call, reference: Reference, tolerance: Tolerance) -> None:
    """A tolerance that allows for cancellation hides errors in small results. In float64 it need not."""
    prog = call.program()
    if narrowest_rounding(prog) == dtypes.FLOAT64.itemsize:
        results = list(interpret(prog, call.feed).values())
        for position, (result, wanted) in enumerate(zip(results, call.expected(reference), strict=True)):
            if result.dtype == wanted.dtype == dtypes.FLOAT64 and result.shape == wanted.shape:
                tolerance.scaled_to(wanted).check_elements(result, wanted, f"result {position}")


def _check_random(call: Call, prog: Program, reference: Reference, tolerance: Tolerance) -> list[Array]:
    """Return the first run's results, which every other way to run the op must draw too."""
    draws = [_first_run(prog, call)]
    runs = min(max(_DRAWN_ELEMENTS // max(draws[0][0].size, 1), _FEWEST_RUNS), _MOST_RUNS)
    if prog.random.argument:  # a fixed seed has only one draw to show
        draws += [list(interpret(prog, call.feed).values()) for _ in range(runs - 1)]
    expected = [call.expected(reference) for _ in range(runs)]
    tolerance.check_types(draws[0], expected[0])
    for position in range(len(draws[0])):
        have, want = (np.stack([run[position] for run in rows]) for rows in (draws, expected))
        check_draws(have, want, tolerance, f"result {position}")
    return draws[0]


def _check_symbolic(
    call: Call,
    shapes: Shapes,
    expected: Sequence[Array],
    reference: Reference | None,
    tolerance: Tolerance,
    compiled: bool,
) -> None:
    described = f"with the symbolic shapes {', '.join(map(str, shapes))}".replace("'", "")
    with _stage(call, f"{described}, on the interpreter"):
        prog = call.program(shapes)
        _lower(call, prog)
        results = _first_run(prog, call)
        tolerance.check(results, expected)
        _check_inferred_shapes(call, prog, results)
    if compiled:
        with _stage(call, f"{described}, compiled"):
            tolerance.check(_first_run(prog, call, compiled=True), expected)
    if reference is not None:
        if separate := call.separate_shapes(shapes):  # or the sizes of a square sample would never vary
            shapes, prog = separate, call.program(separate)
        for other in call.grown(shapes):
            with _stage(other, "with symbolic shapes, at other sizes than the sample's"):
                _check_other_size(other, prog, reference, expected, tolerance)


def _check_inferred_shapes(call: Call, prog: Program, results: Sequence[Array]) -> None:
    sizes = bind_sizes({name: value.type for name, value in prog.inputs.items()}, [x.shape for x in call.arrays])
    for position, (value, result) in enumerate(zip(prog.outputs.values(), results, strict=True)):
        inferred = [dims.substitute(dim, sizes) for dim in value.shape]
        if any(isinstance(dim, int) and dim != size for dim, size in zip(inferred, result.shape, strict=True)):
            raise Mismatch(f"result {position} is typed {value.type}, but has shape {result.shape}")


def _check_other_size(
    call: Call, prog: Program, reference: Reference, of_sample: Sequence[Array], tolerance: Tolerance
) -> None:
    """Catch a size that the rule has built in. The op or the reference may refuse the size, or ignore it."""
    try:
        results, expected = list(interpret(prog, call.feed).values()), call.expected(reference)
    except PirError:
        return
    if not all(map(np.array_equal, expected, of_sample)):
        _check_values(call, results, reference, Tolerance(call.arrays, tolerance.rtol, tolerance.atol))
