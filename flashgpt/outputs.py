"""The folder that a command writes to, and the files in it."""

import itertools
import json
import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from flashgpt.config.bench import BenchConfig
from flashgpt.config.schema import TrainConfig
from flashgpt.config.values import to_yaml
from flashgpt.errors import UserError

DEFAULT_ROOT = Path("outputs")
CONFIG_FILE = "config.yaml"
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
SAMPLE_FILE = "sample.txt"
TRACE_FILE = "trace.json"
CHECKPOINTS_FOLDER = "checkpoints"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
LOSS_PICTURE = "loss.png"
OVERVIEW_PICTURE = "comparison.png"
PARITY_PICTURE = "parity.png"
SCALING_PICTURE = "scaling.png"
ALL_FILES = (
    CONFIG_FILE,
    RUN_FILE,
    METRICS_FILE,
    SAMPLE_FILE,
    TRACE_FILE,
    CHECKPOINTS_FOLDER,
    REPORT_FILE,
    PAGE_FILE,
    LOSS_PICTURE,
    OVERVIEW_PICTURE,
    PARITY_PICTURE,
    SCALING_PICTURE,
)


def choose_folder(out_dir: str | None, label: str, other_files: Sequence[str] = ()) -> Path:
    """`out_dir` if nothing in it would be overwritten or, with none given, a new folder under outputs/."""
    if out_dir is None:
        return _new_folder(f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}")
    folder = named_folder(out_dir)
    for name in (*ALL_FILES, *other_files):
        if (folder / name).exists():
            advice = "choose another, or resume it" if (folder / CHECKPOINTS_FOLDER).exists() else "choose another"
            raise UserError(f"out_dir '{folder}' already holds {name}, and a run never overwrites: {advice}")
    return folder


def named_folder(out_dir: str) -> Path:
    if not out_dir:  # as an unset shell variable gives
        raise UserError("out_dir is empty: name a folder, or leave the key out")
    folder = Path(out_dir).expanduser()
    if folder.is_file():
        raise UserError(f"out_dir '{folder}' is a file, not a folder")
    return folder


def claim_folder(config: TrainConfig | BenchConfig, label: str, other_files: Sequence[str] = ()) -> Path:
    """Chooses the folder and writes the config into it, exclusively: of two launches at once, only one gets it."""
    folder = choose_folder(config.out_dir, label, other_files)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / CONFIG_FILE).open("x", encoding="utf-8") as file:
        file.write(to_yaml(config))
    return folder


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _new_folder(name: str) -> Path:
    DEFAULT_ROOT.mkdir(exist_ok=True)
    suffixes = itertools.count(2)
    folder = DEFAULT_ROOT / name
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = DEFAULT_ROOT / f"{name}_{next(suffixes)}"
