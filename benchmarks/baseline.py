"""Stock PyTorch, as nanoGPT uses it: a plain GPT, `torch.compile`, SDPA, bf16 autocast, clipping and fused AdamW.

It takes the overrides of train.py, and starts from the same weights on the same batches. It writes only metrics.jsonl.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashgpt.config.compose import compose
from flashgpt.config.schema import TrainConfig
from flashgpt.data.batches import Windows
from flashgpt.data.corpus import load_corpus
from flashgpt.hardware import Hardware
from flashgpt.model import GPT, NO_TARGET, GPTConfig
from flashgpt.outputs import METRICS_FILE, to_json
from flashgpt.training.optimizer import build_optimizer, learning_rate, set_rate


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config, width, bias = config, config.width, config.bias
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width, bias), "out": nn.Linear(width, width, bias)})
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp = nn.ModuleDict({"up": nn.Linear(width, 4 * width, bias), "out": nn.Linear(4 * width, width, bias)})

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        parts = self.attention["qkv"](self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (config.heads, -1)).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=config.attention_dropout * self.training, is_causal=True)
        x = x + F.dropout(self.attention["out"](y.transpose(1, 2).flatten(2)), config.dropout, self.training)
        approximate = "tanh" if config.activation == "gelu_tanh" else "none"
        y = F.gelu(self.mlp["up"](self.mlp_norm(x)), approximate=approximate)
        return x + F.dropout(self.mlp["out"](y), config.dropout, self.training)


class PlainGPT(nn.Module):
    def __init__(self, config: GPTConfig, vocab_size: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width, bias=config.bias)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.dropout(self.token_embedding(tokens) + self.position_embedding(positions))
        logits = F.linear(self.norm(self.blocks(x)), self.token_embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET)


def build_model(config: TrainConfig, vocab_size: int, hardware: Hardware) -> PlainGPT:
    """A large vocabulary is padded for speed, as nanoGPT pads GPT-2's to 50,304."""
    hardware.seed(config.seed)
    with hardware.device:
        weights = GPT(config.model, vocab_size).state_dict()
        rows = len(embeddings := weights["token_embedding.weight"])
        spare = -rows % 64 if rows > 1024 else 0
        model = PlainGPT(config.model, rows + spare)
    model.load_state_dict(weights | {"token_embedding.weight": F.pad(embeddings, (0, 0, 0, spare))})
    return model


@torch.no_grad()
def validation_loss(model: PlainGPT, windows: Windows, config: TrainConfig, hardware: Hardware) -> float:
    starts, total = windows.even_starts(config.train.eval_windows), 0.0
    model.eval()
    for tokens, targets, _ in windows.micro_batches(starts, config.train.batch_size):
        with hardware.autocast():
            total += float(model(tokens, targets) * (targets != NO_TARGET).sum())
    model.train()
    return total / windows.count_targets(starts)


def train(config: TrainConfig) -> Iterator[dict[str, float]]:
    """One line of metrics a step. The GPU is waited for only every `train.log_every` steps."""
    loop, hardware = config.train, Hardware.select(config.device, config.train.precision)
    corpus = load_corpus(config.data, config.context)
    training, held_out = (Windows(x, config.context, hardware.device, False) for x in (corpus.train, corpus.validation))
    model = build_model(config, corpus.tokenizer.vocab_size, hardware)
    compiled, optimizer = torch.compile(model), build_optimizer(model, config.optimizer)

    losses, start = {}, hardware.clock()
    for step in range(1, loop.last_step + 1):
        ((tokens, targets, _),) = training.micro_batches(training.random_starts(loop.batch_size, config.seed, step))
        set_rate(optimizer, learning_rate(step, loop.steps, config.optimizer))
        with hardware.autocast():
            loss = compiled(tokens, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach()
        if step == 1:
            hardware.reset_peak_memory()  # the compiler's own trials do not count
        elif step % loop.log_every and step % loop.eval_every:
            continue

        speed = len(losses) * tokens.numel() / (hardware.clock() - start)
        shared = {"tokens_per_second": speed, "peak_memory_bytes": hardware.peak_memory()}
        lines = [{"step": done, "loss": float(loss), **shared} for done, loss in losses.items()]
        if step % loop.eval_every == 0:
            lines[-1]["val_loss"] = validation_loss(model, held_out, config, hardware)
        yield from lines
        losses, start = {}, hardware.clock()


def main() -> None:
    config = compose("train", sys.argv[1:])
    torch.set_float32_matmul_precision("high")
    (folder := Path(config.out_dir)).mkdir(parents=True)
    with (folder / METRICS_FILE).open("w", encoding="utf-8", buffering=1) as metrics:
        for line in train(config):
            print(to_json(line), file=metrics)


if __name__ == "__main__":
    main()
