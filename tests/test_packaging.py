"""What a user gets from an install, as against the checkout that the other tests import."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import pirkit as pk

ROOT = Path(__file__).parents[1]
PACKAGES = ("pir", "prim_rules", "passes", "pirkit")
HEAVY = ("numba", "llvmlite", "onnx", "torch", "scipy", "networkx", "rich", "mpi4py")

NEEDS_AN_EXTRA = {
    "torch": "pk.from_torch(None, ())",
    "mpi": """
os.environ.update(PMI_SIZE="2", PMI_RANK="0")  # as mpiexec sets them
with pk.Program() as prog:
    prog.output("y", pk.shard_tensor(prog.input("x", [4], "float32"), pk.ProcessMesh([0, 1]), [pk.Shard(0)]))
pk.compile(prog)
""",
}


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def error_without(extra, python, **options):
    script = (
        f"import os, sys\nsys.modules.update(torch=None, mpi4py=None)\nimport pirkit as pk\n{NEEDS_AN_EXTRA[extra]}"
    )
    return subprocess.run([python, "-c", script], capture_output=True, text=True, **options).stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    (path,) = folder.glob("pirkit-*-py3-none-any.whl")
    return path


def test_the_wheel_holds_the_four_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
        (entry_points,) = (archive.read(name) for name in archive.namelist() if name.endswith("/entry_points.txt"))
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file())
    assert packed == {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    assert {f"{package}/py.typed" for package in PACKAGES} <= packed
    assert b"[console_scripts]\npirkit = " in entry_points and b"[torch_dynamo_backends]\npirkit = " in entry_points


def test_importing_loads_nothing_heavy():
    loaded = output_of(sys.executable, "-c", "import sys, pirkit; print(*sys.modules)").split()
    assert "pirkit" in loaded and not set(HEAVY) & set(loaded)


@pytest.mark.parametrize("extra", NEEDS_AN_EXTRA)
def test_a_missing_extra_is_named_with_its_install_command(extra):
    assert f"pip install 'pirkit[{extra}]'" in error_without(extra, sys.executable)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_works_with_no_compiler_and_no_extras(source, wheel, tmp_path):
    """It downloads the dependencies. The install from git is of the last commit."""
    requirement, programs = wheel if source == "wheel" else f"git+{ROOT.as_uri()}", tmp_path / "env" / "bin"
    output_of(sys.executable, "-m", "venv", tmp_path / "env")
    output_of(programs / "pip", "install", "--no-compile", requirement, cwd=tmp_path)

    with pk.Program() as prog:
        prog.output("y", pk.softmax(pk.gelu(prog.input("x", ["batch", 8], "float32"))))
    pk.save(prog, tmp_path / "model.onnx")
    shutil.copy(ROOT / "examples" / "small_target.txt", tmp_path)
    bare = {"PATH": os.fspath(programs), "HOME": os.fspath(tmp_path)}  # no compiler, and an empty kernel cache

    def pirkit(arguments):
        return output_of("pirkit", *arguments.split(), cwd=tmp_path, env=bare)

    assert pirkit("--version") == f"pirkit {wheel.name.split('-')[1]}\n"
    pirkit("demo")
    pirkit("lower model.onnx -o small.onnx --target small_target.txt --check")
    assert "softmax" not in pk.load(tmp_path / "small.onnx").op_counts()
    pirkit("show model.onnx --html model.html")
    assert "softmax" in (tmp_path / "model.html").read_text("utf-8")
    for extra in NEEDS_AN_EXTRA:
        assert f"pirkit[{extra}]" in error_without(extra, programs / "python", cwd=tmp_path, env=bare)
