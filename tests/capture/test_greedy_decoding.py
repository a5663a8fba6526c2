import runpy
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "greedy_decoding.py"


def decoded_by_numpy(state, token, limit, end):
    cache, tokens = [], []
    while len(tokens) < limit and end not in tokens:
        hidden = state["embed.weight"][token] + state["position.weight"][len(tokens)]
        cache.append(hidden)
        weights = np.exp(np.array(cache, "float64") @ (hidden @ state["query.weight"]))
        mixed = hidden + weights / weights.sum() @ cache
        token = int(np.argmax((mixed - mixed.mean()) @ state["head.weight"]))
        tokens.append(token)
    return tokens


def test_the_example_gives_numpys_tokens_captured_loaded_and_exported(kernels, compiled):
    example = runpy.run_path(EXAMPLE)
    decode, prompts, captured = example["main"]()
    assert captured == [
        decoded_by_numpy(decode.state_dict(), p, example["MAX_LENGTH"], example["END"]) for p in prompts
    ]
    assert len({len(tokens) for tokens in captured}) > 1
    assert [prog.op_counts()["while"] for prog in compiled] == [1]
