"""The cases of `scaled_softmax` and `qk_scores`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashgpt import qk_scores, scaled_softmax_backward, scaled_softmax_forward
from flashgpt.accuracy import relative_error
from flashgpt.bench.case import BACKWARD, FORWARD, NOT_TIMED, OURS, CannotRun, Case, Program, spread_rows
from flashgpt.kernels.runtime import is_interpreted

SCALE = 0.3  # no power of two, so that scaling rounds


@dataclass(frozen=True)
class SoftmaxCase(Case):
    """The shape is (batch, heads, queries, keys)."""

    operator = "scaled_softmax"
    rate_unit = "TB/s"

    def peers(self, device: torch.device) -> tuple[str, ...]:
        return "copy", "eager"

    def work(self) -> dict[str, float]:
        size = math.prod(self.shape) * self.dtype.itemsize
        return {FORWARD: 2 * size, BACKWARD: 3 * size}

    def build(self, implementation: str, device: torch.device) -> Program:
        x, dy = self.draw(device, self.shape, self.shape)
        y = x.softmax(-1)
        if implementation == "copy":  # the backward pass reads two tensors and writes one, as a sum does
            return Program({FORWARD: x.clone, BACKWARD: lambda: dy + y}, errors=dict)
        passes: dict[str, Callable[[], Tensor]] = {
            FORWARD: lambda: (SCALE * x).softmax(-1),
            BACKWARD: lambda: SCALE * torch._softmax_backward_data(dy, y, -1, y.dtype),
        }
        if implementation == OURS:
            passes = {
                FORWARD: lambda: scaled_softmax_forward(x, SCALE),
                BACKWARD: lambda: scaled_softmax_backward(dy, y, SCALE),
            }

        def errors() -> dict[str, float]:
            rows = spread_rows(math.prod(self.shape[:3]), device)
            x_rows, y_rows, dy_rows = (tensor.flatten(0, 2)[rows].double() for tensor in (x, y, dy))
            dx_rows = SCALE * y_rows * (dy_rows - (y_rows * dy_rows).sum(-1, keepdim=True))
            return {
                "y": relative_error(passes[FORWARD]().flatten(0, 2)[rows], (SCALE * x_rows).softmax(-1)),
                "dx": relative_error(passes[BACKWARD]().flatten(0, 2)[rows], dx_rows),
            }

        return Program(passes, errors, kernel=_kernel(implementation))


@dataclass(frozen=True)
class ScoresCase(Case):
    """The shape is (batch, heads, length, dim)."""

    operator = "qk_scores"

    def peers(self, device: torch.device) -> tuple[str, ...]:
        return ("eager",)

    def work(self) -> dict[str, float]:
        return {FORWARD: 2 * math.prod(self.shape) * self.shape[2]}

    def build(self, implementation: str, device: torch.device) -> Program:
        batch, heads, length, dim = self.shape
        (qkv,) = self.draw(device, (batch, length, 3, heads, dim))
        q, k, _ = qkv.permute(2, 0, 3, 1, 4)  # views of a fused projection, as a model has them

        def forward() -> Tensor:
            return qk_scores(q, k, SCALE) if implementation == OURS else torch.matmul(q, k.mT).mul_(SCALE)

        def errors() -> dict[str, float]:
            rows = spread_rows(length, device)
            return {"scores": relative_error(forward()[:, :, rows], SCALE * q[:, :, rows].double() @ k.double().mT)}

        return Program({FORWARD: forward}, errors, kernel=_kernel(implementation))


def _kernel(implementation: str) -> str:
    if implementation != OURS:
        return ""
    if is_interpreted():
        raise CannotRun(NOT_TIMED)
    return "triton"
