"""A damaged model loads as a valid program, or is refused by name. `pytest -m slow tests/files` tries many more."""

import itertools
import random

import pytest

from tests.files import mutations
from tests.files.guarded import refusal_of

ROUNDS = {"texts": 800, "pir_headers": 300, "paddle_programs": 120, "onnx_models": 1000, "raw_bytes": 600}


@pytest.mark.parametrize("factor", [1, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ROUNDS)
def test_a_damaged_model_is_valid_or_refused(kind, factor, tmp_path):
    rounds, refused = ROUNDS[kind] * factor, 0
    for path, change in itertools.islice(getattr(mutations, kind)(tmp_path, random.Random(factor)), rounds):
        try:
            refused += refusal_of(path) is not None
        except BaseException as error:
            error.add_note(f"{path}: {change}")
            raise
    assert refused > rounds / 4, "the changes do too little damage"
