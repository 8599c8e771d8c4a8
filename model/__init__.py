"""The GPT. It reaches the kernels through one attention call, and knows nothing of Hydra or wandb."""

from flashgpt.model.config import AttentionConfig, GPTConfig
from flashgpt.model.generate import generate
from flashgpt.model.gpt import GPT

__all__ = ["GPT", "AttentionConfig", "GPTConfig", "generate"]
