import itertools

import numpy as np
import scipy.stats

import pirkit as pk
from prim_rules import frequencies as rules
from tests.rules.sample_arrays import floats, integers, normal
from tests.rules.sample_table import Case, by_formula


def mode(x):
    values = scipy.stats.mode(x, -1).mode
    return values, np.array([np.flatnonzero(row == value)[-1] for row, value in zip(x, values, strict=True)])


def runs(x):
    values, counts = np.array([(value, len(list(run))) for value, run in itertools.groupby(x)]).T
    return values, np.repeat(np.arange(len(counts)), counts), counts


def histogram(x, edges, weights, density):
    return np.histogram(x, edges, weights=weights, density=density)[0]


def histc(x, bins, low, high):
    return np.histogram(x, bins, (low, high))[0]


SAMPLES = [
    Case(pk.mode, integers(0, 4, 3, 7), reference=mode),
    Case(pk.unique_consecutive, integers(0, 2, 9), reference=runs),
    by_formula(pk.histc, normal(9), 3, np.array(-1, "float32"), np.array(2, "float32"), formula=histc),
    by_formula(pk.histogram, normal(9), floats(-1, 0, 0.4, 2), abs(normal(9, seed=1)), True, formula=histogram),
]


def count_ngrams(tokens, grams, stride=1):
    span = (grams.shape[1] - 1) * stride + 1
    found = [[tuple(row[at : at + span : stride]) for at in range(len(row) - span + 1)] for row in tokens]
    return np.array([[row.count(tuple(gram)) for gram in grams] for row in found])


SAMPLES += [
    Case(rules.count_ngrams, integers(0, 2, 3, 9), integers(0, 2, 4, 2), stride, reference=count_ngrams)
    for stride in (1, 3)
]


def tf_idf(tokens, pools, columns, width, most_skips, weights, binary):
    counts = np.zeros((len(tokens), width), weights.dtype)
    for grams, places in zip(pools, columns, strict=True):
        for skips in range(most_skips + 1 if grams.shape[1] > 1 else 1):
            np.add.at(counts.T, places, count_ngrams(tokens, grams, skips + 1).T)
    return (counts > 0 if binary else counts) * weights


POOLS, COLUMNS = [integers(0, 3, 2, 1), integers(0, 3, 4, 2)], [np.array([6, 0]), np.array([1, 5, 2, 3])]
SAMPLES += [
    Case(rules.tf_idf, integers(0, 3, 3, 9), POOLS, COLUMNS, 7, 1, normal(7), binary, reference=tf_idf)
    for binary in (False, True)
]
