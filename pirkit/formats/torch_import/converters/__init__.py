"""What ATen's ops mean, a file for each family. Importing this package fills the table."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
