"""Runs programs that write a metrics.jsonl. They start and compile side by side, and each is then timed alone.

Once one has made its first step, the others are suspended until it is done.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flashgpt.outputs import METRICS_FILE

ROOT = Path(__file__).parents[1]
GPU_GIB = 77
WAITING_GIB = 1.5  # a run that is held back has only its weights on the GPU
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Job:
    script: Path
    overrides: Sequence[str]
    steps: int  # it is ended once it has written as many
    gib: int  # of the GPU, at most
    settling: int = 25  # steps, after it gets the GPU to itself, whose speed still holds earlier ones
    environment: Mapping[str, str] = field(default_factory=dict)


class Run:
    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.folder, self.log = job, folder, folder.with_name(f"{folder.name}.log")
        self.lines: list[dict[str, Any]] = []
        self.seconds_to_first_step, self.steps_before_turn = 0.0, 0
        self._start = time.perf_counter()
        command = [sys.executable, job.script, *job.overrides, f"out_dir={folder}"]
        import_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # for a bare checkout
        environment = {**os.environ, "PYTHONPATH": import_path, **job.environment}
        with self.log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)

    def has_begun(self) -> bool:
        """Whether it has made a step, or has ended without."""
        self._read_lines()
        return bool(self.lines) or self._process.poll() is not None

    def take_turn(self) -> None:
        self._read_lines()
        self.steps_before_turn = len(self.lines)
        self.send(signal.SIGCONT)
        while len(self.lines) < self.job.steps and self._process.poll() is None:
            time.sleep(5 * POLL_SECONDS)
            self._read_lines()
        self._read_lines()
        self.end()

    def _read_lines(self) -> None:
        metrics = self.folder / METRICS_FILE
        if metrics.exists() and (whole_lines := metrics.read_text().split("\n")[:-1]):
            self.lines += map(json.loads, whole_lines[len(self.lines) : self.job.steps])
            self.seconds_to_first_step = self.seconds_to_first_step or time.perf_counter() - self._start

    def send(self, number: int) -> None:
        """To its helper processes too."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()

    @property
    def speed(self) -> float:
        settled = self.steps_before_turn + self.job.settling
        return statistics.median(line["tokens_per_second"] for line in self.lines if line["step"] > settled)

    @property
    def gib(self) -> float:
        return self.lines[-1]["peak_memory_bytes"] / 2**30

    @property
    def val_losses(self) -> dict[int, float]:
        return {line["step"]: line["val_loss"] for line in self.lines if "val_loss" in line}


def run_jobs(jobs: Mapping[str, Job], folder: Path) -> dict[str, Run]:
    runs = {name: Run(job, folder / name) for name, job in jobs.items()}
    waiting, admitted = list(runs.values()), []
    try:
        while waiting or admitted:
            for run in list(waiting):
                if sum(other.job.gib for other in (run, *admitted)) + WAITING_GIB * (len(waiting) - 1) <= GPU_GIB:
                    waiting.remove(run)
                    admitted.append(run)
            if ready := next((run for run in admitted if run.has_begun()), None):
                for run in (*waiting, *admitted):
                    run.send(signal.SIGSTOP)
                ready.take_turn()
                admitted.remove(ready)
                print(f"{ready.folder.name} had the GPU after step {ready.steps_before_turn}", file=sys.stderr)
                continue
            for run in (*waiting, *admitted):  # a run makes its folder after its imports, and before its first step
                run.send(signal.SIGSTOP if run in waiting and run.folder.exists() else signal.SIGCONT)
            time.sleep(POLL_SECONDS)
    finally:
        for run in (*waiting, *admitted):
            run.end()
    if failed := [str(run.log) for run in runs.values() if len(run.lines) < run.job.steps]:
        raise SystemExit(f"ended early: see {', '.join(failed)}")
    return runs
