"""From Hydra overrides to checked configs.

This uses Hydra's compose API rather than `@hydra.main`, which writes into the output folder before a config has been
checked, and does not start on Python 3.14.
"""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, is_dataclass
from functools import reduce
from importlib.resources import files
from typing import Any, cast

import hydra
import torch
import yaml  # type: ignore[import-untyped]
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashgpt.config.bench import BenchConfig
from flashgpt.config.schema import CompareConfig, TrainConfig
from flashgpt.errors import UserError

CONF_PACKAGE = "flashgpt.conf"
GROUPS = ("attention", "model", "data", "optimizer", "device", "experiment")
SCHEMAS = {"train": TrainConfig, "compare": CompareConfig, "bench": BenchConfig}

# Hydra's grammar rejects accents and gives commas, brackets and `${` a meaning, so these values bypass it.
TEXT_KEYS = ("data.path", "data.pattern", "out_dir", "sample.prompt", "wandb.group", "wandb.name", "cases", "redraw")
QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def compose(command: str, overrides: Sequence[str] = ()) -> TrainConfig:
    """The checked config of one job of `command`."""
    schema = SCHEMAS[command]
    for override in overrides:
        _check_key(override, schema)
    texts = dict(filter(None, map(_as_text, overrides)))
    for_hydra = [override for override in overrides if not _as_text(override)]
    if torch.cuda.is_available() and not any(override.startswith("device=") for override in overrides):
        for_hydra.append("device=cuda")

    ConfigStore.instance().store(name=f"{command}_schema", node=schema)
    package = f"{CONF_PACKAGE}.bench" if command == "bench" else CONF_PACKAGE
    try:
        with hydra.initialize_config_module(package, version_base="1.3"):
            config = cast(TrainConfig, OmegaConf.to_object(hydra.compose(command, for_hydra)))
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise UserError(_explain(error)) from error

    for key, text in texts.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, text)
    return config


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of `--multirun`: every combination of the swept values."""
    return [list(job) for job in itertools.product(*map(_swept_values, overrides))]


def group_options(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files(CONF_PACKAGE) / group).iterdir())


def to_yaml(config: TrainConfig | BenchConfig) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def _as_text(override: str) -> tuple[str, str] | None:
    """The key and value of an override that is taken as typed. Hydra's inner quotes are accepted too."""
    key, _, value = override.partition("=")
    key = key.lstrip("+")
    if key not in TEXT_KEYS or value == "null":
        return None
    return key, value[1:-1] if QUOTED.fullmatch(value) else value


def _swept_values(override: str) -> list[str]:
    key, _, value = override.partition("=")
    if _as_text(override) and not QUOTED.search(value):
        return [f"{key}={text}" for text in value.split(",")]
    parsed = _parse(override)
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise UserError(f"{override!r} is not a list of values: write a,b,c or range(a,b)")
    return [f"{key}={choice}" for choice in parsed.sweep_string_iterator()]


def _parse(override: str) -> Any:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise UserError(f"cannot read {override!r}: put a value with special characters in inner quotes") from error


def _check_key(override: str, schema: type) -> None:
    """Hydra alone would drop `+typo=1` in silence, and takes many lines to refuse the other mistakes."""
    key, equals, value = override.partition("=")
    key = key.lstrip("+")
    if not equals:
        raise UserError(f"expected KEY=VALUE, not {override!r}")
    known = [*GROUPS, *_keys(schema)]
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        close = [name for name in known if name.endswith(f".{key}")] or close
        raise UserError(f"unknown key {key!r}: " + (f"did you mean {close[0]}?" if close else "--help lists the keys"))
    if _as_text(override):
        return
    if _parse(override).is_sweep_override():
        raise UserError(f"{override} has several values: sweep them with `train -m`, or write a list as [a,b]")
    if key in GROUPS and value not in group_options(key):
        raise UserError(f"{key} must be one of {', '.join(group_options(key))}, not {value!r}")


def _keys(schema: Any) -> Iterator[str]:
    for field in fields(schema):
        if is_dataclass(field.type):
            yield from (f"{field.name}.{key}" for key in _keys(field.type))
        else:
            yield field.name


def _explain(error: BaseException) -> str:
    """The first lines of Hydra's message, which names the override, and of its cause, which names the fault."""
    causes = [error, error.__cause__] if isinstance(error, HydraException) else [error]
    return ": ".join(str(cause).splitlines()[0] for cause in causes if cause)
