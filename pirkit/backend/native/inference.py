"""The kernel language's numba types, and numba's type inference with nothing in scope but that language."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from .language import PYTHON_CALLABLES, Builtin
from .numba_internals import BaseTypingContext, Pair, Signature, TypeInferer, errors, ir, literal, types, unliteral
from .vectors import DType, Vec, bool_, float64, int64, tracing, uint64

PLAIN_DTYPES = {types.int64: int64, types.uint64: uint64, types.boolean: bool_, types.float64: float64}
_PLAIN_TYPES = {dtype: plain for plain, dtype in PLAIN_DTYPES.items()}


class VecType(types.Type):
    def __init__(self, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vec({dtype}, {lanes})")


class Known(types.Dummy):
    """The type of a dtype or a function: the value is in the type, and nothing exists at run time."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(getattr(value, "name", None) or value.__name__)

    @property
    def key(self) -> Any:
        return self.value


RANGE = types.Opaque("range")


@dataclass(frozen=True)
class Expansion:
    """A builtin traced for one combination of argument types. The texts have the fields that `vectors` describes."""

    result_type: types.Type
    result: str
    body: str
    declarations: frozenset[str]


def expand(builtin: Builtin, arguments: Sequence[types.Type]) -> Expansion:
    # Only the literals that a formula reads are part of the key, so `x + 1` and `x + 2` share a trace.
    return _trace(builtin, *(t if i in builtin.literals else unliteral(t) for i, t in enumerate(arguments)))


@cache
def _trace(builtin: Builtin, *arguments: types.Type) -> Expansion:
    formula, plain = builtin.formula, builtin.plain_result
    if builtin.on_plain and all(t in PLAIN_DTYPES for t in arguments):
        formula, plain = builtin.on_plain, True
    try:
        with tracing() as trace:
            result = formula(*(_operand(t, i, i in builtin.literals) for i, t in enumerate(arguments)))
    except (TypeError, AttributeError) as error:
        raise errors.TypingError(f"{builtin.name}({', '.join(map(str, arguments))}): {error}") from error
    body, declarations = "\n  ".join(trace.lines), frozenset(trace.declarations)
    if result is None:
        return Expansion(types.none, "null", body, declarations)
    result_type = _PLAIN_TYPES[result.dtype] if plain else VecType(result.dtype, result.lanes)
    return Expansion(result_type, result.name, body, declarations)


def _operand(argument: types.Type, position: int, is_literal: bool) -> object:
    if is_literal:
        if not isinstance(argument, types.Literal):
            raise TypeError(f"argument {position + 1} must be a literal")
        return argument.literal_value
    if isinstance(argument, VecType):
        return Vec(argument.dtype, argument.lanes, f"{{{position}}}")
    if argument in PLAIN_DTYPES:
        return Vec(PLAIN_DTYPES[argument], 1, f"{{{position}}}")
    if isinstance(argument, Known):
        return argument.value
    raise TypeError(f"argument {position + 1} must be a value or a dtype")


@cache
def _known(value: object) -> Known:
    """Keeps the type alive: numba's table of types is weak, and making one is slow."""
    return Known(PYTHON_CALLABLES.get(value, value))


@lru_cache(maxsize=4096, typed=True)
def _literal(value: int) -> types.Literal:
    return literal(value)


class TypingContext(BaseTypingContext):
    """Loads none of numba's registries, which take seconds to import and hold nothing that a kernel may call."""

    def refresh(self) -> None:
        pass

    def resolve_value_type(self, value: object) -> types.Type:
        if value is None:
            return types.none
        if isinstance(value, float):
            return types.float64
        if isinstance(value, int):
            return _literal(value)
        if isinstance(value, Builtin | DType) or value is range or (callable(value) and value in PYTHON_CALLABLES):
            return _known(value)
        raise ValueError(f"{value!r} is not part of the kernel language")

    def resolve_function_type(self, function: Any, arguments: Sequence[types.Type], keywords: dict) -> Any:
        if keywords:
            raise errors.TypingError(f"{function} takes no keyword arguments")
        return Signature(self._result_type(function, arguments), tuple(arguments), None)

    def _result_type(self, function: Any, arguments: Sequence[types.Type]) -> types.Type:
        if isinstance(function, Known):
            if isinstance(function.value, Builtin):
                return expand(function.value, arguments).result_type
            if function.value is range and [unliteral(t) for t in arguments] in _RANGE_ARGUMENTS:
                return RANGE
        elif function in ("getiter", "iternext") and list(arguments) == [RANGE]:
            return RANGE if function == "getiter" else Pair(types.int64, types.boolean)
        raise errors.TypingError(f"{function}({', '.join(map(str, arguments))}) is not part of the kernel language")


_RANGE_ARGUMENTS = [[types.int64] * count for count in (1, 2, 3)]


class _NoWarnings:
    """Stands in for numba's warning collector, which swaps Python's warning filters for every constraint."""

    def catch_warnings(self, **location: object) -> AbstractContextManager[None]:
        return nullcontext()


class _Inferer(TypeInferer):
    """numba's own methods first try every constant and global as a literal, at the price of an exception each."""

    def typeof_const(self, inst: ir.Assign, target: ir.Var, const: object) -> None:
        self.add_type(target.name, self.resolve_value_type(inst, const), loc=inst.loc)

    def typeof_global(self, inst: ir.Assign, target: ir.Var, gvar: ir.Global) -> None:
        if gvar.value is ir.UNDEFINED:
            raise errors.TypingError(f"name {gvar.name!r} is not defined", loc=inst.loc)
        self.typeof_const(inst, target, gvar.value)


def infer_types(typing: TypingContext, function: ir.FunctionIR) -> tuple[dict, dict]:
    """The type of each variable and the signature of each call."""
    inferer = _Inferer(typing, function, _NoWarnings())
    for index, name in enumerate(function.arg_names):
        inferer.seed_argument(name, index, types.int64)
    inferer.build_constraint()
    inferer.propagate()
    variable_types, _, signatures = inferer.unify()
    return variable_types, signatures
