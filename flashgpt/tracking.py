"""Weights & Biases, which may fail without ending the work that it records."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import wandb

from flashgpt.config.schema import WandbConfig
from flashgpt.terminal import warn


@dataclass
class Tracker:
    run: wandb.Run | None = None

    def send(self, action: Callable[[wandb.Run], object]) -> None:
        """Calls `action` with the run, unless there is none or wandb has failed before."""
        if self.run is not None:
            with self.survive():
                action(self.run)

    @contextmanager
    def survive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            warn(f"going on without wandb, which has failed: {error}")


@contextmanager
def track(
    config: WandbConfig, folder: Path, job_type: str, name: str, facts: dict[str, Any], run_id: str | None = None
) -> Iterator[Tracker]:
    """One run, with all its files under `folder`. It ends on the way out, so that a sweep's jobs get one each.

    A `run_id` that has been used before continues that run.
    """
    own_files = str(folder.resolve() / "wandb")
    tracker, exit_code = Tracker(), 1
    with _default_environment(WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR=own_files, WANDB_DATA_DIR=own_files):
        with tracker.survive():
            tracker.run = wandb.init(
                dir=folder,
                project=config.project,
                entity=config.entity,
                group=config.group,
                name=config.name or name,
                id=run_id,
                resume="allow" if run_id and config.mode == "online" else None,
                job_type=job_type,
                config=facts,
                allow_val_change=True,
                mode=cast(Any, config.mode),  # the schema has checked it; Hydra cannot hold a Literal
                # Capturing the console would garble the progress bar. Online, wandb prints the run's address.
                settings=wandb.Settings(silent=config.mode != "online", console="off"),
            )
        # A resumed run repeats the steps since its checkpoint, which wandb's own step would drop.
        tracker.send(lambda run: run.define_metric("*", step_metric="step"))
        try:
            yield tracker
            exit_code = 0
        finally:
            tracker.send(lambda run: run.finish(exit_code))
            with tracker.survive():
                wandb.teardown()  # its service has read this run's folders from the environment


@contextmanager
def _default_environment(**variables: str) -> Iterator[None]:
    """Sets, for a while, those of `variables` that the user has not."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
