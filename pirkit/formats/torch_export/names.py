"""Where a program's names go in a module. fx writes them into Python source, so they have to be harmless there."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Collection, Iterable

_UNSAFE = re.compile(r"[^A-Za-z0-9_/:#@=+~ \-\[\]()]")


def argument_names(names: Iterable[str]) -> list[str]:
    """Identifiers that hide nothing which the generated code uses."""
    found: dict[str, None] = {}
    for name in names:
        name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while (
            name in found
            or name in ("self", "torch", "inf", "nan")
            or keyword.iskeyword(name)
            or _is_used_built_in(name)
        ):
            name += "_"
        found[name] = None
    return list(found)


def _is_used_built_in(name: str) -> bool:
    return name != "input" and hasattr(builtins, name)


def state_paths(names: Iterable[str], of_root: Collection[str], of_modules: Collection[str]) -> dict[str, str]:
    """Each name as a path through submodules. It changes only where PyTorch could not hold it.

    `of_root` and `of_modules` are the attributes that those have already.
    """
    paths: dict[str, str] = {}
    leaves, modules = set[str](), set[str]()
    for name in sorted(names, key=lambda name: _UNSAFE.search(name.replace(".", "")) is not None):
        path, parts = "", [_UNSAFE.sub("_", part) or "_" for part in name.split(".")]
        while parts:
            part, prefix = parts.pop(0), f"{path}." if path else ""
            if parts and prefix + part in leaves:  # as for `w.step` beside `w`
                parts[0] = f"{part}_{parts[0]}"
                continue
            while (
                part in (of_modules if path else of_root)
                or keyword.iskeyword(part)
                or (part.startswith("__") and not part.endswith("__"))
                or prefix + part in leaves
                or (not parts and prefix + part in modules)
            ):
                part += "_"
            path = prefix + part
            (modules if parts else leaves).add(path)
        paths[name] = path
    return paths
