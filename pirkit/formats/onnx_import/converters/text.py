"""Counting n-grams of token ids."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dtypes
from pir.ops import cast, constant
from pirkit.formats.limits import MAX_SEQUENCE_LENGTH
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.frequencies import tf_idf


@converts("TfIdfVectorizer")
def _tf_idf_vectorizer(node: Node) -> Tensor:
    if node["pool_int64s"] is None or node["mode"] not in ("TF", "IDF", "TFIDF"):
        raise node.unsupported("a pool of strings, or a mode other than TF, IDF and TFIDF,")
    if node["max_skip_count"] * len(node["ngram_counts"]) > MAX_SEQUENCE_LENGTH:
        raise node.unsupported(f"a max_skip_count of {node['max_skip_count']}")
    pools, columns, places = [], [], np.array(node["ngram_indexes"], np.int64)
    first = 0
    for n, pool in enumerate(np.split(np.array(node["pool_int64s"], np.int64), node["ngram_counts"])[1:], 1):
        grams = pool.reshape(-1, n)
        if len(grams) and node["min_gram_length"] <= n <= node["max_gram_length"]:
            pools.append(constant(grams))
            columns.append(constant(places[first : first + len(grams)]))
        first += len(grams)
    weights = constant(node["weights"]) if node["weights"] and node["mode"] != "TF" else None
    tokens, width = cast(node.input(0), dtypes.INT64), int(places.max()) + 1
    return tf_idf(tokens, pools, columns, width, node["max_skip_count"], weights, binary=node["mode"] == "IDF")
