"""Sampling from a GPT."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flashgpt.model.cache import KVCache
from flashgpt.model.gpt import GPT
from flashgpt.model.replay import Replayer


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    vocab_size: int | None = None  # the tokenizer's, where the model has embeddings to spare

    def probabilities(self, logits: Tensor) -> Tensor:
        """After the temperature, then top-k, then top-p: the fewest tokens whose probabilities reach it."""
        logits = logits[: self.vocab_size].double()
        if self.temperature == 0:
            return torch.zeros_like(logits).scatter_(0, logits.argmax(0, keepdim=True), 1)
        logits, order = ((logits - logits.max()) / self.temperature).sort(descending=True, stable=True)
        if self.top_k:
            logits[self.top_k :] = -math.inf
        if self.top_p < 1:
            shares = logits.softmax(0)
            logits = logits.masked_fill(shares.cumsum(0) - shares >= self.top_p, -math.inf)
        return torch.zeros_like(logits).scatter_(0, order, logits.softmax(0))


@torch.no_grad()
def generate(
    model: GPT, prompt: Sequence[int], count: int, sampler: Sampler, *, seed: int = 0, use_cache: bool = True
) -> Iterator[int]:
    """Yields `count` tokens that continue `prompt`, each from the last `context` tokens before it."""
    device, context = model.output_weight.device, model.config.context
    generator = torch.Generator(device).manual_seed(seed)
    cache = KVCache(min(context, len(prompt) + count), 1, device)
    tokens = list(prompt)

    def predict(window: Tensor, cache: KVCache | None = None) -> Tensor:
        return sampler.probabilities(model.logits(model.features(window, cache=cache)[0, -1]))

    def decode(unread: Tensor) -> Tensor:
        cache.used = len(tokens) - unread.shape[1]  # a replay moves on only the lengths on the device
        return predict(unread, cache)

    # One token after the cache, or one whole window: each is the same kernels every time.
    decoder, slider = Replayer(device), Replayer(device)
    for made in range(count):
        if len(tokens) > context:  # once the window slides, every token in it has a new past, and nothing cached holds
            probabilities = slider.run(predict, torch.tensor([tokens[-context:]], device=device))
        elif use_cache and made:
            probabilities = decoder.run(decode, torch.tensor([tokens[-1:]], device=device))
        else:
            probabilities = predict(torch.tensor([tokens], device=device), cache if use_cache else None)
        tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
        yield tokens[-1]
