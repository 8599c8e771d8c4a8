"""From Hydra overrides to checked configs.

This uses Hydra's compose API rather than `@hydra.main`, which writes into the output folder before a config has been
checked, and does not start on Python 3.14.
"""

import difflib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, cast

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashgpt.config.bench import BenchConfig
from flashgpt.config.compare import CompareConfig
from flashgpt.config.inference import EvalConfig, ExportConfig, SampleConfig
from flashgpt.config.inherit import from_checkpoint, from_weights
from flashgpt.config.overrides import as_text, is_sweep, split_override
from flashgpt.config.schema import TrainConfig
from flashgpt.config.values import Values, build, flatten, keys_of
from flashgpt.errors import UserError, first_line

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

Overrides = dict[str, str]  # each key's value as it was typed


def compose(command: str, words: Sequence[str] = ()) -> Any:
    """The checked config of one job of `command`, an instance of its class in `SCHEMAS`."""
    overrides = dict(map(split_override, words))
    for key, value in overrides.items():
        _check_override(command, key, value)
    values = _compose_values(command, overrides)
    if command == "train" and values["resume"] is not None:
        values = from_checkpoint(values, _asked_keys(overrides, values))
    elif command == "train" and values["init_from"] is not None:
        values = _compose_values(command, {"experiment": "finetune"} | overrides)
        values = from_weights(values, _asked_keys(overrides, values))
    return build(SCHEMAS[command], values)


def groups_of(command: str) -> Sequence[str]:
    """The presets that `command` takes."""
    schema = SCHEMAS[command]
    if issubclass(schema, TrainConfig):
        return GROUPS
    return ("attention",) if "attention.backend" in keys_of(schema) else ()


def group_options(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files(CONF_PACKAGE) / group).iterdir())


def _compose_values(command: str, overrides: Overrides) -> Values:
    if torch.cuda.is_available():
        overrides = {"device": "cuda"} | overrides
    typed = {key: text for key, value in overrides.items() if (text := as_text(key, value)) is not None}
    if "device" in overrides and "device" not in groups_of(command):
        typed["device"] = overrides["device"]  # Hydra would take the key for the preset of the same name
    for_hydra = [f"{key}={value}" for key, value in overrides.items() if key not in typed]

    ConfigStore.instance().store(name=f"{command}_schema", node=SCHEMAS[command])
    try:
        with hydra.initialize_config_module(CONF_PACKAGE, version_base="1.3"):
            composed = OmegaConf.to_container(hydra.compose(command, for_hydra), resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error
    return flatten(cast(Values, composed)) | typed


def _asked_keys(overrides: Overrides, values: Values) -> set[str]:
    """The keys that the command line sets: by name, through their section's preset, or through an experiment."""
    asked = {key for key in values if key in overrides or key.partition(".")[0] in overrides}
    if "experiment" in overrides:
        plain = _compose_values("train", {key: value for key, value in overrides.items() if key != "experiment"})
        asked |= {key for key in values if values[key] != plain[key]}
    return asked


def _check_override(command: str, key: str, value: str) -> None:
    """Hydra takes many lines to refuse each of these mistakes."""
    known = [*groups_of(command), *keys_of(SCHEMAS[command])]
    if key not in known:
        raise UserError(f"unknown key {key!r}: {_suggest(key, known)}")
    if is_sweep(key, value):
        raise UserError(f"{key}={value} has several values: sweep them with `train -m`, or write a list as [a,b]")
    if key in groups_of(command) and value not in group_options(key):
        advice = ": for your own text, use data.path" if key == "data" else ""
        raise UserError(f"{key} must be one of {', '.join(group_options(key))}, not {value!r}{advice}")


def _suggest(key: str, known: list[str]) -> str:
    """The same name in other sections, or else the nearest spelling."""
    name = key.rpartition(".")[2]
    namesakes = [other for other in dict.fromkeys(known) if other.rpartition(".")[2] == name]
    close = namesakes or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    return f"did you mean {' or '.join(close)}?" if close else "--help lists the keys"


def _explain(error: BaseException) -> str:
    """The first lines of Hydra's message, which names the override, and of its cause, which names the fault."""
    causes = [error, error.__cause__] if isinstance(error, HydraException) else [error]
    return ": ".join(first_line(cause) for cause in causes if cause)
