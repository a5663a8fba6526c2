"""Reading the model.json and model.pdiparams that Paddle 3 saves. Paddle itself is not needed."""

from pirkit.formats.paddle_import.model import read_paddle

__all__ = ["read_paddle"]
