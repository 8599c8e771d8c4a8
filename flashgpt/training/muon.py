"""Muon for the blocks' matrices, and AdamW for the other weights, as one optimizer.

The update is that of `torch.optim.Muon`, which takes one matrix at a time and cannot be recorded in a CUDA graph.
Here all matrices of one shape go through each kernel together.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic, which raises small singular values fastest
ITERATIONS = 5


class MuonWithAdamW(torch.optim.AdamW):
    """A group with a `momentum` takes Muon's update, at `rate_ratio` times its `lr`."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if "momentum" in group:
                by_shape = defaultdict(list)
                for weight in group["params"]:
                    by_shape[weight.shape].append(weight)
                for weights in by_shape.values():
                    self._update(weights, group)
        super().step()

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradient = torch.stack([weight.grad for weight in weights])  # type: ignore[misc]
        for weight in weights:
            weight.grad = None  # so that AdamW passes it by
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        rate, share = group["lr"] * group["rate_ratio"], 1 - group["momentum"]

        # As PyTorch's fused optimizers do, divide by `grad_scale`, and change nothing if `found_inf`.
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradient /= scale
        if (overflowed := getattr(self, "found_inf", None)) is not None:
            gradient = torch.where(overflowed.bool(), torch.stack(buffers), gradient)
            rate = rate * (1 - overflowed.squeeze())

        gradients = gradient.unbind()
        torch._foreach_lerp_(buffers, gradients, share)
        torch._foreach_lerp_(gradients, buffers, 1 - share)  # Nesterov's step ahead
        _, rows, columns = gradient.shape
        step_size = rate * max(1, rows / columns) ** 0.5
        gradient.copy_(orthogonalize(gradient)).mul_(step_size)
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(weights, gradients)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values brought near to 1, in bf16."""
    a, b, c = NEWTON_SCHULZ
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.bfloat16()
    x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    return x
