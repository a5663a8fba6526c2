"""Write the pinned surface and the reference pages from the code. With --check, print how they differ instead."""

import argparse
import difflib
import sys

from tests.surface.offered import ROOT
from tests.surface.pages import api_page, ops_page
from tests.surface.pin import surface_text
from tests.surface.primitives_page import primitives_page
from tests.surface.rewrites_page import rewrites_page

FILES = {
    "tests/surface/public-surface.txt": surface_text,
    "docs/reference-api.md": api_page,
    "docs/reference-ops.md": ops_page,
    "docs/reference-primitives.md": primitives_page,
    "docs/reference-rewrites.md": rewrites_page,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, differences = parser.parse_args().check, []
    for name, generate in FILES.items():
        path, text = ROOT / name, generate()
        if check:
            old, new = path.read_text("utf-8").splitlines(), text.splitlines()
            differences += difflib.unified_diff(old, new, name, "the code", n=0, lineterm="")
        else:
            path.write_text(text, "utf-8")
    if differences:
        sys.exit("\n".join([*differences, "If these changes are meant, run `make reference`."]))


if __name__ == "__main__":
    main()
