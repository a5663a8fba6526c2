"""Train a small causal transformer, with dropout, to continue arithmetic progressions modulo the vocabulary.

The forward pass, the gradient and the optimiser are one program, so a step is one call.
"""

from __future__ import annotations

import argparse

import numpy as np

import pirkit as pk

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 16, 12, 32, 4, 2


class Transformer:
    """Declares its weights in `prog` as it uses them."""

    def __init__(self, prog: pk.Program, dropout: float) -> None:
        self.prog, self.dropout = prog, dropout
        self.rng = np.random.default_rng(0)

    def matrix(self, name: str, rows: int, columns: int, scale: float) -> pk.Tensor:
        return self.prog.parameter(name, self.rng.normal(0, scale, (rows, columns)).astype("float32"))

    def linear(self, name: str, x: pk.Tensor, width: int) -> pk.Tensor:
        fan_in = int(x.shape[-1])
        weight = self.matrix(f"{name}.weight", fan_in, width, fan_in**-0.5)
        return x @ weight + self.prog.parameter(f"{name}.bias", np.zeros(width, "float32"))

    def norm(self, name: str, x: pk.Tensor) -> pk.Tensor:
        weight = self.prog.parameter(f"{name}.weight", np.ones(WIDTH, "float32"))
        bias = self.prog.parameter(f"{name}.bias", np.zeros(WIDTH, "float32"))
        return pk.layer_norm(x, [WIDTH], weight, bias)

    def attention(self, name: str, x: pk.Tensor) -> pk.Tensor:
        heads = [x.shape[0], LENGTH, HEADS, WIDTH // HEADS]
        q, k, v = (self.linear(f"{name}.{part}", x, WIDTH).reshape(heads).transpose(0, 2, 1, 3) for part in "qkv")
        scores = q @ k.transpose(0, 1, 3, 2) * (WIDTH // HEADS) ** -0.5
        earlier = pk.arange(LENGTH) <= pk.arange(LENGTH)[:, None]
        mixed = pk.softmax(pk.where(earlier, scores, -np.inf)) @ v
        return self.linear(f"{name}.out", mixed.transpose(0, 2, 1, 3).reshape(x.shape), WIDTH)

    def layer(self, name: str, x: pk.Tensor) -> pk.Tensor:
        x = x + pk.dropout(self.attention(name, self.norm(f"{name}.norm1", x)), self.dropout)
        hidden = pk.gelu(self.linear(f"{name}.up", self.norm(f"{name}.norm2", x), 4 * WIDTH))
        return x + pk.dropout(self.linear(f"{name}.down", hidden, WIDTH), self.dropout)

    def logits(self, tokens: pk.Tensor, recompute: bool) -> pk.Tensor:
        x = self.matrix("tokens.weight", VOCABULARY, WIDTH, 1)[tokens] + self.matrix("places.weight", LENGTH, WIDTH, 1)
        for depth in range(LAYERS):
            x = pk.recompute(self.layer, f"layer{depth}", x) if recompute else self.layer(f"layer{depth}", x)
        return self.linear("head", self.norm("norm", x), VOCABULARY)


def training_step(dropout: float = 0.1, lr: float = 1e-2, recompute: bool = False) -> pk.Program:
    with pk.Program(seed=0) as prog:
        tokens = prog.input("tokens", ["batch", LENGTH + 1], "int64")
        logits = Transformer(prog, dropout).logits(tokens[:, :-1], recompute)
        loss = pk.cross_entropy(logits, tokens[:, 1:])
        pk.adamw(loss, prog.parameters.values(), lr)
        prog.output("loss", loss)
    return prog


def batch(step: int, size: int = 32) -> dict[str, np.ndarray]:
    start, stride = np.random.default_rng(step).integers(0, VOCABULARY, (2, size, 1))
    return {"tokens": (start + stride * np.arange(LENGTH + 1)) % VOCABULARY}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--recompute", action="store_true", help="store only each layer's input")
    arguments = parser.parse_args()
    step = pk.compile(training_step(recompute=arguments.recompute))
    for number in range(arguments.steps):
        loss = step(batch(number))["loss"]
        if number % 25 == 0 or number == arguments.steps - 1:
            print(f"step {number:4}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
