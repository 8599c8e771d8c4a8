"""The device and the precision that a run computes in, and how to measure them."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Self, cast

import torch

from flashgpt.errors import UserError

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INTERPRETER = "triton-interpreter"  # the kernel that `triton` runs with no GPU, whose speed says nothing
Mark = float | torch.cuda.Event


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def select(cls, device: str, precision: str) -> Self:
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("device=cuda, but PyTorch finds no GPU: pass device=cpu to go on without one")
        if precision == "auto" and device == "cuda":
            precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return cls(torch.device(device), "fp32" if precision == "auto" else precision)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.is_gpu else "CPU"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_mixed(self) -> bool:
        """Whether products are in 16 bits, over fp32 weights."""
        return self.dtype.itemsize == 2

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype if self.is_mixed else None, enabled=self.is_mixed)

    def seed(self, seed: int) -> None:
        """Seeds this device alone, which is quick enough to do at every step."""
        (torch.cuda.manual_seed if self.is_gpu else torch.default_generator.manual_seed)(seed)

    def clock(self) -> float:
        """The time in seconds, once the device has finished its queue."""
        if self.is_gpu:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def mark(self) -> Mark:
        """The moment at which the device finishes what is queued now. Unlike `clock`, this does not wait."""
        if not self.is_gpu:
            return self.clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def time(self, work: Callable[[], object], repeats: int = 1) -> float:
        """Mean seconds a call, over calls that are queued back to back."""
        start = self.clock()
        for _ in range(repeats):
            work()
        return (self.clock() - start) / repeats

    def measure_peak_flops(self) -> float:
        """The FLOP/s of a large matrix product in this precision: the most that a model could reach."""
        size = (8192 if self.is_mixed else 4096) if self.is_gpu else 512
        matrix = torch.randn(size, size, device=self.device, dtype=self.dtype)
        return 2 * size**3 / min(self.time(lambda: matrix @ matrix.T, repeats=2) for _ in range(4))

    def reset_peak_memory(self) -> None:
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory(self) -> int:
        """Bytes: of tensors on a GPU since the last reset, or of the whole process on a CPU."""
        if self.is_gpu:
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform == "win32":
            import psutil

            return psutil.Process().memory_info().peak_wset
        import resource  # psutil has no peak on other systems

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def seconds_between(start: Mark, end: Mark) -> float:
    """Waits until the device has reached `end`, but not for what was queued later."""
    if isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event):
        end.synchronize()
        return start.elapsed_time(end) / 1000
    return cast(float, end) - cast(float, start)


def cpu_peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` holds in tensors at once. The process's own peak never falls, so it cannot tell."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)


@contextmanager
def deterministic_algorithms(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS may refuse
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def is_out_of_memory(error: RuntimeError) -> bool:
    # The CPU allocator, cuBLAS and Triton raise plain RuntimeErrors.
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)
