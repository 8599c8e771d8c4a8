"""Every key, with its type and range. Values that depend on a preset are in conf/."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

from flashgpt.errors import UserError
from flashgpt.model import AttentionConfig, GPTConfig

BACKENDS = ("naive", "tiled", "triton", "sdpa")


def _check_range(key: str, value: float | None, low: float, below: float = math.inf) -> None:
    if value is not None and not low <= value < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise UserError(f"{key} must be at least {low}{upper}, not {value}")


def _check_positive(key: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise UserError(f"{key} must be above 0, not {value}")


def _check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key} must be one of {', '.join(choices)}, not {value!r}")


@dataclass
class DataConfig:
    path: str | None = None  # a file or a folder; None is Python's standard library
    pattern: str = "**/*"  # which files of a folder
    validation_fraction: float = 0.1

    def __post_init__(self) -> None:
        _check_positive("data.validation_fraction", self.validation_fraction)
        _check_range("data.validation_fraction", self.validation_fraction, 0, below=1)


@dataclass
class OptimizerConfig:
    lr: float
    final_lr_ratio: float
    warmup_steps: int
    beta1: float
    beta2: float
    weight_decay: float
    clip: float | None

    def __post_init__(self) -> None:
        _check_positive("optimizer.lr", self.lr)
        _check_positive("optimizer.clip", self.clip)
        for name in ("final_lr_ratio", "warmup_steps", "weight_decay"):
            _check_range(f"optimizer.{name}", getattr(self, name), 0)
        for name in ("beta1", "beta2"):
            _check_range(f"optimizer.{name}", getattr(self, name), 0, below=1)


@dataclass
class LoopConfig:
    steps: int
    batch_size: int
    log_every: int  # steps between waits for the device; every step is recorded all the same
    eval_every: int
    eval_batches: int
    precision: str = "auto"
    peak_tflops: float | None = None  # what MFU is a share of; None measures a large matrix product

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "log_every", "eval_every", "eval_batches"):
            _check_range(f"train.{name}", getattr(self, name), 1)
        _check_choice("train.precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        _check_positive("train.peak_tflops", self.peak_tflops)


@dataclass
class SampleConfig:
    tokens: int
    prompt: str = ""
    temperature: float = 0.8

    def __post_init__(self) -> None:
        _check_range("sample.tokens", self.tokens, 0)
        _check_range("sample.temperature", self.temperature, 0)


@dataclass
class WandbConfig:
    mode: str = "offline"
    project: str = "flashgpt"
    entity: str | None = None
    group: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        _check_choice("wandb.mode", self.mode, ("offline", "online", "disabled"))


@dataclass
class TrainConfig:
    """The keys of `flashgpt train`."""

    attention: AttentionConfig
    model: GPTConfig
    data: DataConfig
    optimizer: OptimizerConfig
    train: LoopConfig
    sample: SampleConfig
    device: str
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    out_dir: str | None = None  # None is a new folder under outputs/

    def __post_init__(self) -> None:
        _check_choice("attention.backend", self.attention.backend, ("auto", *BACKENDS))
        _check_range("attention.block_size", self.attention.block_size, 1)
        _check_range("seed", self.seed, 0, below=2**63)

    def with_backend(self, backend: str) -> Self:
        return replace(self, attention=replace(self.attention, backend=backend))


@dataclass
class ChecksConfig:
    contexts: list[int]
    backends: list[str] = field(default_factory=lambda: list(BACKENDS))
    other_seeds: int = 2
    parity_gib: float = 4.0  # what the float64 reference may spend on attention matrices
    slow_step_seconds: float = 1.0  # a backend whose step takes longer is not timed at longer contexts

    def __post_init__(self) -> None:
        for backend in self.backends:
            _check_choice("compare.backends", backend, BACKENDS)
        for context in self.contexts:
            _check_range("compare.contexts", context, 1)
        _check_range("compare.other_seeds", self.other_seeds, 1)
        _check_positive("compare.parity_gib", self.parity_gib)
        _check_positive("compare.slow_step_seconds", self.slow_step_seconds)


@dataclass(kw_only=True)
class CompareConfig(TrainConfig):
    """The keys of `flashgpt compare`."""

    compare: ChecksConfig
    runs: list[str] = field(default_factory=list)  # finished runs to overlay, in place of training
