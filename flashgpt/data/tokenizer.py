"""Text to tokens and back."""

from collections.abc import Iterable

import numpy as np


class ByteTokenizer:
    """A token is one byte of UTF-8."""

    vocab_size = 256
    end_of_document = 0xFF  # a byte that UTF-8 never uses

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), dtype=np.uint8)

    def decode(self, tokens: Iterable[int]) -> str:
        return bytes(tokens).decode(errors="replace")
