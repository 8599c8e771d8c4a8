"""The keys of `flashgpt bench`."""

from dataclasses import dataclass, field

from flashgpt.config.checks import check_choice, check_positive, check_range
from flashgpt.config.schema import DEVICES
from flashgpt.errors import UserError


@dataclass
class CaseOptions:
    """All of a case but its shape. The operators other than attention have only `dtype`."""

    dtype: str = "auto"  # bf16 on a GPU that has it, and fp32 on a CPU
    causal: bool = True
    kv_heads: int | None = None
    queries: int | None = None  # the last positions of the sequence; None is all of them
    window: list[int | None] = field(default_factory=lambda: [None, None])
    documents: list[int] = field(default_factory=list)  # the lengths of packed sequences
    alibi: bool = False
    softcap: float | None = None
    bias: bool = False  # one matrix a head, which gets a gradient
    dropout: float = 0.0
    peaked: bool = False  # scores like a trained model's: widely spread, and large for the first token
    deterministic: bool = False  # times the deterministic backward pass, with the default one as its peer
    backward: bool = True

    def __post_init__(self) -> None:
        check_choice("options.dtype", self.dtype, ("auto", "fp32", "bf16", "fp16"))
        check_range("options.kv_heads", self.kv_heads, 1)
        check_range("options.queries", self.queries, 1)
        check_positive("options.softcap", self.softcap)
        check_range("options.dropout", self.dropout, 0, below=1)
        if len(self.window) != 2:
            raise UserError(f"options.window must be [back,ahead], as in [128,null], not {self.window}")
        for reach in self.window:
            check_range("options.window", reach, 0)
        for length in self.documents:
            check_range("options.documents", length, 1)


@dataclass
class BenchConfig:
    device: str
    rounds: int  # each implementation of a case has one turn a round
    turn_ms: float  # the GPU time that a turn spends on each pass
    timeout_seconds: float  # a worker that is silent for longer is taken to hang
    cases: str | None = None  # a regular expression, searched for in the names
    peers: list[str] | None = None  # None is all of them
    shapes: list[str] = field(default_factory=list)  # such as 4x16x4096x128, in place of the built-in cases
    operator: str = "attention"  # of `shapes`
    options: CaseOptions = field(default_factory=CaseOptions)  # of `shapes`
    workers: int | None = None  # None is one a core, up to what the GPU's memory holds
    redraw: str | None = None  # the folder of an earlier run, to show again in place of measuring
    out_dir: str | None = None  # None is a new folder under outputs/

    def __post_init__(self) -> None:
        check_choice("device", self.device, DEVICES)
        check_choice("operator", self.operator, ("attention", "scaled_softmax", "qk_scores"))
        check_range("rounds", self.rounds, 1)
        check_range("workers", self.workers, 1)
        check_positive("turn_ms", self.turn_ms)
        check_positive("timeout_seconds", self.timeout_seconds)
