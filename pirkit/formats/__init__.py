"""Reading and writing models. A format's module is imported on first use, since onnx is slow to import."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pir import Program
from pir.errors import ArgumentError
from pir.program import check_program
from pirkit.formats.constant_inputs import with_constant_inputs
from pirkit.formats.detection import detect_format
from pirkit.formats.file_errors import PathLike, as_path, loading
from pirkit.formats.limits import check_tensors
from pirkit.formats.text_file import read_text

__all__ = ["from_torch", "load", "save", "to_torch"]


def load(path: PathLike, constants: Mapping[str, Any] | None = None, ranks: Mapping[str, int] | None = None) -> Program:
    """Read a .pir file, an ONNX or Paddle model or a program's text. The format follows from the content.

    `constants` binds inputs to arrays, which an ONNX model needs for the inputs that decide its shapes.
    `ranks` are for the ONNX inputs that declare none, and whose nodes imply none.
    PyTorch's .pt2 files are read too. Unlike the others, such a file can run code: load only one that you trust.
    """
    return read_model(path, constants, ranks=ranks)


def read_model(
    path: PathLike,
    constants: Mapping[str, Any] | None = None,
    keep_unknown: bool = False,
    only_feed: Mapping[str, Any] | None = None,
    also_return: Collection[str] = (),
    ranks: Mapping[str, int] | None = None,
) -> Program:
    """`load`. With `keep_unknown`, an ONNX op that pirkit lacks stays in the program, for export alone.

    `only_feed` is all that the program will be run on, so an input that decides a shape takes its value from there.
    `also_return` makes outputs of an ONNX model's inner tensors.
    """
    file = as_path(path)
    if constants is not None and not isinstance(constants, Mapping):
        raise ArgumentError(f"constants must map input names to arrays, but is a {type(constants).__name__}")
    if ranks is not None and not isinstance(ranks, Mapping):
        raise ArgumentError(f"ranks must map input names to numbers, but is a {type(ranks).__name__}")
    with loading(file):
        return _read(file, constants, keep_unknown, only_feed, also_return, ranks)


def _read(
    file: Path,
    constants: Mapping[str, Any] | None,
    keep_unknown: bool,
    only_feed: Mapping[str, Any] | None,
    also_return: Collection[str],
    ranks: Mapping[str, int] | None,
) -> Program:
    match detect_format(file):
        case "onnx":
            from pirkit.formats.onnx_import import import_onnx

            read = partial(import_onnx, file, constants, keep_unknown, example=only_feed, also_return=also_return)
            read = partial(read, ranks=ranks)
            read = partial(read, lengths=None if keep_unknown else {})  # a check compares containers as they are
            imported = read()
            return (read(exact_shapes=True) if only_feed and not imported.holds_for(only_feed) else imported).program
        case _ if ranks:
            raise ArgumentError(f"only an ONNX model takes ranks; the inputs of {file} have theirs")
        case "paddle":
            from pirkit.formats.paddle_import import read_paddle

            return read_paddle(file, constants)
        case "pir":
            from pirkit.formats.pir_file import read_pir

            prog = read_pir(file)
        case "pt2":
            from pirkit.formats.torch_import.exported import read_pt2

            prog = read_pt2(file)
        case "text":
            prog = read_text(file)
    check_tensors(prog, file)
    return with_constant_inputs(prog, constants) if constants else prog


def from_torch(module: Any, example_args: Any, dynamic_shapes: Any = None) -> Program:
    """A torch.nn.Module as a Program, with a copy of its parameters and buffers under their PyTorch names.

    `example_args` is a tuple of arguments or a dict of keywords. `dynamic_shapes` is that of `torch.export.export`.
    """
    from pirkit.formats.torch_import.exported import import_module

    return import_module(module, example_args, dynamic_shapes)


def to_torch(prog: Program) -> Any:
    """Any program as a `torch.fx.GraphModule` of ATen ops, with a copy of its parameters and buffers under their names.

    The module takes the inputs in order, and returns the one output or a tuple. It trains as the program would.
    """
    check_program(prog, "to_torch")
    from pirkit.formats.torch_export.module import module_of

    return module_of(prog)


def save(
    prog: Program, path: PathLike, *, target: Iterable[str] | None = None, opset: int | None = None, **options: Any
) -> None:
    """Write a program as .pir, .onnx or .mlir, by the suffix. On any failure, an old file at `path` stays as it was.

    For ONNX, `target` lists the op types that the file may use, and `opset` is its version.
    For MLIR, `target` is the dialect: "stablehlo" or "tosa".
    """
    if not isinstance(prog, Program):
        raise ArgumentError(f"save takes a Program and then a path, but got a {type(prog).__name__} first")
    file = as_path(path)
    options |= {name: value for name, value in (("target", target), ("opset", opset)) if value is not None}
    match file.suffix.lower():
        case ".onnx":
            from pirkit.formats.onnx_export import write_onnx

            write_onnx(prog, file, **options)
        case ".mlir":
            from pirkit.formats.mlir.export import write_mlir

            write_mlir(prog, file, **options)
        case ".pir":
            from pirkit.formats.pir_file import write_pir

            if options:
                raise ArgumentError(f"cannot write {file} with {', '.join(options)}: a .pir file takes no options")
            check_tensors(prog, f"cannot write {file}")  # it would not open
            write_pir(prog, file)
        case _:
            raise ArgumentError(f"cannot tell which format to write {file} in: it must end in .pir, .onnx or .mlir")
