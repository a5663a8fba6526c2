import numpy as np

from prim_rules.time_warping import warping_path
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def cheapest_of_all_paths(costs):
    def paths(i, j):
        before = [(a, b) for a, b in ((i - 1, j - 1), (i - 1, j), (i, j - 1)) if min(a, b) >= 0]
        return [[*path, (i, j)] for cell in before for path in paths(*cell)] or [[(0, 0)]]

    best = min(paths(len(costs) - 1, len(costs.T) - 1), key=lambda path: sum(costs[cell] for cell in path))
    return np.int32([(-1, -1)] * (sum(costs.shape) - 1 - len(best)) + best).T


SAMPLES = [Case(warping_path, abs(normal(3, 5)), reference=cheapest_of_all_paths)]
