"""`sampling.py flashgpt|transformers out_dir=DIR`: samples from GPT-2 124M at batch 1, in fp32, again and again.

The weights are random, which costs what trained ones do. Each whole call is one line of metrics.jsonl.
"""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from flashgpt.config.compose import compose
from flashgpt.hardware import Hardware
from flashgpt.model import GPT, Sampler, generate
from flashgpt.outputs import METRICS_FILE, to_json

PROMPT, TOKENS, TEMPERATURE, VOCAB = list(range(16)), 256, 0.8, 50257


def with_flashgpt(device: torch.device) -> Callable[[], object]:
    with device:
        model = GPT(compose("train", ["model=gpt2"]).model, VOCAB).eval()
    return lambda: list(generate(model, PROMPT, TOKENS, Sampler(TEMPERATURE)))


def with_transformers(device: torch.device) -> Callable[[], object]:
    from transformers import GPT2Config, GPT2LMHeadModel

    with device:
        model, prompt = GPT2LMHeadModel(GPT2Config()).eval(), torch.tensor([PROMPT])
    options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=TOKENS, **options)


def main() -> None:
    library, out_dir = sys.argv[1:]
    hardware = Hardware.select("cuda", "fp32")
    sample = {"flashgpt": with_flashgpt, "transformers": with_transformers}[library](hardware.device)
    (folder := Path(out_dir.removeprefix("out_dir="))).mkdir(parents=True)
    with (folder / METRICS_FILE).open("w", encoding="utf-8", buffering=1) as metrics:
        for step in itertools.count(1):
            print(to_json({"step": step, "tokens_per_second": TOKENS / hardware.time(sample)}), file=metrics)


if __name__ == "__main__":
    main()
