"""The GPT. It reaches the kernels through one attention call, and knows nothing of Hydra or wandb."""

from flashgpt.kernels.fused.loss import NO_TARGET
from flashgpt.model.cache import KVCache
from flashgpt.model.config import AttentionConfig, GPTConfig
from flashgpt.model.generate import Sampler, generate
from flashgpt.model.gpt import GPT
from flashgpt.model.placement import Documents

__all__ = ["GPT", "NO_TARGET", "AttentionConfig", "Documents", "GPTConfig", "KVCache", "Sampler", "generate"]
