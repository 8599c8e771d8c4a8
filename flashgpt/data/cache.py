"""Folders that are built once, and found again by what they were built from."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from platformdirs import user_cache_path

from flashgpt.atomic import atomic_folder
from flashgpt.errors import UserError

LAYOUT = 1  # raise it whenever the same input would be cached differently
SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def at(cls, folder: str | None) -> Self:
        return cls(Path(folder).expanduser() if folder else user_cache_path("flashgpt"))

    def entry(self, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
        """The folder for `key`, and the summary that `build` returned when it filled it.

        Of many processes that want the same entry, one builds it and the others wait.
        """
        folder = self.root / f"{kind}-{hashlib.sha256(json.dumps([LAYOUT, key]).encode()).hexdigest()[:32]}"
        if not folder.is_dir():
            try:
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's text
                with FileLock(folder.with_suffix(".lock")):
                    if not folder.is_dir():
                        with atomic_folder(folder) as partial:
                            (partial / SUMMARY_FILE).write_text(json.dumps(build(partial)), encoding="utf-8")
            except OSError as error:
                raise UserError(f"cannot fill the cache '{self.root}' (data.cache_dir moves it): {error}") from error
        return folder, json.loads((folder / SUMMARY_FILE).read_text(encoding="utf-8"))
