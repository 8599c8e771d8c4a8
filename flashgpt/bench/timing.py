"""Measures one call: its time on the GPU, on the wall and on the host, and its memory."""

import itertools
import math
import time
from collections.abc import Callable

import torch

from flashgpt.bench.results import Samples
from flashgpt.hardware import Hardware, cpu_peak_bytes

REST_MS = 1.0  # the least that the GPU spins before a timed call
CYCLES_PER_MS = 2_000_000  # a slower clock only spins for longer
EAGER_SHARE = 1 / 3  # of a turn's length, added to it
SHORT_MS, FEWEST_SHORT_CALLS = 1.0, 20
MOST_EAGER_CALLS = 50  # more could fill the launch queue, and the host would wait for the GPU


class Stopwatch:
    def __init__(self, call: Callable[[], object], hardware: Hardware) -> None:
        self.call, self.hardware = call, hardware
        start = hardware.clock()
        self.peak_bytes = self._measure_gpu_memory() if hardware.is_gpu else cpu_peak_bytes(call)
        self.call_ms = 1e3 * (hardware.clock() - start)
        self.gpu_ms = math.inf  # until the first turn

    def take_turn(self, turn_ms: float) -> Samples:
        if self.call_ms < turn_ms * EAGER_SHARE:  # a short call would feel the caches that went cold between turns
            self.call()
        elif self.hardware.is_gpu:
            torch.cuda._sleep(1)  # brings this process back onto the GPU
        calls = math.ceil(turn_ms * EAGER_SHARE / self.call_ms)
        if self.gpu_ms < SHORT_MS:  # here the host is the limit, and it takes several calls to reach its pace
            calls = max(calls, FEWEST_SHORT_CALLS)
        host_ms = self._time_eager(min(calls, MOST_EAGER_CALLS))
        if not self.hardware.is_gpu:
            return Samples(wall_ms=[self.call_ms])
        rest_ms = max(REST_MS, 2 * min(host_ms))
        gpu_ms = self._time_gpu(math.ceil(turn_ms / (self.call_ms + REST_MS)), rest_ms)
        self.gpu_ms = min(gpu_ms)
        return Samples(gpu_ms, [self.call_ms], host_ms)

    def _time_eager(self, calls: int) -> list[float]:
        """Calls back to back. Returns how long each took to return, and keeps their mean wall time."""
        marks = [self.hardware.clock()]
        for _ in range(calls):
            self.call()
            marks.append(time.perf_counter())
        self.call_ms = 1e3 * (self.hardware.clock() - marks[0]) / calls
        return [1e3 * (end - start) for start, end in itertools.pairwise(marks)]

    def _time_gpu(self, calls: int, rest_ms: float) -> list[float]:
        """Each call is launched while the GPU spins, so that its kernels never wait for the host."""
        device = self.hardware.device
        flush = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.int8, device=device)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(calls)]
        for start, end in events:
            torch.cuda._sleep(int(rest_ms * CYCLES_PER_MS))
            flush.zero_()
            start.record()
            self.call()
            end.record()
        torch.cuda.synchronize(device)
        return [start.elapsed_time(end) for start, end in events]

    def _measure_gpu_memory(self) -> int:
        self.hardware.reset_peak_memory()
        held = torch.cuda.memory_allocated(self.hardware.device)
        self.call()
        return self.hardware.peak_memory() - held
