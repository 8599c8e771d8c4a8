"""AdamW and its learning-rate schedule."""

import math

import torch
from torch import nn

from flashgpt.config.schema import OptimizerConfig


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Matrices decay; the norms' gains, whose neutral value is 1, do not."""
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=(config.beta1, config.beta2), fused=True)


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """For `step` in 1 to `steps`: a straight line up to `lr`, then half a cosine down to `lr * final_lr_ratio`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps) / (steps - config.warmup_steps)
    remaining = (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * remaining)
