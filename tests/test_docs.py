"""Every example in the README and the manual runs, and every link between their pages leads somewhere.

A page's Python blocks run as one script, which must print what its `output` blocks show. Then its command lines run in
the same folder: those of `sh` blocks that start with `pirkit` must succeed, and those of `console` blocks must print
what follows them. In what is shown, `...` stands for any text, and a decimal fraction for any number.

Before a block, `<!-- test: slow -->` keeps it for `pytest -m slow`, and `<!-- test: file NAME -->` saves it as NAME.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pirkit as pk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:<!-- test: ([^>]+) -->\s*)?^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"<!-- test: file (\S+) -->\s*^```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page, slow=False):
    """The page's examples, each on the lines that it has in the page, so that a traceback points to the right one."""
    text, script = page.read_text("utf-8"), ""
    for example in EXAMPLE.finditer(text):
        if not example[1] or (slow and example[1] == "slow"):
            script += "\n" * (text.count("\n", 0, example.start(2)) - script.count("\n")) + textwrap.dedent(example[2])
    return script


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands_of(page):
    """Each command line, with the output that the page shows for it, or None."""
    lines = [line for block in blocks_of(page, "sh") for line in block.splitlines() if line.startswith("pirkit ")]
    steps = [step for block in blocks_of(page, "console") for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
    return [(line, None) for line in lines] + [tuple(step.split("\n", 1)) for step in steps]


def shows(shown, printed):
    pieces = [re.split(r"-?\d+(?:\.\d+)+(?:e[-+]\d+)?", part) for part in re.split(r"\s*\.\.\.\s*", shown.strip())]
    pattern = ".*".join(r"-?\d[\d.e+-]*".join(map(re.escape, part)) for part in pieces)
    return re.fullmatch(pattern, printed.strip(), re.DOTALL) is not None


def runs():
    for page in PAGES:
        if script_of(page) or commands_of(page):
            yield pytest.param(page, False, id=page.name)
        if script_of(page, slow=True) != script_of(page):
            yield pytest.param(page, True, id=f"{page.name}-slow", marks=pytest.mark.slow)


@pytest.fixture
def folder(tmp_path):
    """Holds the files that the pages take a reader to have."""
    with pk.Program() as prog:
        prog.output("y", pk.softmax(pk.gelu(prog.input("x", ["batch", 8], "float32"))))
    pk.save(prog, tmp_path / "model.onnx")
    shutil.copytree(ROOT / "tests" / "data" / "paddle" / "lenet", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize(("page", "slow"), list(runs()))
def test_the_examples_run(page, slow, folder):
    """In a process of its own, since examples register rules, and from a file, since to_static reads source."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*command):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=folder, env=environment, text=True, **streams)

    for name, content in FILE.findall(page.read_text("utf-8")):
        (folder / name).write_text(content, "utf-8")
    script = folder / f"{page.stem}-examples.py"
    script.write_text(script_of(page, slow), "utf-8")
    done = run(sys.executable, script)
    assert done.returncode == 0 and shows("...".join(["", *blocks_of(page, "output"), ""]), done.stdout), done.stdout

    for line, shown in commands_of(page):
        if "| dot" not in line or shutil.which("dot"):
            done = run("bash", "-o", "pipefail", "-c", line)
            assert done.returncode == 0 if shown is None else shows(shown, done.stdout), f"{line}\n{done.stdout}"


def test_shown_output_leaves_open_only_gaps_and_fractions():
    assert shows("2 ops\n...\nerror 1.5e-07: ok", "2 ops\n  Add 2\nerror 3e-08: ok\n")
    assert not shows("2 ops\n...", "3 ops\n  Add 3\n")
    assert not shows("...\nthe models agree", "the models differ\n")
    assert not shows("", "Traceback\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = [link for link in re.findall(r"(?<!\\)\]\(([^)]+)\)", prose_of(page, r"|`[^`\n]*`")) if "://" not in link]
    assert [link for link in links if not leads_somewhere(page, link)] == []


def prose_of(page, also_left_out=""):
    return re.sub(r"```.*?```" + also_left_out, "", page.read_text("utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []
