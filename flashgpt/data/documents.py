"""Finding and reading the text to train on. One file is one document."""

import sysconfig
from pathlib import Path

from flashgpt.config.schema import DataConfig
from flashgpt.errors import UserError


def find_files(config: DataConfig) -> list[Path]:
    if config.path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    root = Path(config.path).expanduser()
    # An empty path, as an unset shell variable gives, would mean the working directory.
    if not config.path or not root.exists():
        raise UserError(f"data.path '{config.path}' does not exist")
    if not root.is_dir():
        return [root]
    if not config.pattern or Path(config.pattern).is_absolute():
        raise UserError(f"data.pattern must be relative to data.path, such as '**/*.txt', not '{config.pattern}'")
    files = sorted(path for path in root.glob(config.pattern) if path.is_file() and not _is_hidden(path, root))
    if not files:
        raise UserError(f"data.path '{config.path}' has no files that match data.pattern '{config.pattern}'")
    return files


def read_document(path: Path) -> str:
    """The file's text, without a byte-order mark and with `\\n` for every kind of line end."""
    advice = "save it as UTF-8, or leave it out of a folder with data.pattern"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"'{path}', line {line}, is not UTF-8 text: {advice}") from error
    if "\0" in text:
        raise UserError(f"'{path}' holds NUL bytes, so it is not UTF-8 text: {advice}")
    return text


def _is_hidden(path: Path, root: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(root).parts)
