"""The MODEL argument and the flags for reading it, which several commands share."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from passes.rewriting import REGISTERED
from pir import PirError, Program
from pir.dtypes import Array
from pir.errors import RuleError
from pir.rewrite import Rewrite
from pirkit.cli._inputs import given_ranks
from pirkit.cli._progress import working
from pirkit.formats import read_model
from pirkit.formats.file_errors import accessing
from pirkit.formats.npz_file import read_arrays


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .pir, ONNX, Paddle or .pt2 file, or IR text")
    add_reading_arguments(parser)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--constants", type=Path, metavar="FILE.npz", help="bind some inputs to these arrays")
    meaning = "the rank of an ONNX input that declares none; may be repeated"
    parser.add_argument("--rank", action="append", default=[], metavar="INPUT=N", help=meaning)
    parser.add_argument(
        "--rules",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file to run first, for its rules and rewrites; may be repeated",
    )


def load_model(arguments: argparse.Namespace, **options: Any) -> Program:
    """Run the --rules files, then read MODEL with the options of `read_model`."""
    load_rules(arguments.rules)
    with working(f"reading {arguments.model}"):
        return read_model(arguments.model, given_constants(arguments), ranks=given_ranks(arguments), **options)


def is_the_model(path: Path, arguments: argparse.Namespace) -> bool:
    return path.exists() and arguments.model.exists() and path.samefile(arguments.model)


def given_constants(arguments: argparse.Namespace) -> dict[str, Array]:
    return {} if arguments.constants is None else read_arrays(arguments.constants)


def given_limits(rules_files: Iterable[ModuleType]) -> dict[str, Any]:
    """The predicates, by ONNX op type, that these files have under the name LIMITS."""
    tables = [vars(module).get("LIMITS", {}) for module in rules_files]
    if not all(isinstance(table, dict) for table in tables):
        raise RuleError("LIMITS in a --rules file must be a dict from op types to predicates")
    return {op_type: predicate for table in tables for op_type, predicate in table.items()}


def load_rules(paths: Iterable[Path]) -> list[ModuleType]:
    """Run each file once, as a module that can import the files beside it."""
    return [_run_rules_file(path) for path in dict.fromkeys(paths)]


def _run_rules_file(path: Path) -> ModuleType:
    with accessing(path, "read"):
        source = path.read_bytes()
    loader = SourceFileLoader(f"_pirkit_rules_{len(sys.modules)}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        exec(loader.source_to_code(source, str(path)), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}:{lines[-1]}" if lines else path
        cause = error if isinstance(error, PirError) else f"{type(error).__name__}: {error}"
        raise RuleError(f"{where}: {cause}") from error
    for made in vars(module).values():  # a command has no other way to be given what pk.rewrite makes
        if isinstance(made, Rewrite) and made not in REGISTERED:
            REGISTERED.insert(0, made)
    return module
