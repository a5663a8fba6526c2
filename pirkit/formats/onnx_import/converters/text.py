"""Counting n-grams of token ids."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dtypes
from pir.ops import cast, constant, minimum, scatter_axes, zeros
from pirkit.formats.limits import MAX_SEQUENCE_LENGTH
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.frequencies import count_ngrams


@converts("TfIdfVectorizer")
def _tf_idf_vectorizer(node: Node) -> Tensor:
    if node["pool_int64s"] is None or node["mode"] not in ("TF", "IDF", "TFIDF"):
        raise node.unsupported("a pool of strings, or a mode other than TF, IDF and TFIDF,")
    if node["max_skip_count"] * len(node["ngram_counts"]) > MAX_SEQUENCE_LENGTH:
        raise node.unsupported(f"a max_skip_count of {node['max_skip_count']}")
    tokens, columns = cast(node.input(0), dtypes.INT64), np.array(node["ngram_indexes"], np.int64)
    counts = zeros([*tokens.shape[:-1], int(columns.max()) + 1])
    pools = np.split(np.array(node["pool_int64s"], np.int64), node["ngram_counts"])[1:]
    first = 0
    for n, pool in enumerate(pools, 1):
        grams = pool.reshape(-1, n)
        targets, first = constant(columns[first : first + len(grams)]), first + len(grams)
        if len(grams) and node["min_gram_length"] <= n <= node["max_gram_length"]:
            for stride in range(1, node["max_skip_count"] + 2) if n > 1 else [1]:
                found = cast(count_ngrams(tokens, constant(grams), stride), dtypes.FLOAT32)
                counts = scatter_axes(counts, found, [targets], [tokens.ndim - 1], combine="add")
    if node["mode"] == "TF":
        return counts
    counts = minimum(counts, 1) if node["mode"] == "IDF" else counts
    return counts * constant(node["weights"]) if node["weights"] else counts
