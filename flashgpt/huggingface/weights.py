"""Our weights to and from those of `transformers`, by one table that is read in both directions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashgpt.errors import UserError
from flashgpt.huggingface.hub import load
from flashgpt.model import GPTConfig


class Link(NamedTuple):
    ours: str
    theirs: tuple[str, ...]  # several where we keep them stacked in one matrix
    transposed: bool = False  # GPT-2's Conv1D keeps a matrix as (in, out)


def load_weights(name: str, config: GPTConfig) -> dict[str, Tensor]:
    model, info = load(
        "AutoModelForCausalLM", name, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    if missing := info["missing_keys"]:  # transformers has filled them with random numbers
        raise UserError(f"'{name}' has no weights for {min(missing)}")
    theirs = model.state_dict()
    return {
        link.ours: torch.cat([theirs[part].t() if link.transposed else theirs[part] for part in link.theirs])
        for link in _links(config)
        if link.theirs[0] in theirs
    }


def copy_weights(ours: dict[str, Tensor], config: GPTConfig, model: Any) -> None:
    """Fills `model`, one of theirs. Biases that it has and ours lacks become zeros."""
    theirs = model.state_dict()
    for link in _links(config):
        targets = [theirs[part].t() if link.transposed else theirs[part] for part in link.theirs if part in theirs]
        if link.ours in ours:
            for target, part in zip(targets, ours[link.ours].split(list(map(len, targets))), strict=True):
                target.copy_(part)
        else:
            for target in targets:
                target.zero_()


def _links(config: GPTConfig) -> Iterator[Link]:
    for module in _llama_modules(config) if config.positions == "rope" else _gpt2_modules(config):
        for kind in ("weight", "bias"):
            yield Link(f"{module.ours}.{kind}", tuple(f"{part}.{kind}" for part in module.theirs), module.transposed)
    if not config.tie_embeddings:
        yield Link("head.weight", ("lm_head.weight",))


def _gpt2_modules(config: GPTConfig) -> Iterator[Link]:
    yield Link("token_embedding", ("transformer.wte",))
    yield Link("position_embedding", ("transformer.wpe",))
    yield Link("norm", ("transformer.ln_f",))
    for layer in range(config.layers):
        ours, theirs = f"blocks.{layer}", f"transformer.h.{layer}"
        yield Link(f"{ours}.attention_norm", (f"{theirs}.ln_1",))
        yield Link(f"{ours}.attention.qkv", (f"{theirs}.attn.c_attn",), transposed=True)
        yield Link(f"{ours}.attention.out", (f"{theirs}.attn.c_proj",), transposed=True)
        yield Link(f"{ours}.mlp_norm", (f"{theirs}.ln_2",))
        yield Link(f"{ours}.mlp.up", (f"{theirs}.mlp.c_fc",), transposed=True)
        yield Link(f"{ours}.mlp.out", (f"{theirs}.mlp.c_proj",), transposed=True)


def _llama_modules(config: GPTConfig) -> Iterator[Link]:
    yield Link("token_embedding", ("model.embed_tokens",))
    yield Link("norm", ("model.norm",))
    for layer in range(config.layers):
        ours, theirs = f"blocks.{layer}", f"model.layers.{layer}"
        yield Link(f"{ours}.attention_norm", (f"{theirs}.input_layernorm",))
        yield Link(f"{ours}.attention.qkv", tuple(f"{theirs}.self_attn.{part}_proj" for part in "qkv"))
        yield Link(f"{ours}.attention.out", (f"{theirs}.self_attn.o_proj",))
        yield Link(f"{ours}.mlp_norm", (f"{theirs}.post_attention_layernorm",))
        yield Link(f"{ours}.mlp.up", (f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj"))
        yield Link(f"{ours}.mlp.out", (f"{theirs}.mlp.down_proj",))
