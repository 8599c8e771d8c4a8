import errno
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import wandb
from filelock import FileLock

from flashgpt import checkpoint
from flashgpt.checkpoint import Checkpoint, saved_steps
from flashgpt.training.trainer import Trainer

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1"
TEXT = "Il était une fois. " * 50
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def steps_in(run):
    return sorted(saved_steps(Path(run)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def after_step(monkeypatch):
    """Calls `action(trainer)` once the update of `step` is done."""

    def install(step, action):
        update = Trainer.step

        def update_then_act(trainer, batch, lr):
            result = update(trainer, batch, lr)
            if trainer.steps_done == step:
                action(trainer)
            return result

        monkeypatch.setattr(Trainer, "step", update_then_act)

    return install


@pytest.mark.parametrize(
    "options",
    [
        ["model.dropout=0.1", "model.attention_dropout=0.1", "train.micro_batch_size=1"],
        ["model=llama_tiny", "model.sinks=true", "train.precision=fp16", "train.deterministic=true"],
        ["optimizer=muon", "model.bias=true"],
    ],
)
def test_a_resumed_run_is_the_same_run_bit_for_bit(train, command, read_losses, options):
    train("train.steps=20", "out_dir=whole", *options)
    train("train.steps=20", "out_dir=halves", "train.stop_at=10", *options)
    assert "Resuming after step 10\n" in command("train", "resume=halves").out
    assert read_losses("halves") == read_losses("whole")
    whole, halves = Checkpoint.find("whole"), Checkpoint.find("halves")
    assert halves.loss_scaler == whole.loss_scaler
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (halves.folder / name).read_bytes() == (whole.folder / name).read_bytes()


def test_a_version_1_run_resumes_as_it_did_when_it_was_written(command, read_losses):
    shutil.copytree(VERSION_1, "old")
    recorded = read_losses("old/run")
    result = command("train", "resume=old/run/checkpoints/step-000003", "data.path=old/text.txt", "out_dir=new")
    assert result.status == 0, result.err
    assert len(recorded) == 6
    torch.testing.assert_close(torch.tensor(read_losses("new")), torch.tensor(recorded))
    assert command("sample", "run=old/run", "device=cpu", "tokens=5").status == 0


def test_a_checkpoint_is_safetensors_and_json_and_enough_by_itself(train, command, read_losses):
    train("out_dir=run", "train.checkpoint_every=4")
    shutil.copytree("run/checkpoints/step-000004", "été, [alone]")
    assert sorted(path.suffix for path in Path("été, [alone]").iterdir()) == [".json"] * 2 + [".safetensors"] * 2
    assert command("train", "resume=été, [alone]", "out_dir=new").status == 0
    assert read_losses("new") == read_losses("run")[3:]


def test_resuming_works_from_another_directory_and_with_another_backend(train, command, monkeypatch, read_losses):
    Path("a.txt").write_text(TEXT, encoding="utf-8")
    train("data.path=a.txt", "out_dir=whole")
    train("data.path=a.txt", "out_dir=run", "train.stop_at=3")
    monkeypatch.chdir("run")
    out = command("train", "resume=.", "attention=naive").out
    assert "attention kernel naive" in out and "attention.backend was auto and is now naive" in out
    torch.testing.assert_close(torch.tensor(read_losses("run")), torch.tensor(read_losses("whole")))


def test_the_first_command_with_resume_added_continues_and_a_finished_run_can_be_extended(train, read_losses):
    train("out_dir=run", "model=llama_tiny", "optimizer=adamw", "train.stop_at=2")
    assert "Resuming after step 2\n" in train("out_dir=run", "model=llama_tiny", "optimizer=adamw", "resume=run").out
    finished = contents("run")
    assert "raise train.steps" in train("resume=run").out
    assert contents("run") == finished
    train("resume=run", "train.steps=8")
    assert [step for step, *_ in read_losses("run")] == list(range(1, 9))


def test_a_resumed_run_continues_its_wandb_run(train, command, monkeypatch):
    ids, finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, code: ids.append(run.id) or finish(run, code))
    train("wandb.mode=offline", "out_dir=run", "train.stop_at=3")
    assert command("train", "resume=run").err == ""
    assert ids == [json.loads(Path("run/run.json").read_text())["id"]] * 2


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("resume=run model.layers=3", "model.layers was 2 and is now 3"),
        ("resume=run model=llama_tiny", "model.positions was learned and is now rope"),
        ("resume=run experiment=long_context", "model.context was 32 and is now 8192"),
        ("resume=run data.tokenizer=characters", "data.tokenizer was None and is now characters"),
        ("resume=run data.path=edited.txt", "another corpus.*fingerprint was"),
        ("resume=run data.validation_fraction=0.2", "validation_tokens was 100 and is now 200"),
        ("resume=run/checkpoints/step-000002", "has gone on to step 3"),
    ],
)
def test_a_change_is_refused_by_name_and_loses_nothing(train, command, refused, argv, cause):
    Path("a.txt").write_text(TEXT, encoding="utf-8")
    Path("edited.txt").write_text(TEXT.replace("une", "uno", 1), encoding="utf-8")
    train("data.path=a.txt", "out_dir=run", "train.stop_at=3", "train.checkpoint_every=2")
    before = contents("run")
    assert re.search(cause, refused(command("train", *argv.split())))
    assert contents("run") == before


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("checkpoint.json", lambda old: old.replace(b'version": 1', b'version": 2'), "newer flashgpt"),
        ("checkpoint.json", lambda old: old.replace(b'"alibi"', b'"novelty"'), "newer flashgpt"),
        ("checkpoint.json", lambda old: old.replace(b'"layers": 2', b'"layers": 1'), "does not fit the config"),
        ("checkpoint.json", lambda old: old[:50], "is damaged"),
        ("tokenizer.json", lambda old: b"[]", "is damaged"),
        ("model.safetensors", lambda old: old[:-1], "is damaged"),
        ("optimizer.safetensors", lambda old: b"", "is damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_gets_one_line(train, command, refused, name, change, cause):
    train("out_dir=run", "train.stop_at=1")
    path = Path("run/checkpoints/step-000001", name)
    path.write_bytes(change(path.read_bytes()))
    assert cause in refused(command("train", "resume=run"))


def test_two_processes_cannot_train_in_one_folder(train, command, refused):
    train("out_dir=run", "train.stop_at=1")
    with FileLock("run/.lock"):
        assert "another process" in refused(command("train", "resume=run"))


def test_the_latest_checkpoints_and_the_best_are_kept(train, monkeypatch):
    monkeypatch.setattr(Trainer, "validation_loss", lambda trainer: 1.0 + abs(trainer.steps_done - 2))
    train("out_dir=run", "train.eval_every=1", "train.stop_at=4")
    train("resume=run")
    assert steps_in("run") == [2, 5, 6]
    assert (Checkpoint.find("run").step, Checkpoint.find("run", "best").step) == (6, 2)


def test_the_end_is_saved_off_the_interval_and_before_a_validation_that_fails(quick, monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "validation_loss", fail)
    assert quick("train", "out_dir=run", "train.checkpoint_every=4").status == 2
    assert steps_in("run") == [4, 6]


@pytest.mark.parametrize("ruin", [float("nan"), 1e30])
@pytest.mark.parametrize("step", [4, 6])
def test_ruined_weights_never_replace_good_ones(quick, refused, after_step, ruin, step):
    after_step(step, lambda trainer: [weight.data.mul_(ruin) for weight in trainer.model.parameters()])
    result = quick("train", "out_dir=run", "train.checkpoint_every=2", "train.keep_checkpoints=1")
    assert "not finite" in refused(result)
    assert steps_in("run") == [step - 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_in_hand(train, quick, after_step, read_losses, number):
    train("out_dir=whole")
    handler = signal.getsignal(number)
    after_step(3, lambda _: [signal.raise_signal(number) for _ in range(2)])
    result = quick("train", "out_dir=my run", "train.log_every=50")
    assert result.status == 128 + number
    assert "saved after step 3: go on with 'resume=my run'" in result.err
    assert signal.getsignal(number) is handler
    train("resume=my run")
    assert read_losses("my run") == read_losses("whole")


@needs_posix
def test_ctrl_c_saves_even_if_it_has_ended_the_reader_of_the_output(launch, read_metrics):
    process = launch("out_dir=run", "train.steps=100000", "train.eval_every=1", "train.checkpoint_every=100000")
    next(line for line in process.stdout if line.startswith("step"))
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=300) == 130
    assert steps_in("run") == [len(read_metrics("run"))]


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, command, refused, monkeypatch, read_losses):
    def fill_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train("out_dir=whole")
    train("out_dir=run", "train.stop_at=2", "train.keep_checkpoints=1")
    before = contents("run/checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", fill_disk)
        assert "No space left" in refused(command("train", "resume=run"))
    assert contents("run/checkpoints") == before
    with Path("run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "lo')
    train("resume=run")
    assert read_losses("run") == read_losses("whole")


KILLED_WHILE_SAVING = """
import os, signal, sys
from flashgpt import checkpoint, cli

def save_half(tensors, path, save=checkpoint.save_file):
    save(tensors, path)
    if "step-000004" in path.parent.name:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

checkpoint.save_file = save_half
cli.main(["train", *sys.argv[1:]])
"""


@needs_posix
def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole(train, launch, finish, read_losses):
    Path("killed.py").write_text(KILLED_WHILE_SAVING)
    options = ["out_dir=run", "train.checkpoint_every=2", "train.keep_checkpoints=1"]
    finish(launch(*options, script="killed.py"), -signal.SIGKILL)
    assert steps_in("run") == [2]
    train("resume=run", "train.checkpoint_every=3")
    train("out_dir=whole")
    assert read_losses("run") == read_losses("whole")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000006"]
