"""The transformer block and its two halves."""

from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flashgpt.kernels.alibi import alibi_slopes
from flashgpt.kernels.attention import attention, attention_kernel
from flashgpt.model.config import AttentionConfig, GPTConfig
from flashgpt.model.placement import Placement


def build_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, attention_config: AttentionConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.options: dict[str, Any] = {
            "causal": True,
            "window": (config.window - 1 if config.window else None, None),
            "softcap": config.softcap,
            **asdict(attention_config),
        }
        self.qkv = nn.Linear(config.width, sum(config.qkv_widths), bias=config.bias)
        self.out = nn.Linear(config.width, config.width, bias=config.bias)
        self.sinks = nn.Parameter(torch.zeros(config.heads)) if config.sinks else None
        self.register_buffer("slopes", alibi_slopes(config.heads) if config.alibi else None, persistent=False)

    def forward(self, x: Tensor, place: Placement) -> Tensor:
        y = attention(**self.arguments(x, place))
        return self.out(rearrange(y, "batch head seq dim -> batch seq (head dim)").reshape(x.shape))

    def arguments(self, x: Tensor, place: Placement) -> dict[str, Any]:
        """For `attention`. Queries, keys and values are views of one product: the kernels read strides."""
        q, k, v = (
            rearrange(part, "batch seq (head dim) -> batch seq head dim", dim=self.config.head_dim)
            for part in self.qkv(x).split(self.config.qkv_widths, dim=-1)
        )
        if place.rotation:
            q, k = place.rotation.apply(q), place.rotation.apply(k)
        layout = "1 head (batch seq) dim" if place.documents else "batch head seq dim"
        q, k, v = (rearrange(part, f"batch seq head dim -> {layout}") for part in (q, k, v))

        dropout = self.config.attention_dropout if self.training else 0.0
        options = {**self.options, "alibi_slopes": self.slopes, "sinks": self.sinks, "dropout": dropout}
        if place.documents:
            offsets, longest = place.documents.offsets, x.shape[1]
            options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=longest, max_seqlen_k=longest)
        if place.cache:
            k, v = place.cache.store(self.layer, place.positions, k, v)
            options.update(kv_lengths=place.cache.lengths, align="bottom_right")
        return {"q": q, "k": k, "v": v, **options}

    def kernel(self, x: Tensor, place: Placement) -> str:
        """The name of the kernel that `forward` runs."""
        return attention_kernel(**self.arguments(x, place))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = config.activation
        branches = 2 if config.activation == "swiglu" else 1
        self.up = nn.Linear(config.width, branches * config.hidden_width, bias=config.bias)
        self.out = nn.Linear(config.hidden_width, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.out(F.silu(gate) * value)
        return self.out(F.gelu(self.up(x), approximate="tanh" if self.activation == "gelu_tanh" else "none"))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, attention_config: AttentionConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = build_norm(config)
        self.attention = SelfAttention(config, attention_config, layer)
        self.mlp_norm = build_norm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, place: Placement) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), place))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))
