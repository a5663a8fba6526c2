"""Generate text with a Hugging Face language model, compiled once for every length of prompt and of cache.

python examples/generate_text.py "The capital of France is" --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers

import pirkit as pk


class Step(torch.nn.Module):
    """The last token's logits and the longer cache. torch.export needs that as plain tensors.

    transformers treats an empty cache apart, so the cache starts with one entry, which the mask hides.
    """

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        cached, new = past[0].shape[2], tokens.shape[1]
        mask, positions = torch.arange(cached + new)[None] > 0, torch.arange(new)[None] + cached - 1
        logits = self.model(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        ).logits
        return [logits[0, -1].float(), *(x for layer in cache.layers for x in (layer.keys, layer.values))]


def decoder(model: transformers.PreTrainedModel) -> pk.Program:
    tokens = torch.zeros((1, 3), dtype=torch.int64)
    with torch.no_grad():
        layers = model(torch.zeros((1, 5), dtype=torch.int64), use_cache=True).past_key_values.layers
    past = [x.contiguous() for layer in layers for x in (layer.keys, layer.values)]
    new, cached = torch.export.Dim("new"), torch.export.Dim("cached")
    return pk.from_torch(Step(model).eval(), (tokens, past), ({1: new}, [{2: cached}] * len(past)))


def generate(prog: pk.Program, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token, again and again."""
    run, (_, *past) = pk.compile(prog), prog.inputs.values()
    tokens, cache = list(prompt), [np.zeros((*x.shape[:2], 1, x.shape[3]), x.dtype) for x in past]
    while True:
        logits, *cache = run(dict(zip(prog.inputs, [np.array([tokens]), *cache], strict=True))).values()
        tokens = [int(logits.argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate at most")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    prog = decoder(transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype))
    text, times = tokenizer.encode(arguments.prompt), []
    for token, _ in zip(generate(prog, text), range(arguments.tokens), strict=False):
        if token == tokenizer.eos_token_id:
            break
        text.append(token)
        times.append(time.perf_counter())
    print(tokenizer.decode(text))
    if len(times) > 1:
        print(f"{1000 * np.median(np.diff(times)):.1f} ms a token", file=sys.stderr)


if __name__ == "__main__":
    main()
