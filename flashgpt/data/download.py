"""A corpus at a URL, fetched once into the cache."""

import shutil
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

from flashgpt.data.cache import Cache
from flashgpt.data.files import hash_files
from flashgpt.errors import UserError

TIMEOUT_SECONDS = 30


def download(url: str, sha256: str, cache: Cache) -> Path:
    name = "file" + PurePosixPath(urlsplit(url).path).suffix  # the ending says what format it is

    def fetch(folder: Path) -> dict[str, str]:
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response, (folder / name).open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(f"cannot download {url} ({error}): with a copy of the file, pass data.path=FILE") from error
        if (found := hash_files([folder / name])[0]) != sha256:
            raise UserError(f"{url} is not the expected file: its SHA-256 is {found}, and data.sha256 is {sha256}")
        return {}

    return cache.entry("download", [sha256, name], fetch)[0] / name
