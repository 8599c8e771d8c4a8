"""`flashgpt train`: one run or a sweep, on one rank or many."""

import gc
import math
import secrets
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from flashgpt.checkpoint import checkpoint_folder, saved_steps
from flashgpt.config.schema import TrainConfig
from flashgpt.errors import Interrupted, UserError
from flashgpt.hardware import deterministic_algorithms
from flashgpt.outputs import choose_folder
from flashgpt.terminal import make_console
from flashgpt.training.loop import StepRecord, run_steps
from flashgpt.training.reporting import Reporter, report
from flashgpt.training.retention import Retention
from flashgpt.training.run_folder import hold_run_folder
from flashgpt.training.setup import prepare
from flashgpt.training.signals import catch_signals
from flashgpt.training.state import save_state
from flashgpt.training.trainer import Trainer
from flashgpt.training.world import World, join_world


def train(config: TrainConfig) -> None:
    with join_world(config.device) as world:
        _train(config, world)


def sweep(configs: Sequence[TrainConfig]) -> None:
    """Trains each job under `out_dir/<job>`, in one wandb group. All jobs are checked before the first one trains."""
    if len({config.out_dir for config in configs}) > 1:
        raise UserError("a sweep has one out_dir: put a name with a comma in inner quotes")

    def choose_folders() -> tuple[str, list[Path]]:
        root = choose_folder(configs[0].out_dir, "sweep")
        # Sweeps in different places can share a folder name, and must not share a group.
        group = f"{root.resolve().name}-{secrets.token_hex(3)}"
        return group, [choose_folder(str(root / str(job)), "job") for job in range(len(configs))]

    with join_world(configs[0].device) as world:
        for config in configs:
            prepare(config, world)
        group, folders = world.on_leader(choose_folders)
        for config, folder in zip(configs, folders, strict=True):
            gc.collect()  # an earlier job's tensors would count towards this one's memory
            wandb = replace(config.wandb, group=config.wandb.group or group)
            _train(replace(config, out_dir=str(folder), wandb=wandb), world)


def _train(config: TrainConfig, world: World) -> None:
    trainer, resumed = prepare(config, world)
    if trainer.steps_done >= config.train.last_step:
        limit = "train.steps" if trainer.steps_done >= config.train.steps else "train.stop_at"
        make_console(quiet=not world.is_leader).print(f"Step {trainer.steps_done} is done: to go on, raise {limit}")
        return

    with ExitStack() as stack:
        folder = world.on_leader(lambda: stack.enter_context(hold_run_folder(config, resumed)))
        with deterministic_algorithms(config.train.deterministic):
            tflops = config.train.peak_tflops
            peak_flops = tflops * 1e12 if tflops else trainer.hardware.measure_peak_flops()
            reporter = stack.enter_context(report(trainer, folder, resumed, peak_flops)) if world.is_leader else None
            _run_and_save(trainer, folder, reporter, peak_flops)
        if reporter:
            reporter.finish()


def _run_and_save(trainer: Trainer, folder: Path, reporter: Reporter | None, peak_flops: float) -> None:
    retention = Retention(folder, trainer.config.train.keep_checkpoints) if trainer.world.is_leader else None

    def save(record: StepRecord) -> None:
        save_state(trainer, checkpoint_folder(folder, record.step), record.figures())
        if retention:
            retention.on_trial.add(record.step)

    with catch_signals(trainer.world) as stop, ExitStack() as stack:
        records = run_steps(trainer, peak_flops, save, stop.poll)
        if reporter:
            records = stack.enter_context(closing(reporter.follow(records)))
        for record in records:
            if retention:
                retention.review(record)
            if not (math.isfinite(record.loss) and math.isfinite(record.val_loss or 0)):
                saved = saved_steps(folder) if retention else {}
                kept = f"; step {max(saved)} is saved" if saved else ""
                raise UserError(f"the loss is not finite at step {record.step}{kept}: try a lower optimizer.lr")
    if stop.poll():  # again, for a signal that came during the last save
        again = shlex.quote(f"resume={folder}")
        raise Interrupted(f"interrupted, and saved after step {trainer.steps_done}: go on with {again}", stop.agreed)
