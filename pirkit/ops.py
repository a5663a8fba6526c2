"""The ops that users see, flat in `pirkit`: part of the calling layer, and what each family of rules offers."""
# ruff: noqa: F403, I001

import typing

from pir import eager as _eager, habits as _habits
from pir.dims import dim_max as dim_max, dim_min as dim_min
from pir.ops import *
from prim_rules.activations import *
from prim_rules.attention import *
from prim_rules.bags import *
from prim_rules.batch_norm import *
from prim_rules.convolution import *
from prim_rules.creation import *
from prim_rules.cross_entropy import *
from prim_rules.cumulative import *
from prim_rules.dense import *
from prim_rules.diagonals import *
from prim_rules.distances import *
from prim_rules.einsum import *
from prim_rules.elementwise import *
from prim_rules.factorizations import *
from prim_rules.floats import *
from prim_rules.frequencies import *
from prim_rules.gamma import *
from prim_rules.gathering import *
from prim_rules.indexing import *
from prim_rules.linear_algebra import *
from prim_rules.losses import *
from prim_rules.normalizations import *
from prim_rules.norms import *
from prim_rules.padding import *
from prim_rules.pooling import *
from prim_rules.quantization import *
from prim_rules.random import *
from prim_rules.recurrent import *
from prim_rules.reductions import *
from prim_rules.resampling import *
from prim_rules.sampling import *
from prim_rules.selection import *
from prim_rules.shapes import *
from prim_rules.shuffles import *
from prim_rules.sorting import *
from prim_rules.special import *
from prim_rules.statistics import *
from prim_rules.trigonometry import *

if not typing.TYPE_CHECKING:  # a type checker would take a computed __all__ for an empty one
    __all__ = [name for name, item in list(globals().items()) if callable(item)]
    _offered = {
        op: _eager.for_users(op, "pirkit")
        for op in map(globals().get, __all__)
        if op.__globals__["__name__"] not in ("pir.composite", "pir.dims")
    }
    _habits.OFFERED.update({name: _offered.get(globals()[name], globals()[name]) for name in __all__})
    globals().update(_habits.OFFERED)
