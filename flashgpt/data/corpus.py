"""The documents as one stream of tokens, split for training and validation."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from flashgpt.config.schema import DataConfig
from flashgpt.data.documents import find_files, read_document
from flashgpt.data.tokenizer import ByteTokenizer
from flashgpt.errors import UserError
from flashgpt.terminal import format_count


@dataclass(frozen=True)
class CorpusSummary:
    source: str
    documents: int
    train_tokens: int
    validation_tokens: int
    fingerprint: str  # SHA-256 of the tokens: the same text has the same one, wherever and however it is saved

    def __str__(self) -> str:
        return (
            f"{self.source}: {self.documents} document{'s' * (self.documents != 1)}, "
            f"{format_count(self.train_tokens)} tokens to train on, {format_count(self.validation_tokens)} held out, "
            f"fingerprint {self.fingerprint[:12]}"
        )


@dataclass(frozen=True)
class Corpus:
    tokenizer: ByteTokenizer
    train: np.ndarray
    validation: np.ndarray
    summary: CorpusSummary


def load_corpus(config: DataConfig, context: int) -> Corpus:
    """The end of the stream is held out, whatever the seed. Each part must fill at least one window of `context`."""
    source = "Python's standard library" if config.path is None else config.path
    # A second copy of a file could carry validation text into the training part, so copies count once.
    documents = [text for text in dict.fromkeys(map(read_document, find_files(config))) if text.strip()]
    if not documents:
        raise UserError(f"'{source}' is empty: there is no text to train on")

    tokenizer = ByteTokenizer()
    end = np.array([tokenizer.end_of_document], dtype=np.uint8)
    tokens = np.concatenate([part for text in documents for part in (tokenizer.encode(text), end)])
    train, validation = np.split(tokens, [len(tokens) - round(len(tokens) * config.validation_fraction)])
    if min(len(train), len(validation)) <= context:
        needed = math.ceil((context + 1) / min(config.validation_fraction, 1 - config.validation_fraction))
        raise UserError(
            f"'{source}' is too short: it has {len(tokens)} tokens, and model.context={context} "
            f"with data.validation_fraction={config.validation_fraction} needs {needed}"
        )
    fingerprint = hashlib.sha256(tokens.data).hexdigest()
    summary = CorpusSummary(source, len(documents), len(train), len(validation), fingerprint)
    return Corpus(tokenizer, train, validation, summary)
