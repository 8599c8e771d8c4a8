"""The KEY=VALUE words of a command line: which are taken as typed, and which stand for a sweep."""

import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from flashgpt.errors import UserError

# Hydra's grammar rejects accents and gives commas, brackets and `${` a meaning, so these values bypass it.
TEXT_KEYS = {
    *(f"data.{name}" for name in ("path", "validation_path", "cache_dir", "pattern", "column")),
    *(f"data.{name}" for name in ("url", "sha256", "tokenizer")),
    *(f"wandb.{name}" for name in ("project", "entity", "group", "name")),
    *("out_dir", "resume", "init_from", "run", "prompt_file", "sample.prompt", "cases", "redraw"),
}
QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def split_override(word: str) -> tuple[str, str]:
    """The key and the value. Hydra's `+`, which adds a key, is dropped: every key exists already."""
    key, equals, value = word.partition("=")
    if not equals:
        raise UserError(f'expected KEY=VALUE, not {word!r}: a value with spaces needs quotes, as in "KEY=two words"')
    return key.lstrip("+"), value


def as_text(key: str, value: str) -> str | None:
    """The value if it is taken as typed, or None if it is Hydra's to read. Hydra's inner quotes are accepted too."""
    if key == "prompt":  # it is never swept, so its quotes can only be part of the text
        return value
    if key not in TEXT_KEYS or value == "null":
        return None
    return value[1:-1] if QUOTED.fullmatch(value) else value


def is_sweep(key: str, value: str) -> bool:
    return as_text(key, value) is None and _parse(key, value).is_sweep_override()


def expand_sweep(words: Sequence[str]) -> list[list[str]]:
    """The words of each job of `--multirun`: every combination of the swept values."""
    choices = [[f"{key}={one}" for one in _swept_values(key, value)] for key, value in map(split_override, words)]
    if not all(choices):
        raise UserError("the sweep has no jobs")
    return [list(job) for job in itertools.product(*choices)]


def _swept_values(key: str, value: str) -> list[str]:
    if as_text(key, value) is not None and not QUOTED.search(value):
        return value.split(",")
    parsed = _parse(key, value)
    if not parsed.is_sweep_override():
        return [value]
    if not parsed.is_discrete_sweep():
        raise UserError(f"'{key}={value}' is not a list of values: write a,b,c or range(a,b)")
    return list(parsed.sweep_string_iterator())


def _parse(key: str, value: str) -> Override:
    word = f"{key}={value}"
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException as error:
        raise UserError(f"cannot read {word!r}: put a value with special characters in inner quotes") from error
