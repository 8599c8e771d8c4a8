"""All documents as one file of UTF-8, with a separator before and after each.

Whatever is decided here, such as which text is held out, is the same for every tokenizer.
"""

import hashlib
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from flashgpt.config.schema import SourceConfig
from flashgpt.data.cache import Cache
from flashgpt.data.documents import Document, read_documents
from flashgpt.data.files import format_of, hash_files
from flashgpt.data.tokenizers import CODE_POINTS, code_points
from flashgpt.terminal import progress_bar

TEXT_FILE = "text"
SEPARATOR = b"\xff"  # a byte that UTF-8 never uses
CONTINUATION_BYTES = {bytes([byte]) for byte in range(0x80, 0xC0)}
BLOCK_BYTES = 2**16
# Where a block may end, best first: with a document, with a word, before a space, with a character.
BLOCK = re.compile(rb".+(?=\xff)|.*\w(?=\s)|.*\S(?=\s)|.+(?=[^\x80-\xbf])", re.DOTALL)


@dataclass(frozen=True)
class Text:
    path: Path
    documents: int
    copies: int  # documents that were left out because they had come before
    held_out_end: int  # where the documents of the validation files, which come first, end
    sha256: str

    @classmethod
    def gather(
        cls, files: Sequence[Path], held_out: Sequence[Path], config: SourceConfig, deduplicate: bool, cache: Cache
    ) -> Self:
        paths = [*held_out, *files]
        formats = [format_of(path, config.format) for path in paths]

        def build(folder: Path) -> dict[str, Any]:
            with (
                progress_bar("reading", sum(path.stat().st_size for path in paths)) as advance,
                (folder / TEXT_FILE).open("wb") as file,
                closing(_Writer(file, deduplicate)) as writer,
            ):
                held_out_end = 0
                for index, (path, file_format) in enumerate(zip(paths, formats, strict=True)):
                    is_held_out = index < len(held_out)
                    writer.add(read_documents(path, file_format, config.column, advance), is_held_out)
                    if is_held_out:
                        held_out_end = file.tell()
            (sha256,) = hash_files([folder / TEXT_FILE])
            return {
                "documents": writer.documents,
                "copies": writer.copies,
                "held_out_end": held_out_end,
                "sha256": sha256,
            }

        key = [hash_files(paths), formats, len(held_out), config.column, deduplicate]
        folder, summary = cache.entry("text", key, build)
        return cls(folder / TEXT_FILE, **summary)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def text_bytes(self) -> int:
        return self.size - self.documents - 1

    def split(self, fraction: float) -> tuple[range, range]:
        """The bytes to train on and those held out: the validation files if there are any, or else the end."""
        if self.held_out_end:  # the separator between the two belongs to both
            return range(self.held_out_end - 1, self.size), range(self.held_out_end)
        cut = self.size - round(self.size * fraction)
        with self.path.open("rb") as file:
            file.seek(cut)
            while file.read(1) in CONTINUATION_BYTES:  # never within a character
                cut += 1
        return range(cut), range(cut, self.size)

    def blocks(self, span: range) -> Iterator[bytes]:
        """The bytes of `span`, cut where tokenizers would cut them too."""
        start = span.start
        with self.path.open("rb") as file:
            while start < span.stop:
                file.seek(start)
                block = file.read(min(BLOCK_BYTES, span.stop - start))
                if start + len(block) < span.stop and (match := BLOCK.match(block)):
                    block = match[0]
                start += len(block)
                yield block

    def alphabet(self, cache: Cache) -> str:
        """Every character that occurs, in order."""

        def build(_: Path) -> dict[str, str]:
            occurs = np.zeros(CODE_POINTS, dtype=bool)
            with progress_bar("finding characters", self.size) as advance:
                for block in self.blocks(range(self.size)):
                    occurs[code_points(block.replace(SEPARATOR, b"").decode())] = True
                    advance(len(block))
            return {"alphabet": "".join(map(chr, occurs.nonzero()[0]))}

        return cache.entry("alphabet", self.sha256, build)[1]["alphabet"]


class _Writer:
    """Appends documents, and takes back those that turn out to be blank or copies."""

    def __init__(self, file: IO[bytes], deduplicate: bool) -> None:
        self.file = file
        self.deduplicate = deduplicate
        self.documents = self.copies = 0
        self.seen = sqlite3.connect("")  # a temporary file: a set in memory would grow with the corpus
        self.seen.execute("create table seen (digest blob primary key, held_out) without rowid")
        file.write(SEPARATOR)

    def add(self, documents: Iterable[Document], held_out: bool) -> None:
        for document in documents:
            start, digest, blank = self.file.tell(), hashlib.sha256(), True
            for part in document:
                self.file.write(part)
                digest.update(part)
                blank = blank and not part.strip()
            if blank or self._is_copy(digest.digest()[:16], held_out):
                self.copies += not blank
                self.file.seek(start)
                self.file.truncate()
            else:
                self.file.write(SEPARATOR)
                self.documents += 1

    def _is_copy(self, digest: bytes, held_out: bool) -> bool:
        """A copy of a validation file's document is never trained on, even where other copies are."""
        if self.seen.execute("insert or ignore into seen values (?, ?)", (digest, held_out)).rowcount:
            return False
        if self.deduplicate:
            return True
        (first_is_held_out,) = self.seen.execute("select held_out from seen where digest = ?", (digest,)).fetchone()
        return bool(first_is_held_out) and not held_out

    def close(self) -> None:
        self.seen.close()
