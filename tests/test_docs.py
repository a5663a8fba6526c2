"""Every example in the README and the manual runs, and every link between their pages leads somewhere.

A page's Python blocks run as one script, and then its `pirkit` command lines, in the same folder.
`<!-- test: slow -->` before a block keeps it for `pytest -m slow`.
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
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:<!-- test: (\w+) -->\s*)?^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def script_of(page, slow=False):
    """The page's examples, each on the lines that it has in the page, so that a traceback points to the right one."""
    text, script = page.read_text("utf-8"), ""
    for example in EXAMPLE.finditer(text):
        if not example[1] or (slow and example[1] == "slow"):
            script += "\n" * (text.count("\n", 0, example.start(2)) - script.count("\n")) + textwrap.dedent(example[2])
    return script


def commands_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line.startswith("pirkit ")]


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
    script = folder / f"{page.stem}-examples.py"
    script.write_text(script_of(page, slow), "utf-8")
    commands = [line for line in commands_of(page) if "| dot" not in line or shutil.which("dot")]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in ([sys.executable, script], *(["bash", "-o", "pipefail", "-c", line] for line in commands)):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"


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
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
