"""What a run measured, and the figures that follow from it."""

import json
import statistics
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from flashgpt.atomic import write_atomically
from flashgpt.bench.case import OURS
from flashgpt.errors import UserError
from flashgpt.outputs import REPORT_FILE, to_json


class Status(StrEnum):
    OK = "ok"
    UNSUPPORTED = "unsupported"
    WRONG = "wrong"
    FAILED = "failed"


@dataclass
class Result:
    """Of one implementation on one case."""

    status: str = Status.OK
    reason: str = ""
    kernel: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    prepare_seconds: float = 0.0  # compiling and checking, while the other workers do the same
    passes: dict[str, dict[str, float]] = field(default_factory=dict)  # the figures of each


@dataclass
class Samples:
    gpu_ms: list[float] = field(default_factory=list)
    wall_ms: list[float] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)


def summarize(turns: list[Samples], work: float, peak_bytes: int) -> dict[str, float]:
    """`ms` is the time that is compared: the GPU's or, with no GPU, the wall's."""
    compared = [turn.gpu_ms or turn.wall_ms for turn in turns]
    ms = statistics.median(sample for samples in compared for sample in samples)
    by_turn = [statistics.median(samples) for samples in compared]
    figures = {
        "ms": ms,
        "spread": (max(by_turn) - min(by_turn)) / ms,
        "samples": sum(map(len, compared)),
        "rate": work / ms / 1e9,
        "peak_mib": peak_bytes / 2**20,
    }
    if host_ms := [sample for turn in turns for sample in turn.host_ms]:
        figures["wall_ms"] = statistics.median(sample for turn in turns for sample in turn.wall_ms)
        figures["host_us"] = 1e3 * statistics.median(host_ms)
    return figures


@dataclass
class Row:
    """One case."""

    name: str
    operator: str
    shape: list[int]
    options: dict[str, Any]
    rate_unit: str
    work: dict[str, float]  # FLOPs or bytes, by pass
    results: dict[str, Result]

    @property
    def group(self) -> str:
        return self.name.split()[0]

    def figure(self, implementation: str, pass_name: str, key: str = "ms") -> float | None:
        return self.results.get(implementation, Result()).passes.get(pass_name, {}).get(key)

    def ratio(self, pass_name: str, key: str = "ms", among: Collection[str] | None = None) -> float | None:
        """The best peer's cost over ours: above 1, we are ahead."""
        key = "ms" if key == "rate" else key  # a rate is no cost
        ours = self.figure(OURS, pass_name, key)
        peers = [name for name in self.results if name != OURS and (among is None or name in among)]
        costs = [cost for name in peers if (cost := self.figure(name, pass_name, key))]
        return min(costs) / ours if ours and costs else None


@dataclass
class Report:
    device: str
    is_gpu: bool
    versions: dict[str, str]
    planned: int  # how many cases a whole run has
    rows: list[Row] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # of each stage

    @property
    def passed(self) -> bool:
        """Whether flashgpt ran every case, and rightly. A peer's faults are only listed."""
        return all(row.results[OURS].status == Status.OK for row in self.rows)

    @property
    def setting(self) -> str:
        return ", ".join([self.device, *(f"{name} {version}" for name, version in self.versions.items())])

    def save(self, folder: Path) -> None:
        write_atomically(folder / REPORT_FILE, to_json(asdict(self), indent=1))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            saved = json.loads((folder / REPORT_FILE).read_text(encoding="utf-8"))
            for row in saved["rows"]:
                row["results"] = {name: Result(**result) for name, result in row["results"].items()}
            return cls(**saved | {"rows": [Row(**row) for row in saved["rows"]]})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"'{folder}' holds no {REPORT_FILE} of flashgpt bench") from error
