"""A function's converted twin: the rewritten syntax tree, compiled, with the same globals and closure."""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import itertools
from types import CellType, CodeType, FunctionType, ModuleType

from pirkit.capture.syntax.expressions import RUNTIME, Scope
from pirkit.capture.syntax.names import parameters
from pirkit.capture.syntax.source import find_definition
from pirkit.capture.syntax.statements import rewrite

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_converted: dict[tuple[str, CodeType], CodeType | None] = {}  # equal code objects may come from different files


def convert(function: FunctionType, runtime: ModuleType) -> FunctionType | None:
    """`function`, with `runtime` steering all that it does. None if it has no source."""
    original = function.__code__
    if RUNTIME in original.co_freevars:
        return function
    key = original.co_filename, original
    if key not in _converted:
        _converted[key] = _converted_code(function)
    code = _converted[key]
    if code is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True)) | {RUNTIME: CellType(runtime)}
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    return twin


def _converted_code(function: FunctionType) -> CodeType | None:
    original = function.__code__
    found = None if original.co_flags & _ASYNCHRONOUS else find_definition(original, function.__globals__)
    if found is None:
        return None
    node = copy.deepcopy(found)
    # The twin gets the function's own defaults, and is not decorated again.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    is_method = "__class__" in original.co_freevars and original.co_argcount
    receiver = parameters(node)[0].arg if is_method else None
    rewrite(node, Scope(frozenset(original.co_freevars), class_name=_class_name(original), receiver=receiver))
    # Inside a function that takes them as parameters, the free variables stay free.
    module = ast.parse(f"def enclosing({', '.join([RUNTIME, *original.co_freevars])}): pass")
    enclosing = module.body[0]
    assert isinstance(enclosing, ast.FunctionDef)
    if isinstance(node, ast.FunctionDef):
        node.name, node.decorator_list, node.type_params = "_pirkit_twin_", [], []  # type: ignore[attr-defined]
    enclosing.body = [node if isinstance(node, ast.FunctionDef) else ast.Expr(node)]
    flags = __future__.annotations.compiler_flag
    compiled = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, dont_inherit=True)
    code = _only_function(_only_function(compiled))
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname)


def _only_function(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _class_name(code: CodeType) -> str:
    """The innermost class around the code, which its private names are mangled with."""
    parts = code.co_qualname.split(".")
    owners = [part for part, inner in itertools.pairwise(parts) if "<locals>" not in (part, inner)]
    return owners[-1] if owners else ""
