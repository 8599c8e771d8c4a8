"""Reading a run's metrics.jsonl back."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flashgpt.errors import UserError
from flashgpt.outputs import METRICS_FILE


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The lines, less a last one that a kill or a full disk has cut short."""
    path = run / METRICS_FILE
    if not path.is_file():
        raise UserError(f"'{run}' is not a run: it has no {METRICS_FILE}")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        if not lines[-1].endswith("}"):
            lines.pop()
        return [_parse(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"'{path}' is damaged: every line must be JSON with a step and a loss") from error


def validation_losses(run: Path) -> dict[int, float]:
    return {line["step"]: line["val_loss"] for line in read_metrics(run) if line.get("val_loss") is not None}


def best_step(steps: Iterable[int], val_losses: Mapping[int, float]) -> int | None:
    """The one of `steps` with the lowest validation loss, or None if none has one."""
    return min((step for step in sorted(steps) if step in val_losses), key=val_losses.__getitem__, default=None)


def _parse(line: str) -> dict[str, Any]:
    match json.loads(line):
        case {"step": int(), "loss": int() | float() | None} as record:
            return record
    raise ValueError(line)
