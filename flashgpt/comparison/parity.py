"""Gradient parity: every parameter's gradient under every backend, against `naive` in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from flashgpt.config.compare import CompareConfig
from flashgpt.data.batches import MicroBatch, Windows
from flashgpt.data.corpus import Corpus
from flashgpt.hardware import Hardware
from flashgpt.model import GPT

FP32_LIMIT = 1e-4
# In 16 bits the whole model rounds, so a backend is held to a multiple of what PyTorch's own attention loses.
YARDSTICK_FACTOR = 2
# `sdpa` is measured with these off. Sinks, which it then has no gradient for, get its largest error.
BEYOND_SDPA: dict[str, Any] = {"softcap": None, "sinks": False, "attention_dropout": 0.0}
FP16_LOSS_SCALE = 1024  # keeps small gradients from rounding to zero, as the trainer's loss scaling does
REFERENCE_BYTES_PER_SCORE = 32  # four float64 matrices a head, between the two passes


@dataclass(frozen=True)
class GradientError:
    parameter: str
    error: float  # relative L2 distance to the reference
    limit: float

    @property
    def share_of_limit(self) -> float:
        if self.error == 0:
            return 0.0
        return self.error / self.limit if math.isfinite(self.error) and self.limit > 0 else math.inf


@dataclass(frozen=True)
class ParityCheck:
    backend: str
    kernel: str
    weights: str  # "initial" or "trained"
    precision: str
    batch_shape: tuple[int, int]
    errors: list[GradientError]

    @property
    def worst(self) -> GradientError:
        return max(self.errors, key=lambda error: error.share_of_limit)

    @property
    def passed(self) -> bool:
        return self.worst.share_of_limit <= 1


def check_parity(
    config: CompareConfig, corpus: Corpus, backends: Sequence[str], weights: Mapping[str, Tensor], label: str
) -> list[ParityCheck]:
    """Checks `backends` on `weights`: in fp32, and in the training precision, where another kernel may run."""
    training = Hardware.select(config.device, config.train.precision)
    rows, length = batch_shape = reference_batch_shape(config)
    windows = Windows(corpus.train, length, training.device, config.data.document_mask)
    (batch,) = windows.micro_batches(windows.random_starts(rows, config.seed, step=0))  # training starts at step 1

    @cache
    def run(backend: str, precision: str, plain: bool) -> tuple[str, dict[str, Tensor]]:
        # The other dropout masks would differ between precisions; attention's is the same in every backend.
        model_config = replace(config.model, dropout=0.0)
        if plain:
            model_config = replace(model_config, **BEYOND_SDPA)
        with training.device:
            model = GPT(model_config, corpus.tokenizer.vocab_size, config.with_backend(backend).attention)
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        return _gradients(model, batch, Hardware(training.device, precision))

    def distances(backend: str, precision: str, plain: bool = False) -> dict[str, float]:
        (_, gradients), (_, reference) = run(backend, precision, plain), run("naive", "fp64", plain)
        return {name: _relative_error(gradients[name], reference[name]) for name in reference}

    def limits(precision: str) -> dict[str, float]:
        naive = distances("naive", precision)
        if precision == "fp32":
            return dict.fromkeys(naive, FP32_LIMIT)
        sdpa = distances("sdpa", precision, plain=replace(config.model, **BEYOND_SDPA) != config.model)
        return {
            name: YARDSTICK_FACTOR * max(error, sdpa.get(name, max(sdpa.values()))) for name, error in naive.items()
        }

    checks = []
    for precision in dict.fromkeys(["fp32", training.precision]):
        limit = limits(precision)
        for backend in backends:
            errors = [GradientError(name, error, limit[name]) for name, error in distances(backend, precision).items()]
            checks.append(
                ParityCheck(backend, run(backend, precision, False)[0], label, precision, batch_shape, errors)
            )
    return checks


def reference_batch_shape(config: CompareConfig) -> tuple[int, int]:
    """The training batch, with fewer rows and then shorter ones until the reference fits `compare.parity_gib`."""
    model = config.model
    scores = int(config.compare.parity_gib * 2**30) // (REFERENCE_BYTES_PER_SCORE * model.layers * model.heads)
    length = min(config.context, max(2, math.isqrt(scores)))
    return min(config.train.batch_size, max(1, scores // length**2)), length


def _gradients(model: GPT, batch: MicroBatch, hardware: Hardware) -> tuple[str, dict[str, Tensor]]:
    """The kernel that ran, and the gradients by name."""
    model.to(torch.promote_types(hardware.dtype, torch.float32))
    hardware.seed(0)
    scale = FP16_LOSS_SCALE if hardware.precision == "fp16" else 1
    with hardware.autocast():
        kernel = model.attention_kernel(batch.tokens, batch.documents)
        loss = model(*batch) / batch.targets.numel()
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients: dict[str, Tensor] = {}
    for name, scaled in zip(names, torch.autograd.grad(loss * scale, parameters), strict=True):
        gradient = scaled.cpu() / scale
        if name.endswith(".qkv.weight"):  # taken whole, the large gradient of v would hide a fault in dq or dk
            parts = gradient.split(model.config.qkv_widths)
            gradients |= {f"{name}[{letter}]": part for letter, part in zip("qkv", parts, strict=True)}
        else:
            gradients[name] = gradient
    return kernel, gradients


def _relative_error(gradient: Tensor, reference: Tensor) -> float:
    """Where the true gradient is zero, this is the absolute error."""
    return float((gradient.double() - reference).norm()) / (float(reference.norm()) or 1.0)
