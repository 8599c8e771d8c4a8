import json
from typing import NamedTuple

import pytest

from flashgpt.cli import main
from flashgpt.config.compose import compose
from flashgpt.data.corpus import load_corpus
from flashgpt.training.trainer import Trainer

SMALL = ["device=cpu", "model.width=32", "model.context=32", "train.steps=6", "sample.tokens=8", "wandb.mode=disabled"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capfd):
    """Runs a command line as it is."""

    def run(*argv):
        return Result(main(argv), *capfd.readouterr())

    return run


@pytest.fixture
def quick(command):
    """Runs a command on a model that trains in an instant."""
    return lambda name, *argv: command(name, *SMALL, *argv)


@pytest.fixture
def make_trainer():
    def make(*overrides):
        config = compose("train", [*SMALL, *overrides])
        return Trainer(config, load_corpus(config.data, config.model.context))

    return make


@pytest.fixture
def read_metrics(tmp_path):
    return lambda folder: [json.loads(line) for line in (tmp_path / folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def read_report(tmp_path):
    return lambda folder: json.loads((tmp_path / folder / "report.json").read_text())
