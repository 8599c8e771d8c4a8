"""A model with its optimizer and its data, and the step that trains it."""

import math
from itertools import takewhile

import torch
from torch import Tensor

from flashgpt.config.schema import TrainConfig
from flashgpt.data.batches import Batch, Batches
from flashgpt.data.corpus import Corpus
from flashgpt.hardware import Hardware
from flashgpt.model import GPT, generate
from flashgpt.training.optimizer import build_optimizer


class Trainer:
    def __init__(self, config: TrainConfig, corpus: Corpus, weights_seed: int | None = None) -> None:
        """`config.seed` decides the batches and, unless `weights_seed` is given, the first weights and dropout."""
        self.config = config
        self.corpus = corpus
        self.hardware = Hardware.select(config.device, config.train.precision)
        self.batches = Batches(corpus, config.train.batch_size, config.model.context, config.seed, self.hardware.device)
        torch.manual_seed(config.seed if weights_seed is None else weights_seed)
        with self.hardware.device:
            self.model = GPT(config.model, corpus.tokenizer.vocab_size, config.attention)
        self.optimizer = build_optimizer(self.model, config.optimizer)
        self.scaler = torch.amp.GradScaler(self.hardware.device.type, enabled=self.hardware.precision == "fp16")

    @property
    def tokens_per_step(self) -> int:
        return self.batches.size * self.batches.context

    def step(self, batch: Batch, lr: float) -> Tensor:
        """One update. Returns the loss and the gradient norm still on the device: reading them would wait for it."""
        self.model.train()
        with self.hardware.autocast():
            loss = self.model.loss(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return torch.stack([loss.detach(), norm])

    @torch.no_grad()
    def validation_loss(self) -> float:
        self.model.eval()
        batches = list(self.batches.validation(self.config.train.eval_batches))
        with self.hardware.autocast():
            # The last batch may be smaller, so each counts by its tokens.
            total = sum(self.model.loss(*batch) * batch.targets.numel() for batch in batches)
        return float(total) / sum(batch.targets.numel() for batch in batches)

    def sample(self) -> str:
        """The prompt and the model's continuation of it. With no prompt, the model continues a line break."""
        options, tokenizer = self.config.sample, self.corpus.tokenizer
        prompt = tokenizer.encode(options.prompt or "\n").tolist()
        self.model.eval()
        with self.hardware.autocast():
            tokens = generate(
                self.model, prompt, options.tokens, temperature=options.temperature, seed=self.config.seed
            )
            return options.prompt + tokenizer.decode(
                takewhile(lambda token: token != tokenizer.end_of_document, tokens)
            )

    def attention_kernel(self) -> str:
        """The kernel that a step runs. Raises `UnsupportedError` if the backend cannot run this model here."""
        tokens = torch.zeros(self.batches.size, self.batches.context, dtype=torch.long, device=self.hardware.device)
        with self.hardware.autocast():
            return self.model.attention_kernel(tokens)
