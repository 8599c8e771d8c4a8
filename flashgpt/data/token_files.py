"""nanoGPT's `.bin` files: 16-bit tokens and nothing else, with `meta.pkl` beside them if they are characters."""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from flashgpt.data.cache import Cache
from flashgpt.data.files import hash_files
from flashgpt.data.tokenizers import CharacterTokenizer, Tokenizer
from flashgpt.data.tokens import Chunk, TokenStream
from flashgpt.errors import UserError
from flashgpt.terminal import progress_bar

TRAIN_FILE, VALIDATION_FILE, ALPHABET_FILE = "train.bin", "val.bin", "meta.pkl"
DTYPE = np.dtype("<u2")
CHUNK_TOKENS = 2**20


class TokenFiles:
    """Some files, read as one sequence of tokens."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.lengths = {}
        for path in paths:
            self.lengths[path], odd = divmod(path.stat().st_size, DTYPE.itemsize)
            if odd:
                raise UserError(f"'{path}' has an odd number of bytes, so it is not a file of 16-bit tokens")
        self.sha256 = hashlib.sha256("".join(hash_files(paths)).encode()).hexdigest()

    def __len__(self) -> int:
        return sum(self.lengths.values())

    def stream(self, span: range, tokenizer: Tokenizer, cache: Cache) -> TokenStream:
        key = [self.sha256, span.start, span.stop]
        return TokenStream.cached(cache, key, tokenizer, lambda: self._chunks(span, tokenizer))

    def _chunks(self, span: range, tokenizer: Tokenizer) -> Iterator[Chunk]:
        offset = 0
        with progress_bar("reading tokens", len(span)) as advance:
            for path, length in self.lengths.items():
                stop = min(length, span.stop - offset)
                for start in range(max(0, span.start - offset), stop, CHUNK_TOKENS):
                    tokens = np.fromfile(path, DTYPE, min(CHUNK_TOKENS, stop - start), offset=start * DTYPE.itemsize)
                    if int(tokens.max()) >= tokenizer.vocab_size:
                        raise UserError(
                            f"'{path}' holds the token {tokens.max()}, and the tokenizer has only "
                            f"{tokenizer.vocab_size}: it was made by another, or its tokens are not 16 bits wide"
                        )
                    yield Chunk(tokens, np.flatnonzero(tokens == tokenizer.separator))
                    advance(len(tokens))
                offset += length


def tokenizer_beside(path: Path) -> CharacterTokenizer | None:
    """The characters that nanoGPT saved with the token file `path`, if it did."""
    meta = path.with_name(ALPHABET_FILE)
    if not meta.is_file():
        return None
    try:
        with meta.open("rb") as file:
            characters = _PlainUnpickler(file).load()["itos"]
        codes = [ord(characters[token]) for token in range(len(characters))]  # raises unless each is one character
        return CharacterTokenizer("".join(map(chr, codes)))
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"'{meta}' is not nanoGPT's table of characters: {error}") from error


class _PlainUnpickler(pickle.Unpickler):
    """Reads dicts, numbers and strings. Only a class or a function could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")
