"""A `Runner` in a process of its own, so that compilers run in parallel and a crash or a hang costs one result."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from flashgpt import UnsupportedError
from flashgpt.bench.case import CannotRun, WrongResult
from flashgpt.bench.results import Status
from flashgpt.bench.runner import Runner
from flashgpt.hardware import Hardware, is_out_of_memory

OUT_OF_MEMORY = "out of memory"
LONGEST_REASON = 240
P = ParamSpec("P")
T = TypeVar("T")


class Failure(Exception):
    def __init__(self, status: Status, reason: str, is_fatal: bool = False) -> None:
        super().__init__(status, reason, is_fatal)
        self.status, self.reason, self.is_fatal = status, reason, is_fatal


class Worker:
    """Its process starts on the first call, and again after one that it did not survive."""

    def __init__(self, hardware: Hardware, timeout_seconds: float) -> None:
        self.hardware, self.timeout_seconds = hardware, timeout_seconds
        self.running: tuple[BaseProcess, Connection] | None = None
        self.is_closed = False

    def call(self, method: Callable[Concatenate[Runner, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises `Failure`, whatever went wrong."""
        if self.is_closed:
            raise Failure(Status.FAILED, "the run was stopped")
        process, pipe = self.running = self.running or self._start()
        try:
            pipe.send((method, args, kwargs))
            answered = pipe.poll(self.timeout_seconds)
            reply = pipe.recv() if answered else _fatal(f"no answer in timeout_seconds={self.timeout_seconds:g}")
        except (EOFError, OSError):
            process.join(1)
            reply = _fatal(f"its process died with status {process.exitcode}")
        if isinstance(reply, Failure):
            if reply.is_fatal:
                process.kill()
                process.join()
                self.running = None
            raise reply
        return reply

    def close(self) -> None:
        self.is_closed = True
        if running := self.running:
            running[0].kill()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.hardware), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, hardware: Hardware) -> None:
    """Between calls it sleeps on the pipe, and takes nothing from the worker that is timing."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    warnings.simplefilter("ignore")
    if hardware.is_gpu:  # every core has a worker already
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.set_num_threads(1)
    runner = Runner(hardware)
    while True:
        try:
            method, args, kwargs = pipe.recv()
        except EOFError:
            return
        reply: Any
        try:
            reply = method(runner, *args, **kwargs)
        except Exception as error:
            reply = Failure(*_explain(error), is_fatal=not _is_healthy(hardware))
        pipe.send(reply)


def _explain(error: Exception) -> tuple[Status, str]:
    if isinstance(error, RuntimeError) and is_out_of_memory(error):
        return Status.FAILED, OUT_OF_MEMORY
    text = " ".join(str(error).split())[:LONGEST_REASON]
    if isinstance(error, CannotRun | UnsupportedError):
        return Status.UNSUPPORTED, text
    if isinstance(error, WrongResult):
        return Status.WRONG, text
    return Status.FAILED, f"{type(error).__name__}: {text}"


def _is_healthy(hardware: Hardware) -> bool:
    """After a kernel faults, every later CUDA call of its process fails."""
    try:
        hardware.clock()
    except RuntimeError:
        return False
    return True


def _fatal(reason: str) -> Failure:
    return Failure(Status.FAILED, reason, is_fatal=True)
