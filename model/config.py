"""What a GPT is (`GPTConfig`), kept apart from how its attention is computed (`AttentionConfig`)."""

import math
from dataclasses import dataclass

CHOICES = {
    "positions": ("learned", "rope", "none"),
    "norm": ("layer", "rms"),
    "activation": ("gelu_tanh", "gelu", "swiglu"),
}


@dataclass
class GPTConfig:
    """The defaults are GPT-2's form without biases. Checkpoints rely on them, so they never change."""

    layers: int
    heads: int
    width: int
    context: int
    kv_heads: int | None = None  # None gives every query head a key head of its own
    mlp_width: int | None = None  # None gives the MLP eight times width squared weights, gated or not
    min_vocab_size: int | None = None  # embeddings beyond the tokenizer's, as some published models have

    positions: str = "learned"
    rope_theta: float = 10_000.0
    norm: str = "layer"
    norm_eps: float = 1e-5
    activation: str = "gelu_tanh"
    bias: bool = False
    tie_embeddings: bool = True
    dropout: float = 0.0

    window: int | None = None  # how many tokens a token sees, itself included
    alibi: bool = False
    softcap: float | None = None
    sinks: bool = False
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width", "context", "kv_heads", "mlp_width", "min_vocab_size", "window"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"model.{name} must be at least 1, not {size}")
        for name in ("rope_theta", "norm_eps", "softcap"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"model.{name} must be above 0, not {value}")
        for name in ("dropout", "attention_dropout"):
            if not 0 <= (rate := getattr(self, name)) < 1:
                raise ValueError(f"model.{name} must be at least 0 and below 1, not {rate}")
        for name, choices in CHOICES.items():
            if (choice := getattr(self, name)) not in choices:
                raise ValueError(f"model.{name} must be one of {', '.join(choices)}, not {choice!r}")
        if self.width % self.heads:
            raise ValueError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})")
        if self.positions == "rope" and self.head_dim % 2:
            raise ValueError(f"model.positions=rope needs an even model.width / model.heads, not {self.head_dim}")

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv_width = (self.kv_heads or self.heads) * self.head_dim
        return self.width, kv_width, kv_width

    @property
    def hidden_width(self) -> int:
        if self.mlp_width:
            return self.mlp_width
        return 64 * math.ceil(8 * self.width / 3 / 64) if self.activation == "swiglu" else 4 * self.width


@dataclass
class AttentionConfig:
    """Keyword arguments of `flashgpt.attention` that change speed and memory, but never the weights' meaning."""

    backend: str = "auto"
    block_size: int | None = None
