"""PyTorch out: a Program as a module of ATen ops. Importing this loads torch."""

from pir.errors import UnsupportedError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise UnsupportedError(f"this needs PyTorch: pip install 'pirkit[torch]' ({error})") from None
