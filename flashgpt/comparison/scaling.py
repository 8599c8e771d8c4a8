"""The time and memory of a whole training step, against context length."""

import gc
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

from flashgpt.config.compare import CompareConfig
from flashgpt.data.batches import Batch, MicroBatch
from flashgpt.data.corpus import Corpus
from flashgpt.hardware import INTERPRETER, cpu_peak_bytes, is_out_of_memory
from flashgpt.training.trainer import Trainer

SECONDS_PER_TIMING = 0.1
TIMINGS = 3
LONGEST_RECORDED_STEP = 0.15  # seconds; past it, longer contexts have so many kernels that recording takes too long


class Outcome(StrEnum):
    MEASURED = "measured"
    OUT_OF_MEMORY = "out of memory"
    TOO_SLOW = "too slow to time"
    INTERPRETED = "interpreter: not timed"


@dataclass(frozen=True)
class ScalingPoint:
    backend: str
    context: int
    batch_size: int
    outcome: Outcome
    step_seconds: float | None = None
    peak_memory_bytes: int | None = None


def measure_scaling(config: CompareConfig, corpus: Corpus, backend: str, kernel: str) -> Iterator[ScalingPoint]:
    """A point for each context. Batches shrink as contexts grow, so that only attention's share of a step changes."""
    contexts = sorted(set(config.compare.contexts))
    give_up = Outcome.INTERPRETED if kernel == INTERPRETER else None
    seconds = 0.0
    for context in contexts:
        rows = contexts[-1] // context
        if give_up:
            yield ScalingPoint(backend, context, rows, give_up)
            continue
        cuda_graph = config.train.cuda_graph and seconds < LONGEST_RECORDED_STEP
        sized = replace(
            config.with_backend(backend),
            model=replace(config.model, context=context),
            data=replace(config.data, document_mask=False),  # or short documents would hide the cost of a long context
            train=replace(config.train, batch_size=rows, micro_batch_size=None, context=None, cuda_graph=cuda_graph),
        )
        _release_memory()
        try:
            seconds, memory = _measure_step(Trainer(sized, corpus), config.compare.slow_step_seconds)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            point = ScalingPoint(backend, context, rows, Outcome.OUT_OF_MEMORY)
        else:
            point = ScalingPoint(backend, context, rows, Outcome.MEASURED, seconds, memory)
            give_up = Outcome.TOO_SLOW if seconds > config.compare.slow_step_seconds else None
        yield point


def _measure_step(trainer: Trainer, slow_step_seconds: float) -> tuple[float, int]:
    hardware = trainer.hardware
    # Random tokens cost what text does, and the corpus may be shorter than the context.
    shape = (2, trainer.config.train.batch_size, trainer.config.context)
    tokens, targets = torch.randint(trainer.corpus.tokenizer.vocab_size, shape, device=hardware.device)
    batch = Batch([MicroBatch(tokens, targets)], targets.numel())

    def step() -> None:
        trainer.step(batch, lr=0.0)

    hardware.reset_peak_memory()  # a replay allocates nothing: its memory shows while the step is recorded
    step()  # compiles the kernels, and allocates the optimizer's state
    seconds = hardware.time(step)
    if seconds <= slow_step_seconds:
        repeats = max(1, round(SECONDS_PER_TIMING / seconds))
        seconds = statistics.median(hardware.time(step, repeats) for _ in range(TIMINGS))
    memory = hardware.peak_memory() if hardware.is_gpu else _resident_bytes(trainer) + cpu_peak_bytes(step)
    return seconds, memory


def _resident_bytes(trainer: Trainer) -> int:
    moments = (tensor for state in trainer.optimizer.state.values() for tensor in state.values())
    return sum(tensor.nbytes for tensor in (*trainer.model.parameters(), *moments))


def _release_memory() -> None:
    """An earlier model must not count towards this one's peak, nor its cached blocks fragment the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
