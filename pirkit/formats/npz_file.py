"""Named arrays in .npz files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.errors import FormatError
from pirkit.formats.atomic import replacing
from pirkit.formats.file_errors import accessing

# NumPy's files have no name for bfloat16, so np.savez stores it as two untyped bytes.
_STORED_BFLOAT16 = np.dtype("V2")


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays that `np.savez` wrote. Nothing is unpickled."""
    with accessing(path, "read"), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise FormatError(f"{path}: not a whole .npz file; write one with np.savez(path, name=array, ...)")
        try:
            with zipfile.ZipFile(file) as archive:
                return {name.removesuffix(".npy"): _read_member(archive, name) for name in archive.namelist()}
        except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise FormatError(f"{path}: not an .npz file of numeric arrays: {error}") from None


def _read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
    return array.view(dtypes.BFLOAT16) if array.dtype == _STORED_BFLOAT16 else array


def write_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    """As `np.savez`, which would take an array named "file" for its own argument, and add to the file's name."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                named = array.astype(dtypes.widened(array.dtype), copy=False)  # the format has no narrow dtypes
                np.lib.format.write_array(member, named, allow_pickle=False)
