"""The losses of finished runs: reading them back, and drawing them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from matplotlib.axes import Axes

from flashgpt.errors import UserError
from flashgpt.metrics import read_metrics, validation_losses
from flashgpt.plotting import plot_by_step


@dataclass(frozen=True)
class History:
    losses: list[float]
    val_losses: dict[int, float]
    first_step: int  # later than 1 for a run that began from a checkpoint without its run's metrics

    @classmethod
    def read(cls, folder: Path) -> Self:
        lines = [line for line in read_metrics(folder) if line["loss"] is not None]  # null where a run diverged
        if not lines:
            raise UserError(f"'{folder}' records no steps")
        return cls([line["loss"] for line in lines], validation_losses(folder), lines[0]["step"])

    def since(self, step: int) -> list[float]:
        return self.losses[step - self.first_step :]

    def draw(self, axes: Axes, color: str, label: str, val_label: str | None = None) -> None:
        plot_by_step(axes, self.losses, self.first_step, color=color, linewidth=1, alpha=0.55, label=label)
        steps, losses = list(self.val_losses), list(self.val_losses.values())
        axes.plot(steps, losses, "o-", color=color, linewidth=2, label=val_label, zorder=3)
        axes.set_ylabel("loss, nats a token")
