"""The training loop, as a stream of one record a step."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from flashgpt.training.optimizer import learning_rate
from flashgpt.training.trainer import Trainer


@dataclass(frozen=True)
class StepRecord:
    """One line of metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float  # before clipping
    tokens_per_second: float | None  # None for the first step, which compiles the kernels
    mfu: float | None
    peak_memory_bytes: int
    val_loss: float | None

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def run_steps(trainer: Trainer, peak_flops: float | None = None) -> Iterator[StepRecord]:
    """Trains to the end. Steps are queued `train.log_every` at a time, and only then read back from the device.

    Speed counts batches, steps and whatever the caller does with the records, but not validation.
    """
    loop, hardware = trainer.config.train, trainer.hardware
    queued: list[tuple[int, float, Tensor]] = []
    hardware.reset_peak_memory()
    start = hardware.clock()
    for step in range(1, loop.steps + 1):
        lr = learning_rate(step, loop.steps, trainer.config.optimizer)
        queued.append((step, lr, trainer.step(trainer.batches.train(step), lr)))

        validate = step % loop.eval_every == 0 or step == loop.steps
        if not (validate or step == 1 or step % loop.log_every == 0):
            continue
        speed = None if step == 1 else len(queued) * trainer.tokens_per_step / (hardware.clock() - start)
        mfu = speed * trainer.model.flops_per_token() / peak_flops if speed and peak_flops else None
        val_loss = trainer.validation_loss() if validate else None
        memory = hardware.peak_memory()
        results = torch.stack([result for _, _, result in queued]).tolist()
        start = hardware.clock()
        for (done, lr, _), (loss, norm) in zip(queued, results, strict=True):
            yield StepRecord(done, loss, lr, norm, speed, mfu, memory, val_loss if done == step else None)
        queued.clear()
