"""A decoder-only transformer, in GPT-2's form, Llama's, or any mixture of them."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flashgpt.kernels.fused.embedding import embed
from flashgpt.kernels.fused.fold import Normed
from flashgpt.kernels.fused.linear import product_dtype
from flashgpt.kernels.fused.loss import linear_cross_entropy
from flashgpt.model.cache import KVCache
from flashgpt.model.config import AttentionConfig, GPTConfig
from flashgpt.model.layers import AddAndNorm, Block, SelfAttention
from flashgpt.model.placement import Documents, Placement, Rotation

INIT_STD = 0.02


class GPT(nn.Module):
    def __init__(
        self, config: GPTConfig, vocab_size: int, attention: AttentionConfig | None = None, *, recompute: bool = False
    ) -> None:
        """With `recompute`, a block keeps only its inputs for the backward pass, and runs again there."""
        super().__init__()
        self.config = config
        self.recompute = recompute
        vocab_size = max(vocab_size, config.min_vocab_size or 0)
        attention = attention or AttentionConfig()
        self.token_embedding = nn.Embedding(vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config, attention, layer) for layer in range(config.layers))
        self.norm = AddAndNorm(config)
        self.head = None if config.tie_embeddings else nn.Linear(config.width, vocab_size, bias=False)

        # Each block adds to the residual stream twice; smaller output weights keep its size independent of depth.
        residual_std = INIT_STD / math.sqrt(2 * config.layers)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=residual_std if name.endswith(".out.weight") else INIT_STD)
            elif name.endswith(".bias"):
                nn.init.zeros_(weight)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, documents: Documents | None = None) -> Tensor:
        """`(batch, seq)` tokens to `(batch, seq, vocab)` logits of the token that follows each.

        Given `targets`, the result is their cross-entropy instead. It is a sum, which adds up over the parts of a
        batch whatever their sizes. Given `documents`, attention and positions stay within each.
        """
        features = self.features(tokens, documents)
        return self.logits(features) if targets is None else linear_cross_entropy(features, self.output_weight, targets)

    def features(self, tokens: Tensor, documents: Documents | None = None, cache: KVCache | None = None) -> Tensor:
        """With a `cache`, `tokens` follow those in it, and are added to it."""
        update, place = self.embed(tokens, documents, cache)
        stream = torch.zeros_like(update)
        for block in self.blocks:
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute else block
            stream, update = run(stream, update, place)
        _, features = self.norm(stream, update, may_fold=False)
        return features.values

    def embed(self, tokens: Tensor, documents: Documents | None, cache: KVCache | None) -> tuple[Tensor, Placement]:
        config, length = self.config, tokens.shape[1]
        if (total := length + (cache.used if cache else 0)) > config.context:
            raise ValueError(f"{total} tokens do not fit the model's context of {config.context}")
        if cache:
            positions = cache.reserve(length)
        else:
            positions = documents.positions if documents else torch.arange(length, device=tokens.device)

        table, rotation = self.token_embedding.weight, None
        position_table = None if self.position_embedding is None else self.position_embedding.weight
        # bf16 has the range for the residual stream, which fp16 lacks.
        stream_dtype = torch.bfloat16 if product_dtype(table) == torch.bfloat16 else table.dtype
        x = embed(tokens, table, positions, position_table, stream_dtype)
        if config.positions == "rope":
            exact = torch.promote_types(table.dtype, torch.float32)
            rotation = Rotation.at(positions, config.head_dim, config.rope_theta, exact)
        return x, Placement(positions, rotation, documents, cache)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.output_weight)

    @property
    def output_weight(self) -> Tensor:
        return (self.token_embedding if self.head is None else self.head).weight

    def attention_kernel(self, tokens: Tensor, documents: Documents | None = None) -> str:
        """The name of the kernel that `forward` runs, in the mode and under the autocast in force."""
        layer = next(module for module in self.modules() if isinstance(module, SelfAttention))
        x, place = self.embed(tokens, documents, None)
        return layer.kernel(Normed(x), place)

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def flops_per_token(self, length: int) -> int:
        """Of both passes over one document of `length`. Masked scores and recomputation do not count."""
        in_products = self.output_weight.numel() + sum(weight.numel() for weight in self.blocks.parameters())
        window = min(self.config.window or length, length)
        visible_keys = window - window**2 / (2 * length)
        return round(6 * in_products + 12 * self.config.layers * self.config.width * visible_keys)
