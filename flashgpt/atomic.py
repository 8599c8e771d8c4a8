"""Files and folders that are whole or absent, whenever the process is killed or the disk fills up."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """Yields an empty folder to put files in, which then becomes `destination`. There must be only one writer."""
    partial = _partial(destination)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.iterdir(), partial):
            _flush(path)
        partial.rename(destination)
        _flush(destination.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_atomically(destination: Path, text: str) -> None:
    partial = _partial(destination)
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(destination)


def remove_atomically(folder: Path) -> None:
    shutil.rmtree(folder.rename(_partial(folder)))


def remove_partial_folders(parent: Path) -> None:
    """Frees the space that killed writers have left taken."""
    for partial in parent.glob(f".*{PARTIAL_SUFFIX}"):
        shutil.rmtree(partial, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def _flush(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the bytes that were written before it."""
    if sys.platform == "win32" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
