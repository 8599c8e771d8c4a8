"""A report's pictures. Each panel is drawn by one function, and appears alone and in the overview."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from flashgpt.comparison.report import Report
from flashgpt.comparison.scaling import Outcome, ScalingPoint
from flashgpt.plotting import AMBER, BLUE, GREEN, GREY, INK, MUTED, ORANGE, PINK, picture, plot_by_step
from flashgpt.terminal import format_count

COLORS = {"naive": AMBER, "tiled": GREEN, "triton": BLUE, "sdpa": PINK}
LAYERS = {"naive": 3, "tiled": 4, "sdpa": 5, "triton": 6}  # where lines coincide, which lies on top
MARKER_SIZES = {"naive": 6, "tiled": 8, "sdpa": 6.5, "triton": 4}  # and those beneath still show
DOTS = {"linestyle": "", "marker": "o", "markersize": 3, "markeredgewidth": 0}
ERROR_RANGE = (1e-9, 1e3)

Panel = Callable[[Axes, Report], None]


def draw_overview(report: Report, path: Path) -> None:
    facts, config = report.facts, report.config
    setting = (
        f"{facts.device}, {facts.precision}. A GPT of {format_count(facts.parameters)} parameters, "
        f"trained on batches of {config.train.batch_size} x {config.context} tokens."
    )
    rows: list[Sequence[Panel]] = [(_losses, _gaps, _parity)]
    if report.scaling:
        rows.append((_step_time, _peak_memory))
    heights = [0.65] + [3.7] * len(rows)
    with picture(path, 13, sum(heights)) as figure:
        heading, *bands = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        heading.text(0.01, 0.5, report.verdict, size=16, weight="bold", color=INK if report.passed else ORANGE)
        heading.text(0.01, 0.1, setting, size=10.5, color=MUTED)
        for band, panels in zip(bands, rows, strict=True):
            _draw_row(band, panels, report)


def draw_losses(report: Report, path: Path) -> None:
    with picture(path, 11, 4) as figure:
        _draw_row(figure, (_losses, _gaps), report)


def draw_parity(report: Report, path: Path) -> None:
    with picture(path, 11, 4) as figure:
        _draw_row(figure, (_parity,), report)


def draw_scaling(report: Report, path: Path) -> None:
    with picture(path, 11, 4) as figure:
        _draw_row(figure, (_step_time, _peak_memory), report)


def _draw_row(figure: FigureBase, panels: Sequence[Panel], report: Report) -> None:
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        panel(axes, report)


def _losses(axes: Axes, report: Report) -> None:
    # The curves coincide, so each is drawn thinner than the one beneath it.
    curves = sorted(report.curves, key=lambda curve: LAYERS[curve.backend])
    for curve, width in zip(curves, np.linspace(5, 0.9, len(curves)), strict=True):
        plot_by_step(axes, curve.losses, color=COLORS[curve.backend], linewidth=width, label=curve.kernel)
    axes.set(title="Training loss", ylabel="nats a token")
    axes.legend(loc="upper right")


def _gaps(axes: Axes, report: Report) -> None:
    baseline = report.baseline
    for index, curve in enumerate(report.other_seeds):
        plot_gaps(axes, curve.gaps(baseline), GREY, None if index else "another seed")
    for curve in sorted(report.curves[1:], key=lambda curve: LAYERS[curve.backend]):
        plot_gaps(axes, curve.gaps(baseline), COLORS[curve.backend], curve.backend)
    finish_gaps(axes, baseline.backend)


def plot_gaps(axes: Axes, gaps: Sequence[float], color: str, label: str | None, first_step: int = 1) -> None:
    """Dots, because a gap of exactly zero has no place on a log scale and would tear a line."""
    if label and not any(gaps):
        label += " (identical)"
    shown = [gap if 0 < gap < math.inf else math.nan for gap in gaps]
    plot_by_step(axes, shown, first_step, color=color, label=label, **DOTS)


def finish_gaps(axes: Axes, baseline: str) -> None:
    axes.set(title=f"Distance from {baseline}'s loss", ylabel="nats a token")
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
        _add_headroom(axes, 0.22)
    if axes.lines:  # overlaid runs may have no step in common
        _legend_on_top(axes, columns=2)


def _parity(axes: Axes, report: Report) -> None:
    """A cluster of dots for each check, one a parameter, under the line of their limits."""
    groups = sorted({(check.precision, check.weights) for check in report.parity})
    backends = list(dict.fromkeys(check.backend for check in report.parity))
    spacing = 0.88 / len(backends)
    for check in report.parity:
        group, place = groups.index((check.precision, check.weights)), backends.index(check.backend)
        errors = sorted(check.errors, key=lambda error: (error.limit, error.error))
        across = group - 0.44 + (place + np.linspace(0.12, 0.88, len(errors))) * spacing
        # Zero and NaN have no place on a log scale, so they sit at its ends.
        heights = np.nan_to_num([error.error for error in errors], nan=ERROR_RANGE[1]).clip(*ERROR_RANGE)
        label = None if group else check.backend
        axes.scatter(across, heights, s=9, color=COLORS[check.backend], linewidths=0, label=label)
        is_last = check is report.parity[-1]
        axes.plot(across, [error.limit for error in errors], color=INK, linewidth=1, label="limit" if is_last else None)
    axes.set_xticks(range(len(groups)), [f"{precision}\n{weights}" for precision, weights in groups])
    axes.set(title="Gradient error against float64", ylabel="relative L2 error of each parameter", yscale="log")
    axes.grid(axis="x", visible=False)
    _add_headroom(axes, 0.22)
    _legend_on_top(axes, columns=3)


def _step_time(axes: Axes, report: Report) -> None:
    _against_context(axes, report, "Step time", "ms", lambda point: 1000 * (point.step_seconds or math.nan))


def _peak_memory(axes: Axes, report: Report) -> None:
    largest = max(point.peak_memory_bytes or 0 for point in report.scaling)
    unit, size = ("GiB", 2**30) if largest >= 2**32 else ("MiB", 2**20)
    _against_context(axes, report, "Peak memory", unit, lambda point: (point.peak_memory_bytes or math.nan) / size)


def _against_context(axes: Axes, report: Report, title: str, unit: str, value: Callable[[ScalingPoint], float]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    if all(point.outcome is not Outcome.MEASURED for point in report.scaling):
        axes.set_ylim(1, 10)  # a log axis cannot scale itself to no data
    for backend in dict.fromkeys(point.backend for point in report.scaling):
        points = [point for point in report.scaling if point.backend == backend]
        label = f"{backend} ({Outcome.INTERPRETED})" if points[0].outcome is Outcome.INTERPRETED else backend
        contexts, values = [point.context for point in points], [value(point) for point in points]
        color, layer = COLORS[backend], LAYERS[backend]
        axes.plot(contexts, values, "o-", color=color, label=label, markersize=MARKER_SIZES[backend], zorder=layer)
    _add_headroom(axes, 0.16)
    _label_line_ends(axes, unit)
    _mark_out_of_memory(axes, report.scaling)

    contexts = sorted({point.context for point in report.scaling})
    axes.set_xticks(contexts, [f"{context // 1024}k" if context % 1024 == 0 else str(context) for context in contexts])
    axes.set_xlim(contexts[0] / 1.25, contexts[-1] * 1.2 * (contexts[-1] / contexts[0]) ** 0.13)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(title=title, ylabel=unit, xlabel=f"context length, at {contexts[-1]:,} tokens a step")
    axes.legend(loc="upper left")


def _label_line_ends(axes: Axes, unit: str) -> None:
    """Writes each line's last value beside it, moving labels up where they would collide."""
    ends = []
    for line in axes.lines:
        points = np.asarray(line.get_xydata())
        ends += [(y, x, line.get_color()) for x, y in points[np.isfinite(points[:, 1])][-1:]]
    low, high = axes.get_ylim()
    clearance = (high / low) ** 0.055
    floors: dict[float, float] = {}
    for y, x, color in sorted(ends):
        height = max(y, floors.get(x, 0))
        floors[x] = height * clearance
        text = f"{y:,.0f} {unit}" if y >= 20 else f"{y:.1f} {unit}"
        # Lines rise to the right, so beside one that stops early the free side is the left.
        _write_beside(axes, text, (x, height), color, side=1 if x == max(x for _, x, _ in ends) else -1)


