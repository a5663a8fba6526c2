"""Every Python example in the README and the manual runs, and every link between their pages leads somewhere."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- test: skip -->\s*)?^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's examples, each on the lines that it has in the page, so that a traceback points to the right one."""
    text, script = page.read_text("utf-8"), ""
    for example in EXAMPLE.finditer(text):
        if not example[1]:
            script += "\n" * (text.count("\n", 0, example.start(2)) - script.count("\n")) + textwrap.dedent(example[2])
    return script


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """In a process of its own, since examples register rules, and from a file, since to_static reads source."""
    script = tmp_path / f"{page.stem}-examples.py"
    script.write_text(script_of(page), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#]+)[^)]*\)", prose) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
