"""Real processes, started by torchrun, on gloo over loopback."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flashgpt.checkpoint import Checkpoint

# Five rows do not divide evenly between ranks, or between a rank's micro-batches. Nor do two sinks between three ranks.
RUN = ["train.batch_size=5", "model.sinks=true", "model.alibi=true", "train.eval_windows=5"]


def assert_same_run(run, expected, read_metrics):
    for line, other in zip(read_metrics(run), read_metrics(expected), strict=True):
        figures = {"step", "loss", "grad_norm", "val_loss"} & other.keys()
        assert {name: line[name] for name in figures} == pytest.approx(
            {name: other[name] for name in figures}, rel=1e-5
        )
    for name in ("model.safetensors", "optimizer.safetensors"):
        torch.testing.assert_close(*(load_file(Checkpoint.find(folder).folder / name) for folder in (run, expected)))


def test_neither_ranks_nor_sharding_nor_changing_them_midway_changes_the_run(train, launch, finish, read_metrics):
    train(*RUN, "out_dir=alone")
    switches = ["train.micro_batch_size=2", "train.activation_checkpointing=true", "wandb.mode=offline"]
    out = finish(launch(*RUN, *switches, "-m", "train.parallel=ddp,fsdp", "train.stop_at=3", ranks=2)).out
    assert re.findall(r"CPU x 2 \((\w+)\)", out) == ["ddp", "fsdp"]
    (sweep,) = Path("outputs").iterdir()
    assert [len(list(job.glob("wandb/offline-run-*"))) for job in sweep.iterdir()] == [1, 1]

    finish(launch(f"resume={sweep / '0'}", "train.parallel=fsdp", "wandb.mode=disabled", ranks=3))
    train(f"resume={sweep / '1'}")
    for job in sweep.iterdir():
        assert_same_run(job, "alone", read_metrics)


def test_sigterm_to_torchrun_saves_and_dropout_resumes_exactly(launch, finish, read_losses):
    options = ["model.dropout=0.1", "train.parallel=fsdp", "train.precision=fp16", "train.steps=100000"]
    options += ["train.checkpoint_every=1", "train.keep_checkpoints=100000", "train.eval_every=2"]
    process = launch(*options, "out_dir=run", ranks=2)
    next(line for line in process.stdout if "val" in line)
    process.terminate()
    _, err = process.communicate(timeout=300)
    last = Checkpoint.find("run").step
    assert f"saved after step {last}:" in err

    finish(launch("resume=run/checkpoints/step-000001", f"train.stop_at={last}", "out_dir=again", ranks=2))
    assert read_losses("again") == read_losses("run")


def test_a_refusal_on_the_leader_ends_every_rank(train, launch, finish):
    train("out_dir=run")
    assert "never overwrites" in finish(launch("out_dir=run", ranks=2), status=1).err
