"""The transformer block and its parts."""

from dataclasses import asdict
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from flashgpt.kernels.adapters.fused_qkv import fused_attention, split_heads
from flashgpt.kernels.alibi import alibi_slopes
from flashgpt.kernels.attention import attention, attention_kernel
from flashgpt.kernels.fused.fold import Normed
from flashgpt.kernels.fused.linear import linear
from flashgpt.kernels.fused.mlp import gelu_mlp
from flashgpt.kernels.fused.norm import add_and_norm
from flashgpt.kernels.fused.rotary import rotate
from flashgpt.kernels.fused.swiglu import swiglu
from flashgpt.model.config import AttentionConfig, GPTConfig
from flashgpt.model.placement import Placement


class Linear(nn.Linear):
    def forward(self, x: Tensor | Normed) -> Tensor:
        return linear(*(x if isinstance(x, Normed) else Normed(x)).operands(self.weight, self.bias))


class AddAndNorm(nn.Module):
    """Adds an update to the residual stream, through dropout. Returns the new stream, and its norm."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.center = config.norm == "layer"
        self.weight = nn.Parameter(torch.ones(config.width))
        self.bias = nn.Parameter(torch.zeros(config.width)) if config.bias and self.center else None

    def forward(self, stream: Tensor, update: Tensor, *, may_fold: bool = True) -> tuple[Tensor, Normed]:
        eps, dropout = self.config.norm_eps, self.config.dropout if self.training else 0.0
        return add_and_norm(stream, update, self.weight, self.bias, eps, self.center, dropout, may_fold=may_fold)


class SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, attention_config: AttentionConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.key_heads = config.kv_heads or config.heads
        self.settings: dict[str, Any] = {
            "causal": True,
            "window": (config.window - 1 if config.window else None, None),
            "softcap": config.softcap,
            **asdict(attention_config),
        }
        self.qkv = Linear(config.width, sum(config.qkv_widths), bias=config.bias)
        self.out = Linear(config.width, config.width, bias=config.bias)
        self.sinks = nn.Parameter(torch.zeros(config.heads)) if config.sinks else None
        self.register_buffer("slopes", alibi_slopes(config.heads) if config.alibi else None, persistent=False)

    def forward(self, x: Normed, place: Placement) -> Tensor:
        qkv, options = self.project(x, place), self.options(x, place)
        if place.cache:
            q, k, v = split_heads(qkv, self.key_heads)
            k, v = place.cache.store(self.layer, place.positions, k, v)
            y = attention(q, k, v, kv_lengths=place.cache.lengths, align="bottom_right", **options)
        else:
            y = fused_attention(qkv, self.key_heads, **options)
        return self.out(rearrange(y, "batch head seq dim -> batch seq (head dim)").reshape(x.values.shape))

    def project(self, x: Normed, place: Placement) -> Tensor:
        """The heads of the queries, the keys and the values, as one view of one product: the kernels read strides."""
        qkv = rearrange(self.qkv(x), "batch seq (head dim) -> batch seq head dim", dim=self.config.head_dim)
        if place.rotation:
            qkv = rotate(qkv, place.rotation.cos, place.rotation.sin, self.config.heads + self.key_heads)
        layout = "1 head (batch seq) dim" if place.documents else "batch head seq dim"
        return rearrange(qkv, f"batch seq head dim -> {layout}")

    def options(self, x: Normed, place: Placement) -> dict[str, Any]:
        dropout = self.config.attention_dropout if self.training else 0.0
        options = {**self.settings, "alibi_slopes": self.slopes, "sinks": self.sinks, "dropout": dropout}
        if place.documents:
            offsets, longest = place.documents.offsets, x.values.shape[1]
            options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=longest, max_seqlen_k=longest)
        return options

    def kernel(self, x: Normed, place: Placement) -> str:
        """The name of the kernel that `forward` runs without a cache."""
        return attention_kernel(*split_heads(self.project(x, place), self.key_heads), **self.options(x, place))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = config.activation
        branches = 2 if config.activation == "swiglu" else 1
        self.up = Linear(config.width, branches * config.hidden_width, bias=config.bias)
        self.out = Linear(config.hidden_width, config.width, bias=config.bias)

    def forward(self, x: Normed) -> Tensor:
        if self.activation == "swiglu":
            return self.out(swiglu(self.up(x)))
        approximate = "tanh" if self.activation == "gelu_tanh" else "none"
        return gelu_mlp(*x.operands(self.up.weight, self.up.bias), self.out.weight, self.out.bias, approximate)


class Block(nn.Module):
    """Takes and returns the residual stream with an update that is yet to be added, which the next norm does."""

    def __init__(self, config: GPTConfig, attention_config: AttentionConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = AddAndNorm(config)
        self.attention = SelfAttention(config, attention_config, layer)
        self.mlp_norm = AddAndNorm(config)
        self.mlp = MLP(config)

    def forward(self, stream: Tensor, update: Tensor, place: Placement) -> tuple[Tensor, Tensor]:
        stream, x = self.attention_norm(stream, update)
        stream, x = self.mlp_norm(stream, self.attention(x, place))
        return stream, self.mlp(x)
