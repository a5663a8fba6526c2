"""numba's lowering of a typed kernel to LLVM IR, as one C function with no runtime, wrapper or exceptions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir as llvm

from .inference import PLAIN_DTYPES, RANGE, TypingContext, VecType, expand
from .language import PYTHON_CALLABLES, Builtin
from .numba_internals import (
    UNDEFINED_TYPE,
    BaseTargetContext,
    ConfigStack,
    Flags,
    FunctionDescriptor,
    LeanLower,
    Pair,
    PythonFunctionDescriptor,
    errors,
    gep_inbounds,
    ir,
    types,
    unliteral,
    voidptr_t,
)
from .system import RUN_PARAMETER
from .vectors import DType, bool_

_WORD, _BIT = llvm.IntType(64), llvm.IntType(1)
_CURSOR = llvm.LiteralStructType([_WORD] * 3)  # a range's next value, stop and step
_ITEM = llvm.LiteralStructType([_WORD, _BIT])  # a range's value and whether there is one
_NOTHING = voidptr_t(None)


def _element_type(dtype: DType) -> llvm.Type:
    if dtype.kind == "float":
        return llvm.FloatType() if dtype.bits == 32 else llvm.DoubleType()
    return _BIT if dtype == bool_ else llvm.IntType(dtype.bits)


@cache
def _value_type(numba_type: types.Type) -> llvm.Type:
    if isinstance(numba_type, VecType):
        element = _element_type(numba_type.dtype)
        return element if numba_type.lanes == 1 else llvm.VectorType(element, numba_type.lanes)
    if dtype := PLAIN_DTYPES.get(unliteral(numba_type)):
        return _element_type(dtype)
    if isinstance(numba_type, Pair):
        return _ITEM
    return _CURSOR.as_pointer() if numba_type == RANGE else _NOTHING.type


class TargetContext(BaseTargetContext):
    """Like the typing context, it knows the kernel language and nothing else."""

    def refresh(self) -> None:
        pass

    def subtarget(self, **options: object) -> "TargetContext":
        return self

    def create_ir_module(self, name: str) -> llvm.Module:
        """All that lowering needs of a code library."""
        return llvm.Module()

    def get_constant_generic(self, builder: llvm.IRBuilder, numba_type: types.Type, value: Any) -> llvm.Value:
        return _value_type(numba_type)(value) if isinstance(value, int | float) else _NOTHING

    def get_constant_null(self, numba_type: types.Type) -> llvm.Value:
        return _value_type(numba_type)(None)

    def cast(self, builder: llvm.IRBuilder, value: llvm.Value, source: types.Type, target: types.Type) -> llvm.Value:
        if source is target or unliteral(source) == unliteral(target):
            return value
        if source is UNDEFINED_TYPE:
            return self.get_constant_null(target)
        if value.type == _BIT and target == types.int64:
            return builder.zext(value, _WORD)
        raise errors.TypingError(f"a variable must keep one type, but has both {source} and {target}")


class _Verbatim(llvm.Instruction):
    """Lines of IR text. They may open blocks of their own, as the code around them has no phis to mislead."""

    def __init__(self, block: llvm.Block, text: str) -> None:
        self.parent, self.text = block, text

    def __str__(self) -> str:
        return self.text


class _Named(llvm.Value):
    """A value that verbatim IR defines."""

    def __init__(self, value_type: llvm.Type, name: str) -> None:
        self.type, self.name = value_type, name

    def get_reference(self) -> str:
        return self.name


class _KernelLowering(LeanLower):
    def init(self) -> None:
        super().init()
        self.declarations: set[str] = set()
        self.sites = 0

    def setup_function(self, descriptor: FunctionDescriptor) -> None:
        # Only the driver's entry point has a result; any other kernel returns 0.
        self.function = llvm.Function(self.module, llvm.FunctionType(_WORD, [_WORD] * 5), descriptor.mangled_name)
        self.function.args[-1].name = RUN_PARAMETER
        self.function.attributes.add("nounwind")
        self.entry_block = self.function.append_basic_block("entry")
        self.builder = llvm.IRBuilder(self.entry_block)

    def extract_function_arguments(self) -> None:
        self.fnargs = self.function.args[:-1]

    def pre_block(self, block: ir.Block) -> None:
        """numba looks for `try` blocks here."""

    def lower_block(self, block: ir.Block) -> None:
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, ir.Return):
                value = self.loadvar(statement.value.name)
                self.builder.ret(value if value.type == _WORD else _WORD(0))
            elif isinstance(statement, ir.Assign):
                name = statement.target.name
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            else:
                self.lower_inst(statement)

    def alloca(self, name: str, numba_type: types.Type) -> llvm.Value:
        return self._stack_slot(_value_type(numba_type))

    def lower_expr(self, result_type: types.Type, expr: ir.Expr) -> llvm.Value:
        match expr.op:
            case "call":
                function = self.typeof(expr.func.name).value
                if function is range:
                    return self._start_range([self.loadvar(bound.name) for bound in expr.args])
                return self._apply(function, expr.args, result_type)
            case "binop" | "inplace_binop":
                return self._apply(PYTHON_CALLABLES[expr.fn], [expr.lhs, expr.rhs], result_type)
            case "unary":
                return self._apply(PYTHON_CALLABLES[expr.fn], [expr.value], result_type)
            case "getiter":
                return self.loadvar(expr.value.name)
            case "iternext":
                return self._advance_range(self.loadvar(expr.value.name))
            case "pair_first" | "pair_second":
                return self.builder.extract_value(self.loadvar(expr.value.name), int(expr.op == "pair_second"))
            case "cast" | "null" | "undef":
                return super().lower_expr(result_type, expr)
        raise errors.TypingError(f"{expr} is not part of the kernel language", loc=expr.loc)

    def _apply(self, builtin: Builtin, arguments: Sequence[ir.Var], result_type: types.Type) -> llvm.Value:
        expansion = expand(builtin, [self.typeof(argument.name) for argument in arguments])
        names = [self.loadvar(argument.name).get_reference() for argument in arguments]
        self.sites += 1
        site = f"site{self.sites}"
        self.builder._insert(_Verbatim(self.builder.block, expansion.body.format(*names, site=site)))
        self.declarations |= expansion.declarations
        result = _Named(_value_type(expansion.result_type), expansion.result.format(*names, site=site))
        return self.context.cast(self.builder, result, expansion.result_type, result_type)

    def _stack_slot(self, value_type: llvm.Type) -> llvm.Value:
        with self.builder.goto_block(self.entry_block):
            return self.builder.alloca(value_type)

    def _start_range(self, bounds: list[llvm.Value]) -> llvm.Value:
        start, stop, step = [*([_WORD(0)] if len(bounds) == 1 else []), *bounds, _WORD(1)][:3]
        cursor = self._stack_slot(_CURSOR)
        for field, value in zip(self._fields(cursor), (start, stop, step), strict=True):
            self.builder.store(value, field)
        return cursor

    def _advance_range(self, cursor: llvm.Value) -> llvm.Value:
        """Compares with the stop, where numba's range divides to find a trip count."""
        builder, fields = self.builder, self._fields(cursor)
        value, stop, step = map(builder.load, fields)
        builder.store(builder.add(value, step, flags=["nsw"]), fields[0])
        rising = builder.icmp_signed(">", step, _WORD(0))
        valid = builder.select(rising, builder.icmp_signed("<", value, stop), builder.icmp_signed(">", value, stop))
        return builder.insert_value(builder.insert_value(_ITEM(None), value, 0), valid, 1)

    def _fields(self, cursor: llvm.Value) -> list[llvm.Value]:
        return [gep_inbounds(self.builder, cursor, 0, field) for field in range(3)]


@cache
def contexts() -> tuple[TypingContext, TargetContext]:
    typing = TypingContext()
    return typing, TargetContext(typing, "cpu")


def lower(function: ir.FunctionIR, variable_types: dict, signatures: dict, symbol: str) -> str:
    """The text of an LLVM module that defines `function` under the name `symbol`."""
    descriptor = PythonFunctionDescriptor.from_specialized_function(
        function, variable_types, types.int64, signatures, lambda *_, **__: symbol, False, False, ()
    )
    _, target = contexts()
    with ConfigStack().enter(Flags()):
        lowerer = _KernelLowering(target, target, descriptor, function)
        lowerer.lower_normal_function(descriptor)
    # Calls go through the GOT, never the PLT: the loader reserves no room for a PLT stub's entry, and would abort.
    declarations = [f"declare {signature} nonlazybind" for signature in sorted(lowerer.declarations)]
    flags = ["!llvm.module.flags = !{!0}", '!0 = !{i32 7, !"RtLibUseGOT", i32 1}']
    return "\n".join([str(lowerer.function), *declarations, *flags])
