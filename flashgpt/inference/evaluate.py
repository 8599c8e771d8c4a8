"""`flashgpt eval`: how well a trained model predicts some text."""

import math

import torch

from flashgpt.config.inference import EvalConfig
from flashgpt.data.batches import Windows
from flashgpt.data.corpus import load_for_scoring
from flashgpt.errors import UserError
from flashgpt.hardware import Hardware
from flashgpt.outputs import to_json
from flashgpt.terminal import progress_bar
from flashgpt.trained import Trained, open_trained

BATCH_TOKENS = 4096


def evaluate(config: EvalConfig) -> None:
    trained = open_trained(config.run, config.checkpoint)
    hardware = Hardware.select(config.device, config.precision)
    context = _context(config, trained)
    stream, text_bytes = load_for_scoring(config.data, trained.tokenizer)
    windows = Windows(stream, min(context, len(stream) - 1), hardware.device, config.data.document_mask)
    model = trained.build(config.attention, hardware.device)

    starts = windows.even_starts()
    total = torch.zeros((), dtype=torch.float64, device=hardware.device)
    with torch.no_grad(), hardware.autocast(), progress_bar("scoring", len(starts)) as advance:
        for part in windows.micro_batches(starts, config.batch_size or math.ceil(BATCH_TOKENS / context)):
            total += model(*part)
            advance(len(part.tokens))

    tokens = windows.count_targets(starts)
    scores = {
        "loss": float(total) / tokens,
        "perplexity": float((total / tokens).exp()),
        "bits_per_byte": float(total) / math.log(2) / text_bytes if text_bytes else None,
    }
    sizes = {"tokens": tokens, "bytes": text_bytes, "context": context}
    if config.json:
        print(to_json(scores | sizes))
        return
    for name, score in scores.items():
        if score is not None:
            print(f"{name.replace('_', ' '):<15}{score:.4f}")
    for name, size in sizes.items():
        if size is not None:
            print(f"{name:<15}{size:,}")


def _context(config: EvalConfig, trained: Trained) -> int:
    longest = trained.model_config.context
    context = config.context or (trained.checkpoint.config.context if trained.checkpoint else longest)
    if context > longest:
        raise UserError(f"context must be at most the model's, {longest}, not {context}")
    return context
