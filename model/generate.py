"""Sampling from a GPT."""

from collections.abc import Iterator, Sequence

import torch

from flashgpt.model.gpt import GPT


@torch.no_grad()
def generate(model: GPT, prompt: Sequence[int], count: int, *, temperature: float, seed: int) -> Iterator[int]:
    """Yields `count` tokens that continue `prompt`. Temperature 0 always takes the likeliest."""
    device = model.token_embedding.weight.device
    generator = torch.Generator(device).manual_seed(seed)
    tokens = list(prompt)
    # One shape for every call, because GPU kernels are compiled by shape. Causal attention never sees the padding.
    length = min(model.config.context, len(prompt) + count)
    for _ in range(count):
        window = tokens[-length:]
        padded = torch.tensor([window + [0] * (length - len(window))], device=device)
        logits = model(padded)[0, len(window) - 1].float()
        if temperature == 0:
            token = logits.argmax()
        else:
            token = torch.multinomial((logits / temperature).softmax(dim=-1), 1, generator=generator)
        tokens.append(int(token))
        yield tokens[-1]
