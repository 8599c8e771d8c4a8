"""The processes that train one model together: those that torchrun has started, or just this one."""

import atexit
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from flashgpt.errors import UserError
from flashgpt.hardware import Hardware
from flashgpt.model import GPT

Result = TypeVar("Result")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    is_distributed: bool = False

    @property
    def is_leader(self) -> bool:
        """The leader alone prints, writes files and talks to wandb."""
        return self.rank == 0

    def parallelize(self, model: GPT, strategy: str, device: torch.device) -> nn.Module:
        """The module to call for a training step. Its gradients are the mean over the ranks."""
        if not self.is_distributed:
            return model
        if strategy == "ddp":
            return DistributedDataParallel(model, gradient_as_bucket_view=True)
        mesh = init_device_mesh(device.type, (self.size,))
        for module in (*model.blocks, model):
            # The root too, or validation, which has no backward pass, would leave its weights gathered.
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        if self.is_distributed:
            dist.all_reduce(values)
        return values

    def largest(self, value: int) -> int:
        """Agreed on between the CPUs, so that none waits for its GPU."""
        if not self.is_distributed:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def on_leader(self, work: Callable[[], Result]) -> Result:
        """The leader does `work`. Every rank gets its result or its failure, so that none is left waiting."""
        if not self.is_distributed:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, src=0, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise UserError(outcome[1])
        return outcome[0]


ALONE = World()


@contextmanager
def join_world(device: str) -> Iterator[World]:
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield ALONE
        return
    if on_gpu := Hardware.select(device, "fp32").is_gpu:
        if (local_rank := int(os.environ["LOCAL_RANK"])) >= (gpus := torch.cuda.device_count()):
            raise UserError(f"every rank needs a GPU, and there are {gpus}: lower torchrun's --nproc-per-node")
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    atexit.register(_leave_world)
    try:
        yield World(dist.get_rank(), dist.get_world_size(), is_distributed=True)
    except BaseException as error:
        if not isinstance(error, UserError):  # the peers may be inside a collective, and leaving would wait for them
            atexit.unregister(_leave_world)
        raise


def _leave_world() -> None:
    """The group must outlive DDP, which would free it while holding the GIL that gloo's threads need to finish."""
    gc.collect()
    dist.destroy_process_group()
