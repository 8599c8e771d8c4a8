"""What a run really runs on, which its config alone does not say."""

import platform
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Self

from flashgpt.config.schema import TrainConfig
from flashgpt.data.corpus import CorpusSummary
from flashgpt.hardware import INTERPRETER
from flashgpt.terminal import format_count
from flashgpt.training.trainer import Trainer


@dataclass(frozen=True)
class RunFacts:
    device: str
    precision: str
    parameters: int
    corpus: CorpusSummary
    versions: dict[str, str]

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        installed = {
            name: found.version for name in ("flashgpt", "torch", "triton") for found in distributions(name=name)
        }
        return cls(
            device=trainer.hardware.name,
            precision=trainer.hardware.precision,
            parameters=trainer.model.parameter_count(),
            corpus=trainer.corpus.summary,
            versions={"python": platform.python_version(), **installed},
        )


def describe_kernel(kernel: str) -> str:
    return f"{kernel} (the real kernels, run slowly by Triton's interpreter)" if kernel == INTERPRETER else kernel


def describe_model(config: TrainConfig, parameters: int) -> str:
    model, loop = config.model, config.train
    return (
        f"{format_count(parameters)} parameters ({model.layers} layers, {model.heads} heads, "
        f"width {model.width}), {loop.steps} steps of {loop.batch_size} x {config.context} tokens"
    )
