"""`profile=true`: a PyTorch trace of a few steps."""

from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

import torch

from flashgpt.training.loop import StepRecord

TRACED_STEPS = 5


def trace_steps(records: Iterator[StepRecord], path: Path) -> Generator[StepRecord, None, None]:
    """Passes `records` on, and traces the steps after the first, which compiles the kernels."""
    yield from islice(records, 1)
    with torch.profiler.profile(acc_events=True) as profile:
        yield from islice(records, TRACED_STEPS)
    profile.export_chrome_trace(str(path))
    yield from records
