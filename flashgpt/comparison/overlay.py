"""`flashgpt compare runs=[...]`: the losses of finished runs, side by side."""

import statistics
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from typing import Any

from flashgpt.comparison.charts import finish_gaps, plot_gaps
from flashgpt.comparison.curves import gaps
from flashgpt.comparison.page import Page, Section
from flashgpt.outputs import LOSS_PICTURE
from flashgpt.plotting import PALETTE, picture
from flashgpt.table import Table
from flashgpt.training.history import History

LABEL_LENGTH = 30


def overlay(histories: dict[str, History], folder: Path) -> tuple[Page, dict[str, Any]]:
    """The page and the JSON report. Nothing is judged: the runs may differ in anything."""
    first = next(iter(histories.values()))
    path = folder / LOSS_PICTURE
    rows = []
    with picture(path, 11, 4) as figure:
        loss_axes, gap_axes = figure.subplots(1, 2)
        for (name, history), color in zip(histories.items(), cycle(PALETTE), strict=False):
            history.draw(loss_axes, color, _label(name))
            shared_start = max(history.first_step, first.first_step)
            distances = [] if history is first else gaps(history.since(shared_start), first.since(shared_start))
            if distances:
                plot_gaps(gap_axes, distances, color, _label(name), shared_start)
            rows.append(_row(name, history, distances))
        loss_axes.set_title("Training loss, and validation loss as dots")
        loss_axes.legend()
        finish_gaps(gap_axes, "the first run")

    note = "A gap is the distance to the first run's loss, over the steps that both have."
    table = Table("Runs", ["run", "steps", "last loss", "val loss", "mean gap", "largest gap"], rows, note)
    page = Page(f"{len(histories)} runs, overlaid", None, [], [Section("Loss curves", path, [table])], {})
    return page, {"runs": {name: asdict(history) for name, history in histories.items()}}


def _row(name: str, history: History, distances: list[float]) -> list[str]:
    val_loss = f"{history.val_losses[max(history.val_losses)]:.4f}" if history.val_losses else ""
    spread = [f"{statistics.fmean(distances):.1e}", f"{max(distances):.1e}"] if distances else ["", ""]
    return [name, str(len(history.losses)), f"{history.losses[-1]:.4f}", val_loss, *spread]


def _label(name: str) -> str:
    """The end of a path. Matplotlib would read `$` as mathematics, and hide a label that starts with `_`."""
    shown = name if len(name) <= LABEL_LENGTH else f"…{name[-LABEL_LENGTH:]}"
    return " " + shown.replace("$", r"\$")
