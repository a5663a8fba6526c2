import numpy as np

from prim_rules import complex_functions as rules
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case

Z, W = [(normal(3, 3, seed=seed), normal(3, 3, seed=seed + 1)) for seed in (0, 2)]
OTHER_NAMES = {name: getattr(np, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "atanh")}
OTHER_NAMES["sigmoid"] = lambda z: 1 / (1 + np.exp(-z))


def on_parts(function, count=1):
    def reference(*arguments):
        numbers = (arguments[2 * i] + 1j * arguments[2 * i + 1].astype(float) for i in range(count))
        y = function(*numbers, *arguments[2 * count :])
        return y.real.astype(arguments[0].dtype), y.imag.astype(arguments[0].dtype)

    return reference


def solved(*parts):
    return *on_parts(np.linalg.solve, 2)(*parts), np.zeros(len(parts[0]), bool)


SAMPLES = [
    *(
        Case(rule, Z[0][0], Z[1][0], reference=on_parts(OTHER_NAMES.get(name) or getattr(np, name)))
        for name, rule in rules.RULES.items()
    ),
    Case(rules.complex_power, *Z, *W, reference=on_parts(np.power, 2)),
    Case(rules.complex_prod, *Z, 1, reference=on_parts(np.prod)),
    Case(rules.complex_prod, *Z, 1, True, reference=on_parts(lambda z, axis, _: np.cumprod(z, axis))),
    Case(rules.complex_solve, *Z, *W, reference=solved),
]
