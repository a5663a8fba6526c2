"""The public surface changes only on purpose, and the manual describes all of it."""

import importlib
import re
import subprocess
import sys

import pytest

import pirkit as pk
from tests.surface.offered import PACKAGES, ROOT, command_arguments, environment_variables


def test_the_pinned_surface_and_the_reference_match_the_code():
    """In a process of its own, where no test has registered a rule."""
    done = subprocess.run([sys.executable, "-m", "tests.surface", "--check"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", PACKAGES[:-1])
def test_a_lower_package_offers_the_objects_that_pirkit_does(name):
    package = importlib.import_module(name)
    assert [each for each in package.__all__ if getattr(pk, each) is not getattr(package, each)] == []


def test_capture_is_offered_whole_though_it_is_loaded_late():
    names = importlib.import_module("pirkit.capture").__all__
    assert set(names) <= set(pk.__all__) & set(dir(pk))


def test_no_name_is_offered_twice_or_without_a_docstring():
    assert len(set(pk.__all__)) == len(pk.__all__)
    assert [name for name in pk.__all__ if not getattr(pk, name).__doc__] == []


def test_the_manual_names_every_flag_and_variable():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    usages = " ".join(usage for arguments in command_arguments().values() for usage in arguments)
    words = {*command_arguments(), *re.findall(r"--[\w-]+", usages), *environment_variables()}
    assert {word for word in words if not re.search(rf"{word}(?![\w-])", manual)} == set()


def test_the_manual_and_the_examples_use_only_public_names():
    files = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.py")]
    used = {(name, file.name) for file in files for name in re.findall(r"\bpk\.(\w+)", file.read_text("utf-8"))}
    assert {(name, file) for name, file in used if name not in pk.__all__} == set()
