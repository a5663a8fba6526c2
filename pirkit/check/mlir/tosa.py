"""TOSA in its validator, and in Arm's reference model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pirkit.check.mlir.tools import Tools
from pirkit.formats.mlir.export import Signature

VALIDATION = (
    "--tosa-attach-target=specification_version=1.0 profiles=pro_fp,pro_int level=8k",
    "--tosa-validate=strict-op-spec-alignment",
    "--mlir-print-op-on-diagnostic=false",
)


class TosaReference(Tools):
    name = "TOSA's reference model"
    programs = ("tosa-opt", "tosa-translate", "tosa_reference_model")
    packages = "tosa-tools"

    def __init__(self, path: Path, signature: Signature, folder: Path) -> None:
        super().__init__(path, signature, folder)
        valid = self.folder / "valid.mlirbc"
        self.call("tosa-opt", self.path, *VALIDATION, "--emit-bytecode", "-o", valid)
        self.call("tosa-translate", "--serialize", valid, "-o", self.folder / "model.tosa")
        valid.unlink()

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        inputs = [f"TosaInput_{number}" for number in range(len(arguments))]
        outputs = [f"TosaOutput_{number}" for number in range(len(self.signature.results))]
        for name, array in zip(inputs, arguments, strict=True):
            signless = array.view(f"i{array.itemsize}") if array.dtype in dtypes.UNSIGNED else array
            np.save(self.folder / f"{name}.npy", np.asarray(signless, order="C"))
        description = {"tosa_file": "model.tosa", "ifm_name": inputs, "ofm_name": outputs}
        description |= {"ifm_file": [f"{name}.npy" for name in inputs], "ofm_file": [f"{name}.npy" for name in outputs]}
        (self.folder / "run.json").write_text(json.dumps(description))
        self.call("tosa_reference_model", "--test_desc", self.folder / "run.json", "--tosa_level", "EIGHTK")
        results = zip(outputs, self.signature.results, strict=True)
        return [np.load(self.folder / f"{name}.npy").view(each.dtype) for name, (_, each) in results]
