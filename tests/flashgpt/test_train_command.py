import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import wandb
import yaml

from flashgpt import outputs
from flashgpt.config.compose import compose
from flashgpt.training.trainer import Trainer

TRAIN_SCRIPT = Path(__file__).parents[2] / "train.py"


def test_the_default_run_learns_and_writes_only_to_its_folder(tmp_path, monkeypatch, read_metrics):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    done = subprocess.run(
        [sys.executable, TRAIN_SCRIPT, "device=cpu"], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("CPU, fp32, attention kernel tiled\n")
    assert "wandb" not in done.stdout + done.stderr
    assert not list(home.rglob("*wandb*"))
    assert {path.name for path in tmp_path.iterdir()} == {"home", "outputs"}

    (folder,) = Path("outputs").iterdir()
    records = read_metrics(folder)
    assert [record["step"] for record in records] == list(range(1, 101))
    assert set(records[-1]) == {
        *("step", "loss", "val_loss", "lr", "grad_norm", "tokens_per_second", "mfu", "peak_memory_bytes")
    }
    assert records[-1]["val_loss"] < records[0]["loss"] - 1.5
    assert json.loads((folder / "run.json").read_text())["corpus"]["fingerprint"][:12] in done.stdout
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "sample.txt").stat().st_size
    assert len(list(folder.glob("wandb/offline-run-*/*.wandb"))) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter runs only where there is no GPU")
