"""A trainer's state into a checkpoint and back, however its tensors are sharded."""

import warnings
from pathlib import Path
from typing import Any, cast

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from flashgpt.checkpoint import OPTIMIZER_FILE, WEIGHTS_FILE, Checkpoint
from flashgpt.errors import UserError
from flashgpt.training.trainer import Trainer


def save_state(trainer: Trainer, folder: Path, metrics: dict[str, Any]) -> None:
    """Every rank calls this. The leader gathers whole tensors in its CPU's memory, one at a time, and writes them."""
    weights, optimizer = _tensors(trainer, StateDictOptions(full_state_dict=True, cpu_offload=True))
    step, corpus, scaler = trainer.steps_done, trainer.corpus, trainer.scaler.state_dict()
    loss_scaler = {"scale": scaler["scale"], "steps_since_change": scaler["_growth_tracker"]} if scaler else {}

    def write() -> None:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise UserError(f"the weights are not finite after step {step}, and were not saved: lower optimizer.lr")
        config = trainer.config.anchored()
        checkpoint = Checkpoint(folder, step, config, corpus.summary, corpus.tokenizer, metrics, loss_scaler)
        checkpoint.write(weights, optimizer)

    trainer.world.on_leader(write)


def load_state(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Each rank reads its own slices straight into its live tensors, so the device never holds a second copy."""
    weights, optimizer = _tensors(trainer, StateDictOptions())
    checkpoint.check_tensors(WEIGHTS_FILE, weights)
    checkpoint.check_tensors(OPTIMIZER_FILE, optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        # Unlike the default reader, this one takes safetensors and unpickles nothing.
        dcp.load(weights | optimizer, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint.folder)), no_dist=True)
    trainer.steps_done = checkpoint.step
    if (saved := checkpoint.loss_scaler) and trainer.scaler.is_enabled():
        restored = {"scale": saved["scale"], "_growth_tracker": saved["steps_since_change"]}
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | restored)


def _tensors(trainer: Trainer, options: StateDictOptions) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights by name, and the optimizer's state by the weight's name and its own, such as `exp_avg`."""
    weights, optimizer = cast(Any, get_state_dict(trainer.model, trainer.optimizer, options=options))
    states = optimizer.get("state", {})  # only the leader receives what is gathered
    return weights, {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}
