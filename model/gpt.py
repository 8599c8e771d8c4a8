"""A decoder-only transformer in GPT-2's form, without biases."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flashgpt.model.config import AttentionConfig, GPTConfig
from flashgpt.model.layers import Block, SelfAttention

INIT_STD = 0.02


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, vocab_size: int, attention: AttentionConfig | None = None) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, attention or AttentionConfig()) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, bias=False)

        # Each block adds to the residual stream twice; smaller output weights keep its size independent of depth.
        residual_std = INIT_STD / math.sqrt(2 * config.layers)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=residual_std if name.endswith(".out.weight") else INIT_STD)

    def forward(self, tokens: Tensor) -> Tensor:
        """`(batch, seq)` tokens to `(batch, seq, vocab)` logits of the token that follows each."""
        x = self.dropout(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.token_embedding.weight)

    def embed(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if length > self.config.context:
            raise ValueError(f"{length} tokens do not fit the model's context of {self.config.context}")
        return self.token_embedding(tokens) + self.position_embedding.weight[:length]

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy in nats a token, computed in at least fp32."""
        logits = rearrange(self(tokens), "batch seq vocab -> (batch seq) vocab")
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets.flatten())

    def attention_kernel(self, tokens: Tensor) -> str:
        """The name of the kernel that `forward(tokens)` runs, under the autocast in force."""
        layer = next(module for module in self.modules() if isinstance(module, SelfAttention))
        return layer.kernel(self.embed(tokens))

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def flops_per_token(self) -> int:
        """Of a forward and a backward pass at full context. Masked scores and recomputation do not count."""
        in_products = self.parameter_count() - self.position_embedding.weight.numel()
        return 6 * in_products + 6 * self.config.layers * self.config.width * self.config.context
