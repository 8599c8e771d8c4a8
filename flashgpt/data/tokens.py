"""Streams of tokens on disk, which are mapped into memory and never loaded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from flashgpt.data.cache import Cache
from flashgpt.data.text import SEPARATOR, Text
from flashgpt.data.tokenizers import Piece, Tokenizer
from flashgpt.terminal import progress_bar

BLOCKS_AT_ONCE = 16  # a Hugging Face tokenizer spreads them over the cores


class Chunk(NamedTuple):
    tokens: np.ndarray
    separators: np.ndarray  # the indices in `tokens` at which a document begins


@dataclass(frozen=True)
class TokenStream:
    tokens: np.ndarray
    separators: np.ndarray  # rising indices; the same token may also occur within a document, as in a chat

    @classmethod
    def cached(cls, cache: Cache, key: Any, tokenizer: Tokenizer, chunks: Callable[[], Iterable[Chunk]]) -> Self:
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)

        def build(folder: Path) -> dict[str, Any]:
            count = 0
            with (folder / "tokens").open("wb") as tokens, (folder / "separators").open("wb") as separators:
                for chunk in chunks():
                    tokens.write(chunk.tokens.astype(dtype).data)
                    separators.write((chunk.separators.astype(np.int64) + count).data)
                    count += len(chunk.tokens)
            return {"tokens": count}

        folder, _ = cache.entry("tokens", [key, tokenizer.to_dict()], build)
        return cls(_map(folder / "tokens", dtype), _map(folder / "separators", np.dtype(np.int64)))

    @classmethod
    def of_text(cls, text: Text, span: range, tokenizer: Tokenizer, cache: Cache) -> Self:
        def chunks() -> Iterator[Chunk]:
            blocks = text.blocks(span)
            with progress_bar("tokenizing", len(span)) as advance:
                while batch := list(islice(blocks, BLOCKS_AT_ONCE)):
                    yield _tokenize(batch, tokenizer)
                    advance(sum(map(len, batch)))

        return cls.cached(cache, [text.sha256, span.start, span.stop], tokenizer, chunks)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def has_many_documents(self) -> bool:
        return len(self.separators_within(0, len(self) - 1)) > 0

    def separators_within(self, start: int, stop: int) -> np.ndarray:
        """Those after `start` and before `stop`, counted from `start`."""
        first, last = np.searchsorted(self.separators, [start + 1, stop])
        return self.separators[first:last] - start


def _tokenize(blocks: list[bytes], tokenizer: Tokenizer) -> Chunk:
    # What a block holds before its first separator continues the block before.
    pieces = [Piece(part.decode(), index == 0) for block in blocks for index, part in enumerate(block.split(SEPARATOR))]
    encoded = iter(tokenizer.encode_pieces([piece for piece in pieces if piece.text]))
    separator = np.array([tokenizer.separator], dtype=np.int32)
    parts, separators, count = [], [], 0
    for piece in pieces:
        if not piece.continues:
            separators.append(count)
            parts.append(separator)
            count += 1
        if piece.text:
            parts.append(next(encoded))
            count += len(parts[-1])
    return Chunk(np.concatenate(parts), np.array(separators))


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
