"""Everything that a comparison measured, and the verdict that follows from it."""

from dataclasses import asdict, dataclass
from typing import Any

from flashgpt.comparison.curves import SEED_FACTOR, Curve
from flashgpt.comparison.parity import ParityCheck
from flashgpt.comparison.scaling import ScalingPoint
from flashgpt.config.compare import CompareConfig
from flashgpt.training.facts import RunFacts


@dataclass(frozen=True)
class Report:
    config: CompareConfig
    facts: RunFacts
    curves: list[Curve]  # one a backend; the first is the baseline
    other_seeds: list[Curve]  # the baseline's backend and batches, from other initial weights
    parity: list[ParityCheck]
    scaling: list[ScalingPoint]
    skipped: dict[str, str]  # the reason, by backend

    @property
    def baseline(self) -> Curve:
        return self.curves[0]

    @property
    def seed_gap(self) -> float:
        return max(curve.mean_gap(self.baseline) for curve in self.other_seeds)

    def follows_baseline(self, curve: Curve) -> bool:
        return curve.mean_gap(self.baseline) <= SEED_FACTOR * self.seed_gap

    @property
    def failures(self) -> list[str]:
        wrong_gradients = [
            f"{check.backend}: the gradient of {check.worst.parameter} is off by {check.worst.error:.1e}, "
            f"over the limit of {check.worst.limit:.1e} ({check.precision}, {check.weights} weights)"
            for check in self.parity
            if not check.passed
        ]
        stray_curves = [
            f"{curve.backend}: its loss is {curve.mean_gap(self.baseline):.1e} from {self.baseline.backend}'s "
            f"on average, where another seed's is {self.seed_gap:.1e}"
            for curve in self.curves
            if not self.follows_baseline(curve)
        ]
        return wrong_gradients + stray_curves

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def verdict(self) -> str:
        if not self.passed:
            return "FAIL: the backends do not all train the same model"
        *others, last = (curve.backend for curve in self.curves)
        if not others:
            return f"PASS: only {last} could train, and its gradients match float64"
        return f"PASS: {', '.join(others)} and {last} train the same model"

    def as_dict(self) -> dict[str, Any]:
        measured = asdict(self)
        for curve, entry in zip(self.curves, measured["curves"], strict=True):
            entry |= {
                "mean_gap": curve.mean_gap(self.baseline),
                "early_gap": curve.early_gap(self.baseline),
                "passed": self.follows_baseline(curve),
            }
        for check, entry in zip(self.parity, measured["parity"], strict=True):
            entry |= {"worst": asdict(check.worst), "passed": check.passed}
        judged = {"passed": self.passed, "verdict": self.verdict, "failures": self.failures, "seed_gap": self.seed_gap}
        return judged | measured
