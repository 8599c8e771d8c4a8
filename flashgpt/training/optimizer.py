"""The optimizer and its learning-rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor

from flashgpt.config.schema import OptimizerConfig
from flashgpt.model import GPT
from flashgpt.training.muon import MuonWithAdamW


def build_optimizer(model: GPT, config: OptimizerConfig, *, recordable: bool = False) -> torch.optim.Optimizer:
    """Matrices decay; the norms' gains, whose neutral value is 1, do not.

    To be `recordable` in a CUDA graph, its rate is a tensor on the GPU, where a replay finds the latest value.
    """
    for_muon = [weight for weight in model.blocks.parameters() if weight.ndim >= 2] if config.muon_lr else []
    others = [weight for weight in model.parameters() if not any(weight is taken for taken in for_muon)]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in others if weight.ndim >= 2]},
        {"params": [weight for weight in others if weight.ndim < 2], "weight_decay": 0.0},
    ]
    if config.muon_lr:
        groups.append({"params": for_muon, "momentum": config.muon_momentum, "rate_ratio": config.muon_lr / config.lr})
    lr = torch.tensor(config.lr, device="cuda") if recordable else config.lr
    kind = MuonWithAdamW if config.muon_lr else torch.optim.AdamW
    betas = config.beta1, config.beta2
    return kind(groups, lr, betas, weight_decay=config.weight_decay, fused=True, capturable=recordable)


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """For `step` in 1 to `steps`: a straight line up to `lr`, then half a cosine down to `lr * final_lr_ratio`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps) / (steps - config.warmup_steps)
    remaining = (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * remaining)
