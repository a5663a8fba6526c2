"""Cut out the part of a model that lies between named tensors.

The part of an ONNX model has the model's own nodes, and the weights that they need.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from pir.errors import ArgumentError
from pirkit.check import extract
from pirkit.cli._inputs import given_ranks
from pirkit.cli._models import add_model_arguments, given_constants, is_the_model, load_model, load_rules
from pirkit.cli._names import add_names_argument, given_names
from pirkit.cli._progress import working
from pirkit.formats import read_model, save
from pirkit.formats.detection import detect_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_names_argument(parser, "--inputs", "the tensors to start from (default: the model's inputs)")
    add_names_argument(parser, "--outputs", "the tensors to end at (default: the model's outputs)")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="a .pir or an .onnx file")


def run(arguments: argparse.Namespace) -> int:
    path, suffix = arguments.output, arguments.output.suffix.lower()
    if suffix not in (".onnx", ".pir"):
        raise ArgumentError(f"cannot tell which format to write {path} in: it must end in .pir or .onnx")
    if is_the_model(path, arguments):
        raise ArgumentError(f"the part would overwrite the model, {arguments.model}; give -o another file")
    inputs, outputs = given_names(arguments, "inputs"), given_names(arguments, "outputs")
    if detect_format(arguments.model) != "onnx":
        part = extract(load_model(arguments), inputs, outputs)
        save(part, path)
        counts = part.op_counts()
    else:
        from pirkit.check.onnx_extraction import extract_onnx

        load_rules(arguments.rules)
        with working(f"cutting {arguments.model}"), TemporaryDirectory(prefix="pirkit-") as folder:
            cut = path if suffix == ".onnx" else Path(folder, "part.onnx")
            counts = extract_onnx(
                arguments.model, inputs, outputs, given_constants(arguments), given_ranks(arguments), cut
            )
            if cut is not path:
                save(read_model(cut), path)
    print(f"wrote {path}: " + (", ".join(f"{name} {count}" for name, count in counts.most_common()) or "no ops"))
    return 0
