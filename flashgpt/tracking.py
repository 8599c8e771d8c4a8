"""Weights & Biases."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import wandb

from flashgpt.config.schema import WandbConfig
from flashgpt.errors import UserError


@contextmanager
def wandb_run(
    config: WandbConfig, folder: Path, job_type: str, name: str, facts: dict[str, Any]
) -> Iterator[wandb.Run]:
    """One run, with all its files under `folder`. It ends on the way out, so that a sweep's jobs get one each."""
    own_files = str(folder.resolve() / "wandb")
    with _default_environment(WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR=own_files, WANDB_DATA_DIR=own_files):
        run = _start(config, folder, job_type, name, facts)
        exit_code = 1
        try:
            yield run
            exit_code = 0
        finally:
            run.finish(exit_code)
            wandb.teardown()  # its service has read this run's folders from the environment


def _start(config: WandbConfig, folder: Path, job_type: str, name: str, facts: dict[str, Any]) -> wandb.Run:
    try:
        return wandb.init(
            dir=folder,
            project=config.project,
            entity=config.entity,
            group=config.group,
            name=config.name or name,
            job_type=job_type,
            config=facts,
            mode=cast(Any, config.mode),  # the schema has checked it; Hydra cannot hold a Literal
            # Capturing the console would garble the progress bar. Online, wandb is left to print the run's address.
            settings=wandb.Settings(silent=config.mode != "online", console="off"),
        )
    except wandb.Error as error:
        raise UserError(f"wandb could not start: {error}") from error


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