def test_triton_trains_in_the_interpreter_and_says_so(quick, read_metrics):
    pytest.importorskip("triton")
    result = quick("train", "attention=triton", "train.steps=3", "train.eval_windows=1", "out_dir=triton")
    quick("train", "attention=naive", "train.steps=3", "out_dir=naive")
    assert "Triton's interpreter" in result.out.splitlines()[0]
    for ours, naive in zip(read_metrics("triton"), read_metrics("naive"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((naive["loss"], naive["grad_norm"]), rel=1e-5)


def test_a_sweep_is_one_wandb_run_a_job_in_one_group(quick, monkeypatch, read_metrics):
    runs, finish = [], wandb.Run.finish

    def record_and_finish(run, exit_code):
        runs.append((run.id, run.group, run.config["attention"]["backend"], run.summary["loss"], run.offline))
        finish(run, exit_code)

    monkeypatch.setattr(wandb.Run, "finish", record_and_finish)
    assert quick("train", "-m", "attention=naive,tiled", "wandb.mode=offline", "out_dir=sweep").status == 0
    ids, groups, backends, losses, offline = zip(*runs, strict=True)
    assert ids[0] != ids[1]
    assert groups[0] == groups[1] and groups[0].startswith("sweep")
    assert backends == ("naive", "tiled")
    assert losses == (read_metrics("sweep/0")[-1]["loss"], read_metrics("sweep/1")[-1]["loss"])
    assert all(offline)


def test_a_seed_repeats_a_run_exactly(quick, read_metrics):
    for folder, seed in [("a", 1), ("b", 1), ("c", 2)]:
        quick("train", f"seed={seed}", f"out_dir={folder}")
    a, b, c = ([record["loss"] for record in read_metrics(folder)] for folder in "abc")
    assert a == b != c


def test_paths_and_prompts_stay_text(quick):
    name, prompt = "[bold]mon été, ${x} $1$", "[/red] :smile: déjà, vu"
    Path(f"{name}.txt").write_text("Il était une fois. " * 50, encoding="utf-8")
    result = quick("train", f"data.path={name}.txt", f"out_dir={name}", f"sample.prompt={prompt}")
    assert f"{name}.txt: 1 document" in result.out
    assert prompt in result.out
    assert Path(name, "sample.txt").read_text(encoding="utf-8").startswith(prompt)
    assert yaml.safe_load(Path(name, "config.yaml").read_text(encoding="utf-8"))["sample"]["prompt"] == prompt


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("train.step=5", "did you mean train.steps?"),
        ("lr=0.1", "did you mean optimizer.lr?"),
        ("train.lr=0.1", "did you mean optimizer.lr?"),
        ("context=64", "did you mean model.context or train.context?"),
        ("sample.prompt=Once upon a time", "a value with spaces needs quotes"),
        ("data=long.txt", "use data.path"),
        ("-m --help seed=range(0)", "the sweep has no jobs"),
        ("+typo=1", "unknown key 'typo'"),
        ("++model.depth=1", "unknown key 'model.depth'"),
        ("hydra.run.dir=x", "unknown key"),
        ("triton", "expected KEY=VALUE"),
        ("attention=flash", "attention must be one of auto, naive, sdpa, tiled, triton"),
        ("attention=naive,tiled", "train -m"),
        ("train.steps=many", "train.steps=many"),
        ("train.steps=[", "cannot read"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("train.precision=fp8", "train.precision must be one of"),
        ("optimizer.lr=nan", "optimizer.lr must be above 0"),
        ("wandb.mode=on", "wandb.mode must be one of"),
        ("model.heads=5", "model.width (32) must be a multiple of model.heads (5)"),
        ("model.kv_heads=3", "must be a multiple of model.kv_heads"),
        ("model.layers=0", "model.layers must be at least 1"),
        ("model.width=514", "256"),
        ("data.path=missing.txt", "'missing.txt' does not exist"),
        ("data.path=", "does not exist"),
        ("data.path=empty.txt", "'empty.txt' is empty"),
        ("data.path=short.txt", "'short.txt' is too short"),
        ("data.path=long.txt data.validation_path=empty.txt", "'empty.txt' is too short"),
        ("data.path=empty.txt data.validation_path=long.txt", "'empty.txt' is too short"),
        ("data.path=. data.pattern=*.md", "no files that match"),
        ("model.positions=alibi", "model.positions must be one of"),
        ("model.positions=rope model.heads=32", "needs an even"),
        ("model.window=0", "model.window must be at least 1"),
        ("model.softcap=1 attention=sdpa", "does not support softcap"),
        ("model.attention_dropout=0.1 attention=sdpa", "does not support dropout"),
        ("train.context=33", "at most model.context"),
        ("train.parallel=zero", "train.parallel must be one of"),
        ("data.tokenizer=chars", "bytes, characters"),
        ("data.tokenizer=long.txt", "not a Hugging Face tokenizer.json"),
        ("data.path=long.txt data.tokenizer=characters sample.prompt=é", "cannot read 'é'"),
        ("data.path=*.md", "matches no files"),
        ("data.url=http://127.0.0.1/a", "needs data.sha256"),
        ("data.cache_dir=long.txt", "data.cache_dir"),
        ("resume=missing", "'missing' is not a folder"),
        ("resume=", "'' is not a folder"),
        ("resume=.", "holds no checkpoint"),
        ("init_from=outputs/missing", "is not a folder"),
        ("out_dir=short.txt", "is a file"),
        ("-m model.heads=2,5", "model.heads (5)"),
        ("-m data.path=long.txt,missing.txt", "'missing.txt' does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(quick, argv, cause):
    files = {"empty.txt": "", "short.txt": "word " * 20, "long.txt": "word " * 200}
    for name, text in files.items():
        Path(name).write_text(text)
    result = quick("train", *argv.split())
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert result.err.count("\n") == 1
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=1,2"]])
def test_a_run_never_overwrites_another(quick, sweep):
    assert quick("train", "out_dir=run", *sweep).status == 0
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    result = quick("train", "out_dir=run", "train.steps=2", *sweep)
    assert result.status == 2
    assert "never overwrites" in result.err
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


def test_launches_in_the_same_second_get_a_folder_each():
    config = compose("train")
    assert len({outputs.claim_folder(config, "same") for _ in range(4)}) == 4


def test_a_loss_that_is_not_finite_stops_the_run_with_valid_json(quick, read_metrics):
    result = quick("train", "optimizer.lr=1e30", "out_dir=run")
    assert result.status == 2
    assert "not finite" in result.err
    assert read_metrics("run")[-1]["loss"] is None


@pytest.mark.parametrize(
    ("failure", "status", "advice"),
    [(KeyboardInterrupt, 130, "interrupted"), (torch.OutOfMemoryError, 2, "train.micro_batch_size")],
)
def test_a_run_that_is_cut_short_keeps_its_metrics(quick, monkeypatch, read_metrics, failure, status, advice):
    def fail(_):
        raise failure

    monkeypatch.setattr(Trainer, "validation_loss", fail)
    result = quick("train", "out_dir=run")
    assert result.status == status
    assert advice in result.err
    assert len(read_metrics("run")) == 5


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish", "wandb.Image"])
def test_a_wandb_failure_does_not_end_training(train, monkeypatch, read_metrics, broken):
    def fail(*_, **__):
        raise BrokenPipeError("the service has gone")

    monkeypatch.setattr(broken, fail)
    result = train("wandb.mode=offline", "out_dir=run")
    assert result.err.splitlines() == ["flashgpt: going on without wandb, which has failed: the service has gone"]
    assert len(read_metrics("run")) == 6
    assert Path("run/sample.txt").exists()


@pytest.mark.parametrize("name", ["train", "compare", "sample"])
def test_help_lists_the_presets_and_the_values(command, name):
    result = command(name, "--help", "seed=17")
    assert "attention=auto|naive|sdpa|tiled|triton" in result.out
    assert "seed: 17" in result.out
    assert not list(Path().iterdir())


def test_a_profile_traces_a_few_steps_and_changes_nothing(train, command, read_losses):
    train("train.steps=9", "out_dir=plain")
    train("train.steps=9", "train.stop_at=8", "profile=true", "out_dir=traced")
    trace = Path("traced/trace.json")
    names = [event["name"] for event in json.loads(trace.read_bytes())["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == 5
    trace.unlink()
    assert command("train", "resume=traced").status == 0
    assert not trace.exists()
    assert read_losses("traced") == read_losses("plain")
