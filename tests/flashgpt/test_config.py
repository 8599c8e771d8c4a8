import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from flashgpt.config.compose import GROUPS, compose, group_options
from flashgpt.config.overrides import QUOTED, expand_sweep
from flashgpt.config.values import to_yaml
from flashgpt.model import GPT


@pytest.mark.parametrize(("group", "option"), [(group, option) for group in GROUPS for option in group_options(group)])
def test_every_preset_composes_and_an_override_beats_it(group, option):
    config = compose("compare", [f"{group}={option}", "model.context=48", "train.steps=7"])
    assert (config.model.context, config.train.steps) == (48, 7)


def test_a_gpu_gets_a_model_of_about_ten_million_parameters(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = compose("train")
    with torch.device("meta"):
        assert 9e6 < GPT(config.model, 256).parameter_count() < 12e6
    assert config.device == "cuda"
    assert max(compose("compare").compare.contexts) == 32768
    assert compose("train", ["model=tiny"]).model == compose("train", ["device=cpu"]).model != config.model


@pytest.mark.parametrize("backend", ["naive", "tiled", "triton", "sdpa"])
def test_the_switch_changes_nothing_else(backend):
    assert compose("train", [f"attention={backend}"]) == compose("train").with_backend(backend)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.text(" ,é日'\"\\${}[]=?!#:a\n", max_size=12).filter(lambda text: not QUOTED.fullmatch(text)))
def test_text_is_taken_as_typed(text):
    config = compose("train", [f"{key}={text}" for key in ("sample.prompt", "data.path", "wandb.project")])
    assert config.sample.prompt == config.data.path == config.wandb.project == text
    assert yaml.safe_load(to_yaml(config)) == asdict(config)


def test_hydras_inner_quotes_still_work():
    assert compose("train", ["data.path='été, 1.txt'"]).data.path == "été, 1.txt"


def test_hydras_plus_changes_nothing():
    assert compose("train", ["+experiment=finetune", "++seed=1"]) == compose("train", ["experiment=finetune", "seed=1"])


def test_the_last_value_of_a_key_wins():
    config = compose("train", ["data.path=a.txt", "seed=1", "data.path=null", "seed=2"])
    assert (config.data.path, config.seed) == (None, 2)


@pytest.mark.parametrize("command", ["bench", "sample", "eval"])
def test_a_gpu_is_the_default_device_of_every_command(monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (compose(command).device, compose(command, ["device=cpu"]).device) == ("cuda", "cpu")


@pytest.mark.parametrize(("preset", "parameters"), [("gpt2", 124_439_808), ("gpt2_medium", 354_823_168)])
def test_the_gpt2_presets_have_the_published_sizes(preset, parameters):
    config = compose("train", [f"model={preset}"])
    with torch.device("meta"):
        assert GPT(config.model, 50257).parameter_count() == parameters
    assert config.data.tokenizer == "openai-community/gpt2"


def test_every_package_folder_is_installed():
    root = Path(__file__).parents[2]
    settings = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *module.parent.relative_to(root / folder).parts])
        for package, folder in settings["package-dir"].items()
        for module in (root / folder).rglob("*.py")
    }
    assert set(settings["packages"]) == found


def test_a_sweep_is_every_combination():
    jobs = expand_sweep(["seed=range(2)", "data.path=été.txt,b c.txt", "sample.prompt='so, then'"])
    configs = [compose("train", job) for job in jobs]
    assert [(config.seed, config.data.path) for config in configs] == [
        (0, "été.txt"),
        (0, "b c.txt"),
        (1, "été.txt"),
        (1, "b c.txt"),
    ]
    assert {config.sample.prompt for config in configs} == {"so, then"}
