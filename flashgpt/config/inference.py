"""The keys of the commands that take a trained model: `sample`, `eval` and `export`."""

from dataclasses import dataclass, field

from flashgpt.config.checks import check_choice, check_range
from flashgpt.config.schema import DEVICES, PRECISIONS, SamplingConfig, SourceConfig, check_attention, check_seed
from flashgpt.errors import UserError
from flashgpt.model import AttentionConfig


@dataclass(kw_only=True)
class TrainedModelConfig:
    """The keys that name a trained model."""

    run: str = ""  # a run, one of its checkpoints, or a Hugging Face model
    checkpoint: str = "last"

    def __post_init__(self) -> None:
        check_choice("checkpoint", self.checkpoint, ("last", "best"))


@dataclass(kw_only=True)
class InferenceConfig(TrainedModelConfig):
    attention: AttentionConfig
    device: str = "cpu"  # the command line picks cuda where there is a GPU
    precision: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_attention(self.attention)
        check_choice("device", self.device, DEVICES)
        check_choice("precision", self.precision, PRECISIONS)


@dataclass(kw_only=True)
class SampleConfig(SamplingConfig, InferenceConfig):
    """The keys of `flashgpt sample`."""

    precision: str = "fp32"  # in 16 bits, rounding alone can change which token is likeliest
    prompt_file: str | None = None
    seed: int = 0
    cache: bool = True

    def __post_init__(self) -> None:
        InferenceConfig.__post_init__(self)
        SamplingConfig.__post_init__(self)
        check_seed(self.seed)
        if self.prompt and self.prompt_file:
            raise UserError("give either prompt or prompt_file, not both")


@dataclass(kw_only=True)
class EvalConfig(InferenceConfig):
    """The keys of `flashgpt eval`."""

    data: SourceConfig = field(default_factory=SourceConfig)
    context: int | None = None  # None is the length that the model was trained at
    batch_size: int | None = None
    json: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("context", self.context, 1)
        check_range("batch_size", self.batch_size, 1)


@dataclass(kw_only=True)
class ExportConfig(TrainedModelConfig):
    """The keys of `flashgpt export`."""

    out_dir: str | None = None  # None is huggingface/ in the run's folder
