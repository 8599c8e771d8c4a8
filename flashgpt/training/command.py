"""`flashgpt train`: one run or a sweep, and everything that they write."""

import math
import secrets
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import wandb
from rich.console import Console

from flashgpt.config.schema import TrainConfig
from flashgpt.data.corpus import load_corpus
from flashgpt.errors import UserError
from flashgpt.outputs import METRICS_FILE, RUN_FILE, SAMPLE_FILE, choose_folder, claim_folder, to_json
from flashgpt.plotting import BLUE, picture
from flashgpt.terminal import make_console, printable
from flashgpt.tracking import wandb_run
from flashgpt.training.facts import RunFacts, describe_kernel, describe_model
from flashgpt.training.history import History
from flashgpt.training.loop import StepRecord, run_steps
from flashgpt.training.progress import show_progress
from flashgpt.training.trainer import Trainer


def train(config: TrainConfig) -> Path:
    """Trains one run and returns its folder. Bad input is refused before the folder is made."""
    trainer, kernel = _prepare(config)
    folder = claim_folder(config, config.attention.backend)
    console = make_console()
    facts = RunFacts.of(trainer)
    console.print(f"{facts.device}, {facts.precision}, attention kernel {describe_kernel(kernel)}", style="bold")
    console.print(printable(f"{describe_model(config, facts.parameters)}\n{facts.corpus}"))

    peak_flops = config.train.peak_tflops * 1e12 if config.train.peak_tflops else trainer.hardware.measure_peak_flops()
    recorded = {"kernel": kernel, "peak_flops": peak_flops, **asdict(facts)}
    (folder / RUN_FILE).write_text(to_json(recorded, indent=2), encoding="utf-8")
    with wandb_run(config.wandb, folder, "train", kernel, {**asdict(config), "run": recorded}) as run:
        records = show_progress(run_steps(trainer, peak_flops), console, config.train.steps, trainer.tokens_per_step)
        with closing(records):
            _log_steps(records, folder, run)
        _draw_losses(folder, f"{kernel} on {facts.device}, {facts.precision}", run)
        if config.sample.tokens:
            _write_sample(trainer, folder, console, run)
    console.print(printable(f"Wrote {folder}"))
    return folder


def sweep(configs: Sequence[TrainConfig]) -> None:
    """Trains each job under `out_dir/<job>`, in one wandb group. All jobs are checked before the first one trains."""
    if not configs:
        raise UserError("the sweep has no jobs")
    if len({config.out_dir for config in configs}) > 1:
        raise UserError("a sweep has one out_dir: put a name with a comma in inner quotes")
    for config in configs:
        _prepare(config)
    root = choose_folder(configs[0].out_dir, "sweep")
    folders = [choose_folder(str(root / str(job)), "job") for job in range(len(configs))]
    # Sweeps in different places can share a folder name, and must not share a group.
    group = f"{root.resolve().name}-{secrets.token_hex(3)}"
    for config, folder in zip(configs, folders, strict=True):
        train(replace(config, out_dir=str(folder), wandb=replace(config.wandb, group=config.wandb.group or group)))


def _prepare(config: TrainConfig) -> tuple[Trainer, str]:
    trainer = Trainer(config, load_corpus(config.data, config.model.context))
    try:
        return trainer, trainer.attention_kernel()
    except ValueError as error:
        raise UserError(f"attention={config.attention.backend} cannot run this model: {error}") from error


def _log_steps(records: Iterable[StepRecord], folder: Path, run: wandb.Run) -> None:
    with (folder / METRICS_FILE).open("x", encoding="utf-8", buffering=1) as metrics:
        for record in records:
            figures = record.figures()
            print(to_json(figures), file=metrics)
            run.log(figures, step=record.step, commit=True)
            if not (math.isfinite(record.loss) and math.isfinite(record.val_loss or 0)):
                raise UserError(f"the loss is not finite at step {record.step}: try a lower optimizer.lr")


def _draw_losses(folder: Path, title: str, run: wandb.Run) -> None:
    path = folder / "loss.png"
    with picture(path, 8, 4.5) as figure:
        axes = figure.subplots()
        History.read(folder).draw(axes, BLUE, "training", "validation")
        axes.set_title(title)
        axes.legend()
    run.summary["loss_curve"] = wandb.Image(str(path))


def _write_sample(trainer: Trainer, folder: Path, console: Console, run: wandb.Run) -> None:
    text = trainer.sample()
    (folder / SAMPLE_FILE).write_text(text, encoding="utf-8")
    run.summary["sample"] = text
    console.print("\nSample:", style="bold")
    console.print(printable(text), end="\n\n")
