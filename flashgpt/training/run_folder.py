"""Taking a folder for a run, new or resumed, and keeping other processes out of it."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flashgpt.atomic import remove_partial_folders, write_atomically
from flashgpt.checkpoint import FORMAT_VERSION, Checkpoint, saved_steps
from flashgpt.config.schema import TrainConfig
from flashgpt.config.values import to_yaml
from flashgpt.errors import UserError
from flashgpt.metrics import read_metrics
from flashgpt.outputs import CHECKPOINTS_FOLDER, CONFIG_FILE, METRICS_FILE, RUN_FILE, claim_folder, to_json

LOCK_FILE = ".lock"


@contextmanager
def hold_run_folder(config: TrainConfig, resumed: Checkpoint | None) -> Iterator[Path]:
    """The resumed run's own folder, unless `out_dir` names another. Its metrics end at the step that is resumed."""
    continued = _folder_to_continue(resumed, config.out_dir) if resumed else None
    folder = continued or claim_folder(config, config.attention.backend)
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another process is training in '{folder}'") from error
    with lock:
        if resumed and continued:
            if (last := max(saved_steps(folder))) > resumed.step:
                raise UserError(f"'{folder}' has gone on to step {last}: to branch off earlier, name a new out_dir")
            remove_partial_folders(folder / CHECKPOINTS_FOLDER)
            write_atomically(folder / CONFIG_FILE, to_yaml(config))
        lines = _metrics_until(resumed) if resumed else []
        write_atomically(folder / METRICS_FILE, "".join(f"{to_json(line)}\n" for line in lines))
        yield folder


def record_launch(folder: Path, facts: dict[str, Any]) -> str:
    """Writes run.json. Returns the run's id, which stays the same when it is resumed."""
    path = folder / RUN_FILE
    try:
        run_id = json.loads(path.read_bytes())["id"]
    except (FileNotFoundError, ValueError, KeyError):
        run_id = secrets.token_hex(6)
    write_atomically(path, to_json({"format_version": FORMAT_VERSION, "id": run_id, **facts}, indent=2))
    return run_id


def _folder_to_continue(checkpoint: Checkpoint, out_dir: str | None) -> Path | None:
    origin = checkpoint.run_folder
    if origin is None or out_dir is None:
        return origin
    return origin if Path(out_dir).expanduser().resolve() == origin.resolve() else None


def _metrics_until(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    origin = checkpoint.run_folder
    logged = read_metrics(origin) if origin and (origin / METRICS_FILE).is_file() else []
    lines = {line["step"]: line for line in [checkpoint.metrics, *logged] if line["step"] <= checkpoint.step}
    return [lines[step] for step in sorted(lines)]
