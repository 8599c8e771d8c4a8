"""The losses of finished runs: reading them back, and drawing them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from matplotlib.axes import Axes

from flashgpt.errors import UserError
from flashgpt.outputs import METRICS_FILE
from flashgpt.plotting import plot_by_step


@dataclass(frozen=True)
class History:
    losses: list[float]
    val_losses: dict[int, float]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / METRICS_FILE
        if not path.is_file():
            raise UserError(f"'{folder}' is not a run: it has no {METRICS_FILE}")
        try:
            records = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
            # A run that diverged ends with a loss of null.
            losses = [float(record["loss"]) for record in records if record["loss"] is not None]
            val_losses = {record["step"]: record["val_loss"] for record in records if record.get("val_loss")}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"'{path}' is damaged: every line must be JSON with a step and a loss") from error
        if not losses:
            raise UserError(f"'{path}' records no steps")
        return cls(losses, val_losses)

    def draw(self, axes: Axes, color: str, label: str, val_label: str | None = None) -> None:
        plot_by_step(axes, self.losses, color=color, linewidth=1, alpha=0.55, label=label)
        steps, losses = list(self.val_losses), list(self.val_losses.values())
        axes.plot(steps, losses, "o-", color=color, linewidth=2, label=val_label, zorder=3)
        axes.set_ylabel("loss, nats a token")