def _mark_out_of_memory(axes: Axes, points: Sequence[ScalingPoint]) -> None:
    """Crosses along the top edge, a row for each backend that has any."""
    failed = [point for point in points if point.outcome is Outcome.OUT_OF_MEMORY]
    frame = axes.get_xaxis_transform()
    for row, backend in enumerate(dict.fromkeys(point.backend for point in failed)):
        contexts = [point.context for point in failed if point.backend == backend]
        height, color = 0.95 - 0.1 * row, COLORS[backend]
        axes.plot(contexts, [height] * len(contexts), "X", markersize=9, color=color, transform=frame)
        _write_beside(axes, "out of\nmemory", (contexts[-1], height), color, xycoords=frame)


def _write_beside(axes: Axes, text: str, point: tuple[float, float], color: Any, side: int = 1, **style: Any) -> None:
    """To the right of `point` or, with `side=-1`, above and to its left."""
    style |= {"color": color, "weight": "bold", "va": "center", "ha": "left" if side > 0 else "right"}
    axes.annotate(text, point, (10, 0) if side > 0 else (-7, 6), textcoords="offset points", linespacing=0.95, **style)


def _legend_on_top(axes: Axes, columns: int) -> None:
    axes.legend(loc="upper left", ncols=columns, markerscale=2.2, handlelength=1, labelspacing=0.3, borderaxespad=0)


def _add_headroom(axes: Axes, share: float) -> None:
    """Room above the data of a log axis, for the legend and marks."""
    low, high = axes.get_ylim()
    axes.set_ylim(low, high * (high / low) ** share)
