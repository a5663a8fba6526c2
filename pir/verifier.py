"""Checking the IR's invariants."""

from __future__ import annotations

from pir.dims import SymDim
from pir.errors import InvalidProgramError, PirError
from pir.ir import Block, Operation, RuleBody, Value
from pir.primitive import PRIMITIVE_TABLE
from pir.program import Program, check_program


def verify(prog: Program) -> None:
    """Raise InvalidProgramError unless the program is well-typed SSA whose symbols are all given by something."""
    check_program(prog, "verify")
    symbols = {dim for value in prog.inputs.values() for dim in value.shape if isinstance(dim, SymDim) and dim.name}
    for name, value in prog.inputs.items():
        if not value.type.symbols <= symbols:
            raise InvalidProgramError(f"input {name!r} is {value.type}, but no input has each of those sizes alone")
    declared = {**prog.parameters, **prog.buffers}
    for name, value in prog.updates.items():
        if name not in declared or declared[name].type != value.type:
            raise InvalidProgramError(f"the update of {name!r} is {value.type}, but no state has that name and type")
    _Verifier().block(prog.entry, set(), symbols)


def _fail(op: Operation, problem: str) -> InvalidProgramError:
    return InvalidProgramError(f"{op.name}: {problem}").at(op.location)


class _Verifier:
    def __init__(self) -> None:
        self._sound_bodies: set[RuleBody] = set()

    def block(self, block: Block, defined: set[Value], symbols: set[SymDim]) -> None:
        """Check a block that may use `defined` and `symbols`, and leave both as they were."""
        defined.update(block.arguments)
        new_symbols: list[SymDim] = []
        ops = block.ops
        for op in ops:
            self._operands(op, defined)
            new_symbols += [symbol for symbol in op.defines if symbol not in symbols]
            if op.name == "while":
                symbols.update(op.defines)
            if op.body:
                self._composite(op, op.body, symbols)
            else:
                for region in op.regions:
                    self.block(region, set() if op.name == "custom_vjp" else defined, symbols)
                self._primitive(op)
            symbols.update(op.defines)
            if unknown := op.mentioned_symbols() - symbols:
                raise _fail(op, f"no input or earlier op gives the size {', '.join(sorted(map(str, unknown)))}")
            defined.update(op.results)
        self._operands(block.terminator, defined)
        defined.difference_update(block.arguments, *(op.results for op in ops))
        symbols.difference_update(new_symbols)

    def _operands(self, op: Operation, defined: set[Value]) -> None:
        for position, operand in enumerate(op.operands):
            if operand not in defined:
                raise _fail(op, f"operand {position}, a {operand.type}, is not defined before it, in its scope")
        if any(result.op is not op for result in op.results):
            raise _fail(op, "one of its results belongs to another op")

    def _composite(self, op: Operation, body: RuleBody, symbols: set[SymDim]) -> None:
        for what, mine, its in (
            ("operands", op.operands, body.block.arguments),
            ("results", op.results, body.block.results),
        ):
            if [value.type for value in mine] != [value.type for value in its]:
                raise _fail(op, f"its {what} are {[v.type for v in mine]}, but its body's are {[v.type for v in its]}")
        if body not in self._sound_bodies:
            results = body.block.results
            if len(set(results)) != len(results) or any(result.op is None for result in results):
                raise _fail(op, "each result of its body must be a separate result of an op")
            self.block(body.block, set(), symbols)
            self._sound_bodies.add(body)

    def _primitive(self, op: Operation) -> None:
        if op.name not in PRIMITIVE_TABLE:
            raise _fail(op, "it is no primitive, and has no body")
        try:
            types = PRIMITIVE_TABLE[op.name].result_types(
                [value.type for value in op.operands], op.attributes, op.regions
            )
        except PirError as error:
            raise InvalidProgramError(error.args[0]).at(op.location) from None
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise _fail(op, f"it has the wrong operands, attributes or regions ({error})") from None
        if types != [result.type for result in op.results]:
            raise _fail(op, f"its results must be {types}, but are {[result.type for result in op.results]}")
