"""A report's pictures."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from flashgpt.bench.case import OURS
from flashgpt.bench.results import Report, Row
from flashgpt.bench.tables import format_ratio, time_name
from flashgpt.plotting import AMBER, BLUE, GREEN, GREY, INK, MUTED, ORANGE, PINK, picture

PICTURE_FILES = ("speed.png", "throughput.png", "memory.png")
LABELS = {
    "fa4": "FlashAttention-4",
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2 in PyTorch",
    "flex": "FlexAttention",
    "efficient": "memory-efficient SDPA",
    "default": "flashgpt, not deterministic",
}
COLORS = {OURS: BLUE, "fa4": ORANGE, "cudnn": GREEN, "fa2": AMBER, "flex": PINK, "naive": AMBER, "sdpa": PINK}
COLORS |= {"default": INK, "copy": INK}


def draw_all(report: Report, folder: Path) -> None:
    """The pictures are of the first operator that was timed, so that they have one unit."""
    timed = [row for row in report.rows if any(result.passes for result in row.results.values())]
    if not (rows := [row for row in timed if row.operator == timed[0].operator]):
        return
    speed, throughput, memory = (folder / name for name in PICTURE_FILES)
    _draw_bars(report, [row for row in rows if row.group == rows[0].group], speed)
    _draw_dots(report, rows, throughput, "rate", f"{rows[0].rate_unit}, from {time_name(report)}")
    _draw_dots(report, rows, memory, "peak_mib", "peak MiB beyond the inputs")


def _draw_bars(report: Report, rows: list[Row], path: Path) -> None:
    names, passes = _implementations(rows), _passes(rows)
    width, places = 0.84 / len(names), np.arange(len(rows))
    with picture(path, 13, 1 + 2.9 * len(passes)) as figure:
        for axes, pass_name in zip(figure.subplots(len(passes), squeeze=False)[:, 0], passes, strict=True):
            rates = np.array([_figures(rows, name, pass_name, "rate") for name in names])
            for index, name in enumerate(names):
                axes.bar(places + (index - (len(names) - 1) / 2) * width, rates[index], width, **_look(name))
            for place, row, top in zip(places, rows, np.nan_to_num(rates).max(0), strict=True):
                ratio = format_ratio(row.ratio(pass_name))
                axes.annotate(ratio, (place, top), (0, 3), textcoords="offset points", ha="center", weight="bold")
            axes.set_xticks(places, [_stacked_name(row) for row in rows], size=8)
            axes.set(title=f"{rows[0].group}, {pass_name}".capitalize(), ylabel=rows[0].rate_unit)
            axes.margins(x=0.01, y=0.1)
            axes.grid(False, axis="x")
        _caption(figure, axes, report)


def _draw_dots(report: Report, rows: list[Row], path: Path, key: str, label: str) -> None:
    passes, places = _passes(rows), np.arange(len(rows))
    with picture(path, 13, 2 + 0.24 * len(rows)) as figure:
        panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
        for axes, pass_name in zip(panels, passes, strict=True):
            for name in _implementations(rows):
                size, layer = (60, 2) if name == OURS else (22, 3)  # a peer's dot shows inside ours
                axes.scatter(_figures(rows, name, pass_name, key), places, size, zorder=layer, **_look(name))
            ratios = axes.secondary_yaxis("right")
            ratios.set_ticks(places, [format_ratio(row.ratio(pass_name, key)) for row in rows])
            ratios.tick_params(length=0, labelcolor=INK)
            axes.set(title=pass_name.capitalize(), xlabel=label)
            if key == "rate":
                axes.set_xlim(left=0)
            else:
                axes.set_xscale("log")
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
                axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axes.xaxis.set_minor_formatter(NullFormatter())
        panels[0].set_yticks(places, [row.name for row in rows])
        panels[0].set_ylim(len(rows) - 0.4, -0.6)
        _caption(figure, axes, report)


def _caption(figure: Figure, axes: Axes, report: Report) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper left", ncols=7, columnspacing=1.2)
    text = f"{report.setting}. Ratios are to the best peer: above 1, {OURS} is ahead."
    figure.supxlabel(text, x=0.01, ha="left", size=8.5, color=MUTED, parse_math=False, wrap=True)


def _stacked_name(row: Row) -> str:
    """A word a line, without the group, and with a shape broken after its heads."""
    return re.sub(r"(\d+x\d+x)(?=\d)", "\\1\n", "\n".join(row.name.split()[1:]))


def _look(name: str) -> dict[str, Any]:
    return {"color": COLORS.get(name, GREY), "label": LABELS.get(name, name)}


def _figures(rows: list[Row], implementation: str, pass_name: str, key: str) -> list[float]:
    return [row.figure(implementation, pass_name, key) or math.nan for row in rows]


def _implementations(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name, result in row.results.items() if result.passes))


def _passes(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.work))
