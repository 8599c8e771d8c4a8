import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from flashgpt.checkpoint import WEIGHTS_FILE, Checkpoint
from flashgpt.cli import main
from flashgpt.config.compose import compose
from flashgpt.data.corpus import load_corpus
from flashgpt.training.trainer import Trainer

TRAIN_SCRIPT = Path(__file__).parents[2] / "train.py"
SMALL = ["device=cpu", "model.width=32", "model.context=32", "train.steps=6", "sample.tokens=8", "wandb.mode=disabled"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def working_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")  # read once, by whichever test uses the profiler first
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
def train(quick):
    """A quick run that must succeed."""

    def run(*argv):
        result = quick("train", *argv)
        assert result.status == 0, result.err
        return result

    return run


@pytest.fixture
def refused():
    """Checks that a result is a refusal in one line, and returns the line."""

    def check(result):
        assert (result.status, result.err.count("\n")) == (2, 1), result.err
        return result.err

    return check


@pytest.fixture
def launch(monkeypatch):
    """Starts train.py as a process or, with `ranks`, under torchrun. A resumed run gets no other arguments."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(TRAIN_SCRIPT.parent), prepend=os.pathsep)
    processes = []

    def start(*argv, ranks=None, script=TRAIN_SCRIPT):
        torchrun = []
        if ranks:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
            torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
        defaults = [] if argv[0].startswith("resume=") else SMALL
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
        processes.append(subprocess.Popen([sys.executable, *torchrun, script, *defaults, *argv], **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture
def finish():
    def wait(process, status=0):
        out, err = process.communicate(timeout=300)
        assert process.returncode == status, err
        return Result(status, out, err)

    return wait


@pytest.fixture
def sharp_run(train):
    """Trains a run, then gives it large random weights, with which every part of the model shows in its output."""

    def make(*overrides):
        train("train.steps=1", "sample.tokens=0", "out_dir=run", *overrides)
        path = Checkpoint.find("run").folder / WEIGHTS_FILE
        save_file({name: 0.3 * torch.randn_like(weight) for name, weight in load_file(path).items()}, path)

    return make


@pytest.fixture
def read_losses(read_metrics):
    return lambda folder: [(line["step"], line["loss"], line["grad_norm"]) for line in read_metrics(folder)]


@pytest.fixture
def make_trainer():
    def make(*overrides):
        config = compose("train", [*SMALL, *overrides])
        return Trainer(config, load_corpus(config.data, config.context))

    return make


@pytest.fixture
def read_metrics(tmp_path):
    return lambda folder: [json.loads(line) for line in (tmp_path / folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def read_report(tmp_path):
    return lambda folder: json.loads((tmp_path / folder / "report.json").read_text())
