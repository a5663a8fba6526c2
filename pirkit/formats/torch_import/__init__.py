"""PyTorch in: a table from ATen ops to composites, and the graphs that are read with it. Importing this loads torch."""

from pir.errors import UnsupportedError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise UnsupportedError(f"reading a PyTorch model needs torch: pip install 'pirkit[torch]' ({error})") from None

import pirkit.formats.torch_import.converters  # noqa: F401  (fills the table)
