"""Flags that take the names of a model's tensors."""

from __future__ import annotations

import argparse
import re

from pir.errors import ArgumentError


def add_names_argument(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    parser.add_argument(flag, action="append", metavar="NAMES", help=f"{meaning}, with commas; may be repeated")


def given_names(arguments: argparse.Namespace, flag: str) -> list[str] | None:
    r"""None if the flag was not given. `\,` is a comma within a name."""
    texts = getattr(arguments, flag)
    if texts is None:
        return None
    names = [name.strip().replace(r"\,", ",") for text in texts for name in re.split(r"(?<!\\),", text)]
    if not all(names):
        raise ArgumentError(f"--{flag} takes the names of tensors, as in a,b, but one is empty")
    return list(dict.fromkeys(names))
