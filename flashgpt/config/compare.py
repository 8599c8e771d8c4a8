"""The keys of `flashgpt compare`, which has those of `train` too."""

from dataclasses import dataclass, field

from flashgpt.config.checks import check_choice, check_positive, check_range
from flashgpt.config.schema import TrainConfig
from flashgpt.errors import UserError
from flashgpt.kernels.attention import BACKENDS

COMPARABLE = tuple(backend for backend in BACKENDS if backend != "auto")  # the plainest first


@dataclass
class ChecksConfig:
    contexts: list[int]
    backends: list[str] = field(default_factory=lambda: list(COMPARABLE))
    other_seeds: int = 2
    parity_gib: float = 4.0  # what the float64 reference may spend on attention matrices
    slow_step_seconds: float = 1.0  # a backend whose step takes longer is not timed at longer contexts

    def __post_init__(self) -> None:
        for backend in self.backends:
            check_choice("compare.backends", backend, COMPARABLE)
        for context in self.contexts:
            check_range("compare.contexts", context, 1)
        check_range("compare.other_seeds", self.other_seeds, 1)
        check_positive("compare.parity_gib", self.parity_gib)
        check_positive("compare.slow_step_seconds", self.slow_step_seconds)


@dataclass(kw_only=True)
class CompareConfig(TrainConfig):
    compare: ChecksConfig
    runs: list[str] = field(default_factory=list)  # finished runs to overlay, in place of training

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume is not None or self.init_from is not None:
            raise UserError("compare trains from new weights: it takes neither resume nor init_from")
