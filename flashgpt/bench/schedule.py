"""The order of a run: all workers compile and check at once, then one implementation at a time is timed."""

import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

import torch

from flashgpt.bench.case import BOTH, OURS, Case
from flashgpt.bench.results import Result, Row, Samples, summarize
from flashgpt.bench.runner import Runner
from flashgpt.bench.worker import OUT_OF_MEMORY, Failure, Worker
from flashgpt.config.bench import BenchConfig
from flashgpt.hardware import Hardware

COMPILERS = (OURS, "flex", "fa4")  # these take seconds a kernel, and seconds more to start in a process
GPU_BYTES_PER_WORKER = 4.5 * 2**30


@dataclass
class Job:
    """One implementation of one case. It stays with the worker that holds its compiled kernels."""

    case: Case
    implementation: str
    result: Result = field(default_factory=Result)
    passes: list[str] = field(default_factory=list)  # those that are right, and so are timed
    worker: Worker = field(init=False)

    def check(self) -> None:
        start, self.result = time.perf_counter(), Result()
        with self.recording_failure():
            try:
                self.result = self.worker.call(Runner.check, self.case, self.implementation)
            except Failure as failure:
                if self.implementation == OURS or failure.is_fatal or failure.reason == OUT_OF_MEMORY:
                    raise
                self._keep_forward_pass(failure)
            self.passes = list(self.case.work())
        self.result.prepare_seconds = time.perf_counter() - start
        _release(self.worker)

    def _keep_forward_pass(self, failure: Failure) -> None:
        """A peer whose backward pass is at fault is still a peer for the forward pass."""
        if BOTH not in self.case.work():
            raise failure
        case = replace(self.case, options=replace(self.case.options, backward=False))
        result = self.worker.call(Runner.check, case, self.implementation)
        self.case, self.result = case, replace(result, status=failure.status, reason=f"backward pass: {failure.reason}")

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.result.status, self.result.reason = failure.status, failure.reason
            self.passes = []


def count_workers(hardware: Hardware) -> int:
    if not hardware.is_gpu:  # nothing compiles, and one process uses every core
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = torch.cuda.get_device_properties(hardware.device).total_memory
    return max(1, min(cores, int(memory / GPU_BYTES_PER_WORKER)))


def check_all(jobs: Sequence[Job], workers: Sequence[Worker], on_checked: Callable[[], None]) -> None:
    batches, lock = _batch(jobs), threading.Lock()

    def next_batch(favourite: str) -> list[Job]:
        with lock:
            index = next((index for index, batch in enumerate(batches) if batch[0].implementation == favourite), 0)
            return batches.pop(index) if batches else []

    def work(index: int) -> None:
        while batch := next_batch(COMPILERS[index % len(COMPILERS)]):
            for job in batch:
                job.worker = workers[index]
                job.check()
                if job.worker.is_closed:
                    return
                on_checked()

    threads = ThreadPoolExecutor(len(workers))
    try:
        list(threads.map(work, range(len(workers))))
    finally:
        with lock:
            batches.clear()
        threads.shutdown(wait=False)  # after Ctrl-C, the threads end when their workers are closed
    for job in jobs:
        if job.result.reason == OUT_OF_MEMORY and len(workers) > 1:  # it now has the memory to itself
            job.check()


def time_case(jobs: Sequence[Job], config: BenchConfig) -> Row:
    """The implementations take short turns in a shuffled order, so that a card that heats or throttles slows all."""
    case, shuffler = jobs[0].case, random.Random(jobs[0].case.name)
    work = case.work()
    peaks: dict[str, dict[str, int]] = {}
    turns: dict[tuple[str, str], list[Samples]] = defaultdict(list)

    def take_turn(job: Job, pass_name: str) -> None:
        name = job.implementation
        if name not in job.worker.call(Runner.loaded_names):  # a neighbour's crash may have taken it along
            peaks[name] = job.worker.call(Runner.load, job.case, name)
        turns[name, pass_name].append(job.worker.call(Runner.take_turn, name, pass_name, config.turn_ms))

    for pass_name in work:
        for _ in range(config.rounds):
            for job in shuffler.sample(jobs, len(jobs)):
                if pass_name in job.passes:
                    with job.recording_failure():
                        take_turn(job, pass_name)
    for worker in {job.worker for job in jobs}:
        _release(worker)

    for job in jobs:
        name = job.implementation
        job.result.passes = {key: summarize(turns[name, key], work[key], peaks[name][key]) for key in job.passes}
    results = {job.implementation: job.result for job in jobs}
    return Row(case.name, case.operator, list(case.shape), asdict(case.options), case.rate_unit, work, results)


def _batch(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs that share compiled kernels go together, and the slow batches first."""
    batches: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        shares_kernels = job.implementation in (OURS, "fa4")  # Flex compiles for each shape, and cuDNN plans for it
        batches[job.implementation, job.case.variant if shares_kernels else job.case.name].append(job)
    return sorted(batches.values(), key=lambda batch: (batch[0].implementation not in COMPILERS, -len(batch)))


def _release(worker: Worker) -> None:
    if worker.running:
        with suppress(Failure):  # then its process has ended, which frees as much
            worker.call(Runner.release)
