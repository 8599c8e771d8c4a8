"""The keys of `flashgpt train`, with their types and ranges. Values that depend on a preset are in conf/.

Checkpoints hold these keys by name. A key may be added, with a default that keeps what earlier runs did.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from flashgpt.config.checks import check_choice, check_positive, check_range
from flashgpt.errors import UserError
from flashgpt.kernels.attention import BACKENDS
from flashgpt.model import AttentionConfig, GPTConfig

DEVICES = ("cpu", "cuda")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")


def check_attention(config: AttentionConfig) -> None:
    check_choice("attention.backend", config.backend, BACKENDS)
    check_range("attention.block_size", config.block_size, 1)


def check_seed(seed: int) -> None:
    check_range("seed", seed, 0, below=2**63)


@dataclass
class SourceConfig:
    """Where text is, and how to read it."""

    path: str | None = None  # a file, a folder or a glob
    pattern: str = "**/*"  # which files of a folder
    format: str = "auto"
    column: str = "text"  # of JSON Lines and Parquet
    document_mask: bool = True
    cache_dir: str | None = None  # None is the user's cache folder

    def __post_init__(self) -> None:
        check_choice("data.format", self.format, ("auto", "text", "jsonl", "parquet", "tokens"))


@dataclass
class DataConfig(SourceConfig):
    url: str | None = None  # downloaded if there is no path; with neither, the text is Python's standard library
    sha256: str | None = None
    tokenizer: str | None = None  # None is bytes, or whatever came with the weights or the token files
    validation_path: str | None = None
    validation_fraction: float = 0.1  # held out if there is no validation_path
    deduplicate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("data.validation_fraction", self.validation_fraction)
        check_range("data.validation_fraction", self.validation_fraction, 0, below=1)
        if self.url and not re.fullmatch("[0-9a-f]{64}", self.sha256 or ""):
            raise UserError("data.url needs data.sha256: the file's hash, as 64 lower-case hexadecimal digits")


@dataclass
class OptimizerConfig:
    lr: float
    final_lr_ratio: float
    warmup_steps: int
    beta1: float
    beta2: float
    weight_decay: float
    clip: float | None
    muon_lr: float | None = None  # None leaves the blocks' matrices to AdamW
    muon_momentum: float = 0.95

    def __post_init__(self) -> None:
        check_positive("optimizer.lr", self.lr)
        check_positive("optimizer.clip", self.clip)
        check_positive("optimizer.muon_lr", self.muon_lr)
        for name in ("final_lr_ratio", "warmup_steps", "weight_decay"):
            check_range(f"optimizer.{name}", getattr(self, name), 0)
        for name in ("beta1", "beta2", "muon_momentum"):
            check_range(f"optimizer.{name}", getattr(self, name), 0, below=1)


@dataclass
class LoopConfig:
    steps: int
    batch_size: int  # rows in one update, over all ranks
    log_every: int  # the steps over which speed is averaged; every step is recorded
    eval_every: int
    eval_windows: int
    micro_batch_size: int | None = None  # the most rows that a rank runs at once
    context: int | None = None  # the length of a row, if shorter than the model's context
    checkpoint_every: int | None = None  # None saves whenever the run validates
    keep_checkpoints: int = 2  # besides the best
    stop_at: int | None = None  # pauses after this step; the schedule still runs to `steps`
    precision: str = "auto"
    parallel: str = "ddp"
    activation_checkpointing: bool = False
    deterministic: bool = False
    cuda_graph: bool = True  # replays the step's kernels without Python, which changes no result
    peak_tflops: float | None = None  # what MFU is a share of; None measures a large matrix product

    def __post_init__(self) -> None:
        sizes = ("steps", "batch_size", "micro_batch_size", "context", "eval_windows", "keep_checkpoints", "stop_at")
        for name in (*sizes, "log_every", "eval_every", "checkpoint_every"):
            check_range(f"train.{name}", getattr(self, name), 1)
        check_choice("train.precision", self.precision, PRECISIONS)
        check_choice("train.parallel", self.parallel, ("ddp", "fsdp"))
        check_positive("train.peak_tflops", self.peak_tflops)

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)


@dataclass(kw_only=True)
class SamplingConfig:
    prompt: str = ""
    tokens: int = 256
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_range("the sample's tokens", self.tokens, 0)
        check_range("temperature", self.temperature, 0)
        check_range("top_k", self.top_k, 1)
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}")


@dataclass
class WandbConfig:
    mode: str = "offline"
    project: str = "flashgpt"
    entity: str | None = None
    group: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        check_choice("wandb.mode", self.mode, ("offline", "online", "disabled"))


@dataclass
class TrainConfig:
    attention: AttentionConfig
    model: GPTConfig
    data: DataConfig
    optimizer: OptimizerConfig
    train: LoopConfig
    sample: SamplingConfig
    device: str
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    out_dir: str | None = None  # None is a new folder under outputs/, or the folder that is resumed
    resume: str | None = None  # a run or a checkpoint to continue
    init_from: str | None = None  # a Hugging Face model, a run or a checkpoint whose weights start a new run
    profile: bool = False  # writes a PyTorch trace of a few steps

    def __post_init__(self) -> None:
        check_attention(self.attention)
        check_seed(self.seed)
        if self.optimizer.muon_lr and self.train.parallel == "fsdp":
            raise UserError("Muon needs whole matrices, which train.parallel=fsdp divides: use ddp, or optimizer=adamw")
        if self.context > self.model.context:
            raise UserError(f"train.context ({self.context}) must be at most model.context ({self.model.context})")

    @property
    def context(self) -> int:
        """The length of a training row."""
        return self.train.context or self.model.context

    def anchored(self) -> Self:
        """With absolute paths to the data, which then mean the same from any working directory."""
        paths = {name: getattr(self.data, name) for name in ("path", "validation_path", "cache_dir")}
        absolute: dict[str, Any] = {
            name: str(Path(path).expanduser().absolute()) for name, path in paths.items() if path
        }
        return replace(self, data=replace(self.data, **absolute))

    def with_backend(self, backend: str) -> Self:
        return replace(self, attention=replace(self.attention, backend=backend))
