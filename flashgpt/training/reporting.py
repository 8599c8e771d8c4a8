"""What the leader shows and writes: before a run's steps, during them, and afterwards."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import wandb
from rich.console import Console

from flashgpt.checkpoint import Checkpoint, saved_steps
from flashgpt.config.inherit import NOT_INHERITED
from flashgpt.config.values import differences, flatten
from flashgpt.inference.sample import continue_prompt
from flashgpt.outputs import LOSS_PICTURE, METRICS_FILE, SAMPLE_FILE, TRACE_FILE, to_json
from flashgpt.plotting import BLUE, picture
from flashgpt.terminal import make_console
from flashgpt.tracking import Tracker, track
from flashgpt.trained import open_trained
from flashgpt.training.facts import RunFacts, describe_kernel, describe_model
from flashgpt.training.history import History
from flashgpt.training.loop import StepRecord
from flashgpt.training.profiling import trace_steps
from flashgpt.training.progress import show_progress
from flashgpt.training.run_folder import record_launch
from flashgpt.training.trainer import Trainer


@dataclass(frozen=True)
class Reporter:
    trainer: Trainer
    folder: Path
    console: Console
    tracker: Tracker

    def follow(self, records: Iterator[StepRecord]) -> Generator[StepRecord, None, None]:
        """Passes `records` on, once each is in metrics.jsonl, in wandb and on the screen."""
        if self.trainer.config.profile:
            records = trace_steps(records, self.folder / TRACE_FILE)
        shown = show_progress(records, self.console, self.trainer.config.train.steps, self.trainer.tokens_per_step)
        with closing(shown), (self.folder / METRICS_FILE).open("a", encoding="utf-8", buffering=1) as metrics:
            for record in shown:
                self._log(record.figures(), metrics)
                yield record

    def finish(self) -> None:
        history = History.read(self.folder)
        self._draw_losses(history)
        if self.trainer.config.sample.tokens:
            self._write_sample()
        step, loss = min(history.val_losses.items(), key=lambda item: item[1])
        unsaved = "" if step in saved_steps(self.folder) else " (not saved: see train.checkpoint_every)"
        self.console.print(f"Best validation loss {loss:.4f}, at step {step}{unsaved}")
        self.console.print(f"Wrote {self.folder}")

    def _log(self, figures: dict[str, float], metrics: TextIO) -> None:
        print(to_json(figures), file=metrics)
        self.tracker.send(lambda run: run.log(figures))

    def _draw_losses(self, history: History) -> None:
        path, hardware = self.folder / LOSS_PICTURE, self.trainer.hardware
        with picture(path, 8, 4.5) as figure:
            axes = figure.subplots()
            history.draw(axes, BLUE, "training", "validation")
            axes.set_title(f"{self.trainer.kernel} on {hardware.name}, {hardware.precision}")
            axes.legend()
        self.tracker.send(lambda run: run.summary.update({"loss_curve": wandb.Image(str(path))}))

    def _write_sample(self) -> None:
        """From the saved weights, because those in training may be sharded."""
        config, trained = self.trainer.config, open_trained(str(self.folder.absolute()))
        text = "".join(continue_prompt(trained, config.sample, config.attention, self.trainer.hardware, config.seed))
        (self.folder / SAMPLE_FILE).write_text(text, encoding="utf-8")
        self.tracker.send(lambda run: run.summary.update({"sample": text}))
        self.console.print("\nSample:", style="bold")
        self.console.print(text, end="\n\n")


@contextmanager
def report(trainer: Trainer, folder: Path, resumed: Checkpoint | None, peak_flops: float) -> Iterator[Reporter]:
    config, world, facts, console = trainer.config, trainer.world, RunFacts.of(trainer), make_console()
    ranks = f" x {world.size} ({config.train.parallel})" if world.is_distributed else ""
    kernel = describe_kernel(trainer.kernel)
    console.print(f"{facts.device}{ranks}, {facts.precision}, attention kernel {kernel}", style="bold")
    console.print(f"{describe_model(config, facts.parameters)}\n{facts.corpus}")
    if resumed:
        changed = differences(flatten(asdict(resumed.config)), flatten(asdict(config.anchored())))
        phrases = [phrase for key, phrase in changed.items() if key not in NOT_INHERITED]
        console.print("; ".join([f"Resuming after step {resumed.step}", *phrases]))

    recorded = {"kernel": trainer.kernel, "ranks": world.size, "peak_flops": peak_flops, **asdict(facts)}
    run_id = record_launch(folder, recorded)
    with track(config.wandb, folder, "train", trainer.kernel, {**asdict(config), "run": recorded}, run_id) as tracker:
        yield Reporter(trainer, folder, console, tracker)
