"""From a config to tokens: to train on, to validate on, or to score."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flashgpt.config.schema import DataConfig, SourceConfig
from flashgpt.data.cache import Cache
from flashgpt.data.download import download
from flashgpt.data.files import find_files, format_of, standard_library
from flashgpt.data.text import Text
from flashgpt.data.token_files import ALPHABET_FILE, TRAIN_FILE, VALIDATION_FILE, TokenFiles, tokenizer_beside
from flashgpt.data.tokenizers import ByteTokenizer, CharacterTokenizer, Tokenizer
from flashgpt.data.tokens import TokenStream
from flashgpt.errors import UserError
from flashgpt.huggingface.tokenizer import load_tokenizer
from flashgpt.terminal import format_count


@dataclass(frozen=True)
class CorpusSummary:
    source: str
    documents: int
    copies: int
    train_tokens: int
    validation_tokens: int
    fingerprint: str  # the same text has the same one, wherever and however it is saved

    def __str__(self) -> str:
        copies = f" ({self.copies} more left out as exact copies)" if self.copies else ""
        return (
            f"{self.source}: {self.documents} document{'s' * (self.documents != 1)}{copies}, "
            f"{format_count(self.train_tokens)} tokens to train on, {format_count(self.validation_tokens)} held out, "
            f"fingerprint {self.fingerprint[:12]}"
        )


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStream
    validation: TokenStream
    summary: CorpusSummary


def load_corpus(config: DataConfig, context: int, tokenizer: Tokenizer | None = None) -> Corpus:
    """Each part must fill at least one window of `context`. A `tokenizer` that is given takes the config's place."""
    cache = Cache.at(config.cache_dir)
    source, files, held_out = _locate(config, cache)
    load = _load_token_files if _are_token_files([*files, *held_out], config) else _load_text
    corpus = load(source, files, held_out, config, tokenizer, cache)
    if not corpus.summary.documents:
        raise UserError(f"'{source}' is empty: there is no text to train on")
    keys = "model.context" if held_out else "model.context or data.validation_fraction"
    parts = (source, "to train on", corpus.train), (config.validation_path or source, "to hold out", corpus.validation)
    for name, purpose, stream in parts:
        if len(stream) <= context:
            raise UserError(
                f"'{name}' is too short: it leaves {len(stream)} tokens {purpose}, and a context of {context} needs "
                f"{context + 1}, so add text, or change {keys}"
            )
    return corpus


def load_for_scoring(config: SourceConfig, tokenizer: Tokenizer) -> tuple[TokenStream, int | None]:
    """All of the tokens, with nothing held out or left out, and the size of their text in bytes if that is known."""
    if config.path is None:
        raise UserError("name the text to score: data.path=FILE_OR_FOLDER")
    cache = Cache.at(config.cache_dir)
    files = find_files("data.path", config.path, config.pattern)
    if _are_token_files(files, config):
        _check_alphabet(files[0], tokenizer)
        token_files = TokenFiles(files)
        stream, text_bytes = token_files.stream(range(len(token_files)), tokenizer, cache), None
    else:
        text = Text.gather(files, [], config, deduplicate=False, cache=cache)
        stream, text_bytes = TokenStream.of_text(text, range(text.size), tokenizer, cache), text.text_bytes
    if len(stream) < 2:
        raise UserError(f"'{config.path}' is empty: there is no text to score")
    return stream, text_bytes


def _locate(config: DataConfig, cache: Cache) -> tuple[str, list[Path], list[Path]]:
    """The corpus's name, its files to train on, and its files to hold out."""
    held_out = []
    if config.validation_path is not None:
        held_out = find_files("data.validation_path", config.validation_path, config.pattern)
    if config.path is not None:
        source, folder = config.path, Path(config.path).expanduser()
        files = find_files("data.path", config.path, config.pattern)
        if folder / TRAIN_FILE in files:  # nanoGPT's layout, in which the text and a script lie beside the tokens
            files = [file for file in files if format_of(file, "auto") == "tokens"]
        held_out = held_out or [file for file in files if file.name == VALIDATION_FILE]
    elif config.url and config.sha256:
        source, files = config.url, [download(config.url, config.sha256, cache)]
    else:
        source, files = "Python's standard library", standard_library()
    kept_apart = {file.resolve() for file in held_out}
    if not (files := [file for file in files if file.resolve() not in kept_apart]):
        raise UserError(f"every file of '{source}' is held out for validation: there is nothing to train on")
    return source, files, held_out


def _are_token_files(files: Sequence[Path], config: SourceConfig) -> bool:
    examples = {format_of(file, config.format) == "tokens": file for file in files}
    if len(examples) > 1:
        raise UserError(f"'{examples[True]}' is tokens and '{examples[False]}' is text: choose with data.pattern")
    return True in examples


def _load_text(
    source: str, files: list[Path], held_out: list[Path], config: DataConfig, tokenizer: Tokenizer | None, cache: Cache
) -> Corpus:
    if tokenizer is None and config.tokenizer != CharacterTokenizer.kind:  # a mistyped name should fail at once
        tokenizer = _named_tokenizer(config.tokenizer or ByteTokenizer.kind)
    text = Text.gather(files, held_out, config, config.deduplicate, cache)
    tokenizer = tokenizer or CharacterTokenizer(text.alphabet(cache))
    train, validation = (
        TokenStream.of_text(text, span, tokenizer, cache) for span in text.split(config.validation_fraction)
    )
    summary = CorpusSummary(source, text.documents, text.copies, len(train), len(validation), text.sha256)
    return Corpus(tokenizer, train, validation, summary)


def _load_token_files(
    source: str, files: list[Path], held_out: list[Path], config: DataConfig, tokenizer: Tokenizer | None, cache: Cache
) -> Corpus:
    if tokenizer is None and config.tokenizer not in (None, CharacterTokenizer.kind):
        tokenizer = _named_tokenizer(str(config.tokenizer))
    if not (tokenizer := tokenizer or tokenizer_beside(files[0])):
        raise UserError(
            f"'{files[0]}' has no {ALPHABET_FILE} beside it, so name the tokenizer that made it: "
            "nanoGPT's is data.tokenizer=openai-community/gpt2"
        )
    _check_alphabet(files[0], tokenizer)
    tokens = TokenFiles([*files, *held_out])
    cut = sum(tokens.lengths[file] for file in files)
    if not held_out:
        cut -= round(cut * config.validation_fraction)
    train, validation = (tokens.stream(span, tokenizer, cache) for span in (range(cut), range(cut, len(tokens))))
    documents = max(len(train.separators) + len(validation.separators), min(len(tokens), 1))
    summary = CorpusSummary(source, documents, 0, len(train), len(validation), tokens.sha256)
    return Corpus(tokenizer, train, validation, summary)


def _check_alphabet(token_file: Path, tokenizer: Tokenizer) -> None:
    if tokenizer_beside(token_file) not in (None, tokenizer):
        raise UserError(f"'{token_file}' was made with the characters of its {ALPHABET_FILE}, not with this tokenizer")


def _named_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == ByteTokenizer.kind else load_tokenizer(name)
