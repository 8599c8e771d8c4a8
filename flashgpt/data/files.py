"""Finding the files that a path names, and telling them apart by their content."""

import hashlib
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from flashgpt.errors import UserError
from flashgpt.terminal import progress_bar

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet", ".bin": "tokens"}


def format_of(path: Path, named: str) -> str:
    return FORMATS.get(path.suffix.lower(), "text") if named == "auto" else named


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def find_files(key: str, text: str, pattern: str) -> list[Path]:
    """The files of the config's `key`, whose value `text` is a file, a glob, or a folder to search with `pattern`."""
    path = Path(text).expanduser()
    # An empty path, as an unset shell variable gives, would mean the working directory.
    if not text or not (path.exists() or set("*?[") & set(text)):
        raise UserError(f"{key} '{text}' does not exist")
    if path.is_file():
        return [path]
    if path.is_dir():
        if not pattern or Path(pattern).is_absolute():
            raise UserError(f"data.pattern must be relative to {key}, such as '**/*.txt', not '{pattern}'")
        root, nothing = path, f"{key} '{text}' has no files that match data.pattern '{pattern}'"
    elif path.exists():
        raise UserError(f"{key} '{text}' is not a regular file, so it could not be read twice: save it to one")
    else:  # the part that exists is no pattern, whatever characters it has
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern, nothing = str(path.relative_to(root)), f"{key} '{text}' matches no files"
    try:
        matches = root.glob(f"{pattern}/*" if Path(pattern).name == "**" else pattern)
        files = sorted(match for match in matches if match.is_file() and not _is_hidden(match, root))
    except ValueError as error:
        raise UserError(f"{key} '{text}': {error}") from error
    if not files:
        raise UserError(nothing)
    return files


def hash_files(paths: Iterable[Path]) -> list[str]:
    sizes = {path: path.stat().st_size for path in paths}
    digests = []
    with progress_bar("checking files", sum(sizes.values())) as advance:
        for path, size in sizes.items():
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
            advance(size)
    return digests


def _is_hidden(path: Path, root: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(root).parts)
