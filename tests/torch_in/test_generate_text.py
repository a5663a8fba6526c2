import itertools

import torch
import transformers

from examples.generate_text import decoder, generate


def test_the_example_generates_the_tokens_of_transformers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=400, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    prog = decoder(model)
    for prompt in ([7], [5, 99, 250, 3, 17]):
        expected = list(prompt)
        for _ in range(12):
            expected.append(int(model(torch.tensor([expected])).logits[0, -1].argmax()))
        assert [*prompt, *itertools.islice(generate(prog, prompt), 12)] == expected
