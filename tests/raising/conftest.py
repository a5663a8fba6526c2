import pytest

from tests.raising.raising import only_built_in_rules


@pytest.fixture(autouse=True)
def apart_from_other_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with only_built_in_rules():
        yield
