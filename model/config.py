"""What a GPT is (`GPTConfig`), kept apart from how its attention is computed (`AttentionConfig`)."""

from dataclasses import dataclass


@dataclass
class GPTConfig:
    layers: int
    heads: int
    width: int
    context: int
    kv_heads: int | None = None  # None gives every query head a key head of its own
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width", "context", "kv_heads"):
            size = getattr(self, name)
            if size is not None and size < 1:
                raise ValueError(f"model.{name} must be at least 1, not {size}")
        if self.width % self.heads:
            raise ValueError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"model.dropout must be at least 0 and below 1, not {self.dropout}")

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv_width = (self.kv_heads or self.heads) * self.head_dim
        return self.width, kv_width, kv_width


@dataclass
class AttentionConfig:
    """Keyword arguments of `flashgpt.attention` that change speed and memory, but never the weights' meaning."""

    backend: str = "auto"
    block_size: int | None = None
