"""What the benchmark needs to know of any operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch

from flashgpt.config.bench import CaseOptions
from flashgpt.hardware import DTYPES

OURS = "flashgpt"
FORWARD, BACKWARD, BOTH = "forward", "backward", "both passes"
CHECKED_ROWS = 256
NOT_TIMED = "Triton's interpreter is not timed"

# Relative L2 errors: several times what rounding leaves in 16 bits, and in fp32 less than TF32 leaves.
ERROR_LIMITS = {"bf16": 3e-2, "fp16": 4e-3, "fp32": 1e-4}


class CannotRun(Exception):
    """An implementation is missing, or lacks something that the case needs."""


class WrongResult(Exception):
    """An implementation disagrees with the reference."""


@dataclass(frozen=True)
class Program:
    """One implementation of one case, with its inputs on the device."""

    passes: Mapping[str, Callable[[], object]]
    errors: Callable[[], dict[str, float]]  # of each result, against float64
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered outside the timed calls
    kernel: str = ""


@dataclass(frozen=True)
class Case(ABC):
    name: str  # its first word is its group
    shape: tuple[int, int, int, int]
    options: CaseOptions

    operator: ClassVar[str]
    rate_unit: ClassVar[str] = "TFLOP/s"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.options.dtype]

    @property
    def variant(self) -> Hashable:
        """The same for cases that are likely to run the same compiled kernels."""
        return self.operator, self.shape[3], self.dtype

    @abstractmethod
    def peers(self, device: torch.device) -> tuple[str, ...]: ...

    @abstractmethod
    def work(self) -> dict[str, float]:
        """The FLOPs or bytes of each pass."""

    @abstractmethod
    def build(self, implementation: str, device: torch.device) -> Program: ...

    def draw(self, device: torch.device, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
        """Normal tensors that are the same in every process."""
        generator = torch.Generator(device).manual_seed(0)
        return [torch.randn(shape, generator=generator, device=device, dtype=self.dtype) for shape in shapes]


def spread_rows(count: int, device: torch.device) -> torch.Tensor:
    """The rows to check: all of a few, or evenly spaced ones from the first to the last."""
    checked = min(count, CHECKED_ROWS)
    return torch.arange(checked, device=device) * (count - 1) // max(checked - 1, 1)
