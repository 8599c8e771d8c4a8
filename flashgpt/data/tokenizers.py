"""Text to tokens and back. A tokenizer is a dataclass of plain values, so that a checkpoint can hold it as JSON."""

import codecs
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from flashgpt.errors import UserError

CODE_POINTS = sys.maxunicode + 1
ANCHOR = "a"  # a word that every tokenizer can spell


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    continues: bool = False  # whether text of the same document comes before it


@dataclass(frozen=True)
class Tokenizer(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @property
    def separator(self) -> int:
        """The token between documents."""
        return self.vocab_size - 1

    @abstractmethod
    def encode(self, text: str) -> np.ndarray: ...

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        return [self.encode(piece.text) for piece in pieces]

    @abstractmethod
    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to the tokens `after`, as soon as each character is whole."""

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "Tokenizer":
        classes: dict[str, Any] = {subclass.kind: subclass for subclass in Tokenizer.__subclasses__()}
        return classes[saved["kind"]](**{name: value for name, value in saved.items() if name != "kind"})


@dataclass(frozen=True)
class ByteTokenizer(Tokenizer):
    """A token is one byte of UTF-8, which never uses the last one."""

    kind = "bytes"

    @property
    def vocab_size(self) -> int:
        return 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), dtype=np.uint8)

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", errors="replace")


@dataclass(frozen=True)
class CharacterTokenizer(Tokenizer):
    """A token is a character's place in `alphabet`. The separator follows the last."""

    kind = "characters"
    alphabet: str

    @property
    def vocab_size(self) -> int:
        return len(self.alphabet) + 1

    @cached_property
    def _token_of_code(self) -> np.ndarray:
        table = np.full(CODE_POINTS, -1, dtype=np.int32)
        table[code_points(self.alphabet)] = np.arange(len(self.alphabet))
        return table

    def encode(self, text: str) -> np.ndarray:
        tokens = self._token_of_code[code_points(text)]
        if (tokens < 0).any():
            unknown = text[tokens.argmin()]
            raise UserError(f"this model cannot read {unknown!r}: the character was not in its training text")
        return tokens

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        return (self.alphabet[token] for token in tokens)


@dataclass(frozen=True)
class HuggingFaceTokenizer(Tokenizer):
    kind = "huggingface"
    definition: str = field(repr=False)  # the text of its tokenizer.json
    settings: dict[str, Any]  # for `transformers`: the special tokens' roles, `eos_token` among them, and chat template

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def separator(self) -> int:
        return self.backend.get_vocab()[self.settings["eos_token"]]

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before every text, such as Llama's `<s>`."""
        encoding = self.backend.encode(ANCHOR)
        of_the_text = (index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None)
        return encoding.ids[: next(of_the_text, 0)]

    @cached_property
    def _anchor_length(self) -> int:
        return len(self.backend.encode(ANCHOR, add_special_tokens=False))

    def encode(self, text: str) -> np.ndarray:
        return self.encode_pieces([Piece(text)])[0]

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        # Many tokenizers treat the start of a text specially. A word in front, dropped afterwards, hides the cut.
        anchored = [piece.continues and piece.text[:1].isspace() for piece in pieces]
        texts = [ANCHOR + piece.text if anchor else piece.text for piece, anchor in zip(pieces, anchored, strict=True)]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        arrays = []
        for piece, anchor, encoding in zip(pieces, anchored, encodings, strict=True):
            tokens = encoding.ids[self._anchor_length :] if anchor else encoding.ids
            arrays.append(np.array(tokens if piece.continues else self._opening + tokens, np.int32))
        return arrays

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        stream = DecodeStream(skip_special_tokens=False)
        for token in after:
            stream.step(self.backend, token)
        return (stream.step(self.backend, token) or "" for token in tokens)


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
