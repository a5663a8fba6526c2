"""pirkit: write an op once, as a rule, and its shapes, gradient, sharding, fast kernel and export follow."""

import passes as _passes
import pir as _pir
from passes import *
from pir import *
from pirkit import capture, check, formats, ops, training
from pirkit.capture import *
from pirkit.check import *
from pirkit.compile import compile  # the function takes the name from its module
from pirkit.formats import *
from pirkit.ops import *
from pirkit.training import *

__all__ = [name for part in (_pir, _passes, capture, check, formats, ops, training) for name in part.__all__]
__all__ += ["compile"]
