"""A report's figures as tables of text, which the terminal, the page and wandb all show."""

from collections.abc import Callable

from flashgpt.comparison.curves import EARLY_STEPS, SEED_FACTOR, Curve
from flashgpt.comparison.parity import FP32_LIMIT, YARDSTICK_BATCHES, YARDSTICK_FACTOR
from flashgpt.comparison.report import Report
from flashgpt.comparison.scaling import Outcome, ScalingPoint
from flashgpt.hardware import INTERPRETER
from flashgpt.table import Table
from flashgpt.terminal import format_bytes, format_count

PASS, FAIL = "pass", "FAIL"


def parity_table(report: Report) -> Table:
    rows, length = report.parity[0].batch_shape
    note = (
        f"Relative L2 error of each parameter's gradient against naive in float64, on {rows} x {length} tokens. "
        f"The limit is {FP32_LIMIT:.0e} in fp32. In 16 bits each error is the mean over {YARDSTICK_BATCHES} such "
        f"batches, and the limit is {YARDSTICK_FACTOR} times the worse of naive and sdpa."
    )
    cells = [
        [
            check.kernel,
            f"{check.precision}, {check.weights}",
            check.worst.parameter,
            f"{check.worst.error:.1e}",
            f"{check.worst.limit:.1e}",
            PASS if check.passed else FAIL,
        ]
        for check in report.parity
    ]
    return Table("Gradient parity", ["kernel", "weights", "worst parameter", "error", "limit", "result"], cells, note)


def curves_table(report: Report) -> Table:
    baseline = report.baseline
    early = min(EARLY_STEPS, len(baseline.losses))

    def row(name: str, curve: Curve, result: str) -> list[str]:
        gaps = ["", ""]
        if curve is not baseline:
            gaps = [f"{curve.mean_gap(baseline):.1e}", f"{curve.early_gap(baseline):.1e}"]
        return [name, f"{curve.losses[-1]:.4f}", f"{curve.val_loss:.4f}", *gaps, _speed(curve), result]

    rows = [row(baseline.kernel, baseline, "baseline")]
    rows += [row(curve.kernel, curve, PASS if report.follows_baseline(curve) else FAIL) for curve in report.curves[1:]]
    rows += [row("another seed", curve, "") for curve in report.other_seeds]
    note = (
        f"The same weights and batches; another seed changes only the initial weights. A gap is the distance to "
        f"{baseline.backend}'s loss, and the early gap its largest in the first {early} steps. "
        f"A backend passes if its mean gap is at most {SEED_FACTOR} times the farthest seed's."
    )
    columns = ["kernel", "last loss", "val loss", "mean gap", "early gap", "tokens/s", "result"]
    return Table("Loss curves", columns, rows, note)


def scaling_tables(report: Report) -> list[Table]:
    return [
        _scaling_table(report, "Step time", "Forward, backward and the optimizer.", _step_time),
        _scaling_table(report, "Peak memory", "Tensors, with the weights and the optimizer's state.", _peak_memory),
    ]


def _scaling_table(report: Report, title: str, note: str, figure: Callable[[ScalingPoint], str]) -> Table:
    backends = list(dict.fromkeys(point.backend for point in report.scaling))
    rows: dict[int, list[str]] = {}
    for point in report.scaling:
        cell = figure(point) if point.outcome is Outcome.MEASURED else str(point.outcome)
        rows.setdefault(point.context, [f"{point.batch_size} x {point.context}"]).append(cell)
    return Table(title, ["batch x context", *backends], list(rows.values()), note)


def _step_time(point: ScalingPoint) -> str:
    return f"{1000 * (point.step_seconds or 0):.1f} ms"


def _peak_memory(point: ScalingPoint) -> str:
    return format_bytes(point.peak_memory_bytes or 0)


def _speed(curve: Curve) -> str:
    if curve.kernel == INTERPRETER:
        return "not timed"
    return format_count(curve.tokens_per_second) if curve.tokens_per_second else ""
