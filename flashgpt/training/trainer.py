"""A model with its optimizer and its data, and the step that trains it."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from flashgpt.config.schema import TrainConfig
from flashgpt.data.batches import Batch, Windows
from flashgpt.data.corpus import Corpus
from flashgpt.hardware import Hardware
from flashgpt.model import GPT
from flashgpt.model.replay import Replayer
from flashgpt.trained import Trained
from flashgpt.training.optimizer import build_optimizer, set_rate
from flashgpt.training.world import ALONE, World


class Trainer:
    def __init__(
        self,
        config: TrainConfig,
        corpus: Corpus,
        world: World = ALONE,
        *,
        initial: Trained | None = None,
        weights_seed: int | None = None,
    ) -> None:
        """`config.seed` decides the batches and, unless `weights_seed` is given, the first weights and dropout.

        Raises `ValueError` if the attention backend cannot run this model here.
        """
        self.config, self.corpus, self.world = config, corpus, world
        self.hardware = Hardware.select(config.device, config.train.precision)
        self.weights_seed = config.seed if weights_seed is None else weights_seed
        self.steps_done = 0
        device, recompute = self.hardware.device, config.train.activation_checkpointing
        self.training_windows, self.validation_windows = (
            Windows(stream, config.context, device, config.data.document_mask, world.rank, world.size)
            for stream in (corpus.train, corpus.validation)
        )

        self.hardware.seed(self.weights_seed)
        with device:
            self.model = GPT(config.model, corpus.tokenizer.vocab_size, config.attention, recompute=recompute)
        if initial:
            initial.load_into(self.model)
        (row,) = self.training_windows.micro_batches(np.zeros(1, dtype=np.int64))
        with self.hardware.autocast():
            self.kernel = self.model.attention_kernel(row.tokens, row.documents)

        self.parallel_model = world.parallelize(self.model, config.train.parallel, device)
        recordable = self.hardware.is_gpu and not world.is_distributed
        self.replayer = Replayer(device, enabled=recordable and config.train.cuda_graph)
        self.optimizer = build_optimizer(self.model, config.optimizer, recordable=recordable)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.hardware.precision == "fp16")

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.context

    def batch(self, step: int) -> Batch:
        loop, windows = self.config.train, self.training_windows
        return windows.batch(windows.random_starts(loop.batch_size, self.config.seed, step), loop.micro_batch_size)

    def step(self, batch: Batch, lr: float) -> Tensor:
        """One update. Returns the loss and the gradient norm still on the device: reading them would wait for it.

        Both are this rank's estimates. Their means over the ranks are the batch's.
        """
        self.steps_done += 1
        self._seed_dropout()
        set_rate(self.optimizer, lr)
        return self.replayer.run(self._update, batch)

    def _update(self, batch: Batch) -> Tensor:
        self.model.train()
        loss = torch.zeros((), device=self.hardware.device)
        for part in batch.parts:
            with self._exchange_gradients(part is batch.parts[-1]):
                with self.hardware.autocast():
                    # Every token weighs the same, however the batch was divided.
                    share = self.parallel_model(*part) * (self.world.size / batch.targets)
                self.scaler.scale(share).backward()
            loss += share.detach()

        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm([w.grad for w in self.model.parameters() if w.grad is not None])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if clip := self.config.optimizer.clip:
            # Fused optimizers divide the gradients by this as they read them, which saves clipping its own pass.
            self.optimizer.grad_scale = ((norm + 1e-6) / clip).clamp(min=1)  # type: ignore[attr-defined]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.grad_scale = None  # type: ignore[attr-defined]
        self.optimizer.zero_grad()
        return torch.stack([loss, norm])

    @torch.no_grad()
    def validation_loss(self) -> float:
        loop, windows = self.config.train, self.validation_windows
        starts = windows.even_starts(loop.eval_windows)
        rows = min(loop.micro_batch_size or loop.batch_size, math.ceil(loop.batch_size / self.world.size))
        total = torch.zeros(1, dtype=torch.float64, device=self.hardware.device)
        self.model.eval()
        for part in windows.micro_batches(starts, rows):
            with self.hardware.autocast():
                total += self.model(*part)
        return float(self.world.sum(total)) / windows.count_targets(starts)

    def _seed_dropout(self) -> None:
        """Afresh at each step, so that a checkpoint needs no generator's state, which would differ by rank."""
        sequence = np.random.SeedSequence(self.weights_seed, spawn_key=(self.steps_done, self.world.rank))
        self.hardware.seed(int(sequence.generate_state(1, np.uint64)[0]))

    def _exchange_gradients(self, now: bool) -> AbstractContextManager[None]:
        """DDP need only do it once a step. FSDP does it for every part, or each rank would hold whole gradients."""
        model = self.parallel_model
        return model.no_sync() if isinstance(model, DistributedDataParallel) and not now else nullcontext()
