"""The built-in composite rules, a file for each family. Importing this package registers them."""

import importlib
import pkgutil

from pir import register_composite

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["register_composite"]
