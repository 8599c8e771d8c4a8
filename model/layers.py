"""The transformer block and its two halves."""

from dataclasses import asdict
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flashgpt.kernels.attention import attention, attention_kernel
from flashgpt.model.config import AttentionConfig, GPTConfig


class SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, attention_config: AttentionConfig) -> None:
        super().__init__()
        self.config = config
        self.options: dict[str, Any] = {"causal": True, **asdict(attention_config)}
        self.qkv = nn.Linear(config.width, sum(config.qkv_widths), bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x)
        y = attention(q, k, v, **self.options)
        return self.out(rearrange(y, "batch head seq dim -> batch seq (head dim)"))

    def project(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values as views of one product: the kernels read strides, so nothing is copied."""
        return [
            rearrange(part, "batch seq (head dim) -> batch head seq dim", dim=self.config.head_dim)
            for part in self.qkv(x).split(self.config.qkv_widths, dim=-1)
        ]

    def kernel(self, x: Tensor) -> str:
        """The name of the kernel that `forward(x)` runs."""
        q, k, v = self.project(x)
        return attention_kernel(q, k, v, **self.options)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, 4 * config.width, bias=False)
        self.out = nn.Linear(4 * config.width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.gelu(self.up(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, attention_config: AttentionConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, bias=False)
        self.attention = SelfAttention(config, attention_config)
        self.mlp_norm = nn.LayerNorm(config.width, bias=False)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))
