"""A sample of the planted faults, and real models. `python -m tests.check.mutations` plants them all."""

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit.check.comparing import compare_models
from pirkit.check.model import Model
from pirkit.check.request import Request
from tests import pretrained
from tests.check import mutations, subjects
from tests.check.models import lowered


@pytest.mark.parametrize(
    ("subject", "count"), [("cnn", 16), ("decoder", 16), pytest.param("minilm", 6, marks=pytest.mark.models)]
)
def test_a_sample_of_faults_is_caught(subject, count):
    verdicts = list(mutations.verdicts(subject, count))
    assert len(verdicts) == count and len({kind for kind, _, _ in verdicts}) >= 5
    assert [each for each in verdicts if each[2] != "differ"] == []


@pytest.mark.slow
def test_nearly_all_faults_are_caught():
    verdicts = [each[2] for subject, count in mutations.COUNTS.items() for each in mutations.verdicts(subject, count)]
    assert len(verdicts) >= 300 and verdicts.count("differ") >= 0.98 * len(verdicts)


@pytest.mark.parametrize("subject", ["cnn", "decoder"])
def test_the_subject_agrees_with_its_lowering(subject, tmp_path):
    onnx.save(getattr(subjects, subject)()[0].model, source := tmp_path / "a.onnx")
    report = pk.compare(source, lowered(source))
    assert report.ok and not report.notes and not report.coverage.skipped, report


@pytest.mark.models
@pytest.mark.parametrize(
    ("table", "rows"), [("position", slice(4, None)), ("position", 511), ("word", 23456), ("token_type", 1)]
)
def test_minilm_with_rows_of_an_embedding_zeroed(table, rows):
    source = Model(pretrained.minilm())
    model = onnx.ModelProto.FromString(source.file.model.SerializeToString())
    (tensor,) = (x for x in model.graph.initializer if x.name == f"embeddings.{table}_embeddings.weight")
    array = np.array(source.file.array(tensor))
    array[rows] = 0
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    report = compare_models(source, Model(source.file.edited(model)), Request())
    assert report.verdict == "differ" and f"{table}_embeddings/Gather" in report.divergence.source
