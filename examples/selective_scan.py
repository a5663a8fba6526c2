"""Train a small PyTorch model whose state-space layer is a pirkit rule, to recall the last marked token.

The rule is the recurrence as one would write it on paper. `pk.torch_op` gives it fused kernels and a gradient.
"""

from __future__ import annotations

import argparse

import torch
from torch import nn

import pirkit as pk

SYMBOLS, LENGTH, WIDTH, STATES = 8, 12, 16, 4


@pk.register_composite("selective_scan")
def selective_scan(u, delta, a, b, c):
    """state = exp(delta a) state + delta b u, and y = c state.

    u and delta are [batch, time, channels], a is [channels, states], and b and c are [batch, time, states].
    """

    def step(state, now):
        u, delta, b, c = now
        state = pk.exp(delta[:, :, None] * a) * state + (delta * u)[:, :, None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    _, y = pk.scan(step, pk.zeros([u.shape[0], *a.shape], u.dtype), [x.swapaxes(0, 1) for x in (u, delta, b, c)])
    return y.swapaxes(0, 1)


class Recaller(nn.Module):
    def __init__(self, scan) -> None:
        super().__init__()
        self.scan = scan
        self.embedding = nn.Embedding(2 * SYMBOLS, WIDTH)
        self.selection = nn.Linear(WIDTH, WIDTH + 2 * STATES)
        self.log_rates = nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(WIDTH, 1))
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens):
        u = self.embedding(tokens)
        delta, b, c = self.selection(u).split([WIDTH, STATES, STATES], -1)
        return self.head(self.scan(u, nn.functional.softplus(delta - 2), -self.log_rates.exp(), b, c))


def batch(generator: torch.Generator, size: int = 32):
    """A token from SYMBOLS up is a marked symbol. The label at each place is the last symbol that was marked."""
    symbols = torch.randint(SYMBOLS, (size, LENGTH), generator=generator)
    is_marked = (torch.rand(size, LENGTH, generator=generator) < 0.25) | (torch.arange(LENGTH) == 0)
    last_mark = (torch.arange(LENGTH) * is_marked).cummax(1).values
    return symbols + SYMBOLS * is_marked, symbols.gather(1, last_mark)


def train(model, steps: int) -> list[float]:
    optimiser, generator = torch.optim.AdamW(model.parameters(), lr=0.03), torch.Generator().manual_seed(0)
    losses = []
    for _ in range(steps):
        tokens, labels = batch(generator)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", help="compile the model with this backend of torch.compile: pirkit or inductor")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = Recaller(pk.torch_op(selective_scan))
    losses = train(torch.compile(model, backend=arguments.backend) if arguments.backend else model, arguments.steps)
    for step in range(0, arguments.steps, 20):
        print(f"step {step:>4}: loss {losses[step]:.4f}")


if __name__ == "__main__":
    main()
