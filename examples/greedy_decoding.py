"""Greedy decoding as plain Python: captured as one graph, saved, run in another process and exported to ONNX."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import pirkit as pk

VOCABULARY, WIDTH, MAX_LENGTH, END = 12, 16, 24, 4


class Decoder(pk.Layer):
    """One head of attention over the tokens so far."""

    def __init__(self):
        super().__init__()
        self.embed = pk.Embedding(VOCABULARY, WIDTH)
        self.position = pk.Embedding(MAX_LENGTH, WIDTH)
        self.query = pk.Linear(WIDTH, WIDTH)
        self.norm = pk.LayerNorm(WIDTH)
        self.head = pk.Linear(WIDTH, VOCABULARY)

    def forward(self, token):
        cache = pk.zeros([MAX_LENGTH, WIDTH])
        tokens = pk.zeros([MAX_LENGTH], "int64")
        for i in range(MAX_LENGTH):
            hidden = self.embed(token) + self.position.weight[i]
            cache[i] = hidden
            scores = pk.where(pk.arange(MAX_LENGTH) <= i, cache @ self.query(hidden), -np.inf)
            token = self.head(self.norm(hidden + pk.softmax(scores) @ cache)).argmax()
            tokens[i] = token
            if token == END:
                break
        return tokens[: i + 1]


RUN_SAVED = """
import sys, numpy as np, pirkit as pk
decode = pk.compile(pk.load(sys.argv[1]))
print([decode({"token": np.array(int(token))})["output"].tolist() for token in sys.argv[2:]])
"""


def main():
    import onnxruntime

    np.random.seed(0)
    decode = pk.to_static(Decoder().eval(), full_graph=True)
    prompts = [np.array(token) for token in range(1, 6)]
    captured = [decode(prompt).tolist() for prompt in prompts]
    for prompt, tokens in zip(prompts, captured, strict=True):
        print(prompt, "->", tokens)
    print(decode.explain())

    with tempfile.TemporaryDirectory() as folder:
        saved, exported = Path(folder, "decoder.pir"), Path(folder, "decoder.onnx")
        prog = decode.program(prompts[0])
        pk.save(prog, saved)
        pk.save(prog, exported)
        command = [sys.executable, "-c", RUN_SAVED, saved, *map(str, prompts)]
        loaded = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        session = onnxruntime.InferenceSession(exported)
        in_onnx = [session.run(None, {"token": prompt})[0].tolist() for prompt in prompts]
    assert captured == loaded == in_onnx
    print("the same tokens in another process, and in onnxruntime")
    return decode, prompts, captured


if __name__ == "__main__":
    main()
