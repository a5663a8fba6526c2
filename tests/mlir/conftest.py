import pytest

from tests.mlir.batches import path_with_iree


@pytest.fixture(autouse=True)
def iree_on_path(monkeypatch):
    monkeypatch.setenv("PATH", path_with_iree())
