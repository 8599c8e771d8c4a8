"""From Hydra overrides to checked configs.

This uses Hydra's compose API rather than `@hydra.main`, which writes into the output folder before a config has been
checked, and does not start on Python 3.14.
"""

import difflib
import itertools
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, cast

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashgpt.config.bench import BenchConfig
from flashgpt.config.inherit import from_checkpoint, from_weights
from flashgpt.config.schema import CompareConfig, EvalConfig, ExportConfig, SampleConfig, TrainConfig
from flashgpt.config.values import Values, build, flatten, keys_of
from flashgpt.errors import UserError

CONF_PACKAGE = "flashgpt.conf"
GROUPS = ("attention", "model", "data", "optimizer", "device", "experiment")
SCHEMAS: dict[str, type] = {
    "train": TrainConfig,
    "compare": CompareConfig,
    "bench": BenchConfig,
    "sample": SampleConfig,
    "eval": EvalConfig,
    "export": ExportConfig,
}

# Hydra's grammar rejects accents and gives commas, brackets and `${` a meaning, so these values bypass it.
TEXT_KEYS = (
    *(f"data.{name}" for name in ("path", "pattern", "column", "url", "sha256", "tokenizer")),
    *("data.validation_path", "data.cache_dir", "out_dir", "resume", "init_from", "run", "prompt_file"),
    *("prompt", "sample.prompt", "wandb.group", "wandb.name", "cases", "redraw"),
)
QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def compose(command: str, overrides: Sequence[str] = ()) -> Any:
    """The checked config of one job of `command`, an instance of its class in `SCHEMAS`."""
    for override in overrides:
        _check_key(override, command)
    values = _compose_values(command, overrides)
    if command == "train" and values["resume"] is not None:
        values = from_checkpoint(values, _asked_keys(overrides, values))
    elif command == "train" and values["init_from"] is not None:
        values = _compose_values(command, _with_default(overrides, "experiment=finetune"))
        values = from_weights(values, _asked_keys(overrides, values))
    return build(SCHEMAS[command], values)


def groups_of(command: str) -> Sequence[str]:
    """The presets that `command` takes."""
    schema = SCHEMAS[command]
    if issubclass(schema, TrainConfig):
        return GROUPS
    return ("attention",) if "attention.backend" in keys_of(schema) else ()


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of `--multirun`: every combination of the swept values."""
    return [list(job) for job in itertools.product(*map(_swept_values, overrides))]


def group_options(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files(CONF_PACKAGE) / group).iterdir())


def _compose_values(command: str, overrides: Sequence[str]) -> Values:
    if torch.cuda.is_available():
        overrides = _with_default(overrides, "device=cuda")
    typed = dict(filter(None, map(_as_text, overrides)))
    for_hydra = [override for override in overrides if not _as_text(override)]
    if "device" not in groups_of(command):  # Hydra would take the key for the preset of the same name
        typed |= {key: override.partition("=")[2] for override in overrides if (key := _key_of(override)) == "device"}
        for_hydra = [override for override in for_hydra if _key_of(override) != "device"]

    ConfigStore.instance().store(name=f"{command}_schema", node=SCHEMAS[command])
    package = f"{CONF_PACKAGE}.bench" if command == "bench" else CONF_PACKAGE
    try:
        with hydra.initialize_config_module(package, version_base="1.3"):
            composed = OmegaConf.to_container(hydra.compose(command, for_hydra), resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error
    return flatten(cast(Values, composed)) | typed


def _asked_keys(overrides: Sequence[str], values: Values) -> set[str]:
    """The keys that the command line sets: by name, through their section's preset, or through an experiment."""
    named = {_key_of(override) for override in overrides}
    asked = {key for key in values if key in named or key.partition(".")[0] in named}
    if "experiment" in named:
        plain = _compose_values("train", [override for override in overrides if _key_of(override) != "experiment"])
        asked |= {key for key in values if values[key] != plain[key]}
    return asked


def _with_default(overrides: Sequence[str], default: str) -> list[str]:
    return list(overrides) if _key_of(default) in map(_key_of, overrides) else [*overrides, default]


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _as_text(override: str) -> tuple[str, str] | None:
    """The key and value of an override that is taken as typed. Hydra's inner quotes are accepted too."""
    key, value = _key_of(override), override.partition("=")[2]
    if key == "prompt":  # it is never swept, so its quotes can only be part of the text
        return key, value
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


def _check_key(override: str, command: str) -> None:
    """Hydra alone would drop `+typo=1` in silence, and takes many lines to refuse the other mistakes."""
    key, equals, value = override.partition("=")
    key = key.lstrip("+")
    if not equals:
        raise UserError(f"expected KEY=VALUE, not {override!r}")
    known = [*groups_of(command), *keys_of(SCHEMAS[command])]
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        close = [name for name in known if name.endswith(f".{key}") or key.endswith(f".{name}")] or close
        raise UserError(f"unknown key {key!r}: " + (f"did you mean {close[0]}?" if close else "--help lists the keys"))
    if _as_text(override):
        return
    if _parse(override).is_sweep_override():
        raise UserError(f"{override} has several values: sweep them with `train -m`, or write a list as [a,b]")
    if key in groups_of(command) and value not in group_options(key):
        raise UserError(f"{key} must be one of {', '.join(group_options(key))}, not {value!r}")


def _explain(error: BaseException) -> str:
    """The first lines of Hydra's message, which names the override, and of its cause, which names the fault."""
    causes = [error, error.__cause__] if isinstance(error, HydraException) else [error]
    return ": ".join(str(cause).splitlines()[0] for cause in causes if cause)
