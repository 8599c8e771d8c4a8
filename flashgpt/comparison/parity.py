"""Gradient parity: every parameter's gradient under every backend, against `naive` in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flashgpt.config.schema import CompareConfig
from flashgpt.data.batches import Batch, Batches
from flashgpt.data.corpus import Corpus
from flashgpt.hardware import Hardware
from flashgpt.kernels.problem import UnsupportedError
from flashgpt.model import GPT

FP32_LIMIT = 1e-4
# In 16 bits the whole model rounds, so a backend is held to a multiple of what PyTorch's own attention loses.
YARDSTICKS = ("naive", "sdpa")
YARDSTICK_FACTOR = 2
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
    batch = Batches(corpus, rows, length, config.seed, training.device).train(step=0)  # training starts at step 1

    def run(backend: str, precision: str) -> tuple[str, dict[str, Tensor]]:
        with training.device:
            model = GPT(config.model, corpus.tokenizer.vocab_size, config.with_backend(backend).attention)
        model.load_state_dict(weights)
        return _gradients(model, batch, Hardware(training.device, precision))

    _, reference = run("naive", "fp64")
    checks = []
    for precision in dict.fromkeys(["fp32", training.precision]):
        kernels, distances = {}, {}
        for backend in dict.fromkeys([*backends, *(() if precision == "fp32" else YARDSTICKS)]):
            try:
                kernels[backend], gradients = run(backend, precision)
            except UnsupportedError:
                if backend in backends:
                    raise
                continue
            distances[backend] = {name: _relative_error(gradients[name], reference[name]) for name in reference}
        for backend in backends:
            errors = [
                GradientError(name, error, _limit(name, precision, distances))
                for name, error in distances[backend].items()
            ]
            checks.append(ParityCheck(backend, kernels[backend], label, precision, batch_shape, errors))
    return checks


def reference_batch_shape(config: CompareConfig) -> tuple[int, int]:
    """The training batch, with fewer rows and then shorter ones until the reference fits `compare.parity_gib`."""
    model = config.model
    scores = int(config.compare.parity_gib * 2**30) // (REFERENCE_BYTES_PER_SCORE * model.layers * model.heads)
    length = min(model.context, max(2, math.isqrt(scores)))
    return min(config.train.batch_size, max(1, scores // length**2)), length


def _gradients(model: GPT, batch: Batch, hardware: Hardware) -> tuple[str, dict[str, Tensor]]:
    """The kernel that ran, and the gradients by name. Dropout is off."""
    model.to(torch.promote_types(hardware.dtype, torch.float32)).eval()
    scale = FP16_LOSS_SCALE if hardware.precision == "fp16" else 1
    with hardware.autocast():
        kernel = model.attention_kernel(batch.tokens)
        loss = model.loss(*batch)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients: dict[str, Tensor] = {}
    for name, scaled in zip(names, torch.autograd.grad(loss * scale, parameters), strict=True):
        gradient = scaled.double() / scale
        if name.endswith(".qkv.weight"):  # taken whole, the large gradient of v would hide a fault in dq or dk
            parts = gradient.split(model.config.qkv_widths)
            gradients |= {f"{name}[{letter}]": part for letter, part in zip("qkv", parts, strict=True)}
        else:
            gradients[name] = gradient
    return kernel, gradients


def _relative_error(gradient: Tensor, reference: Tensor) -> float:
    """Where the true gradient is zero, this is the absolute error."""
    return float((gradient - reference).norm()) / (float(reference.norm()) or 1.0)


def _limit(name: str, precision: str, distances: Mapping[str, Mapping[str, float]]) -> float:
    if precision == "fp32":
        return FP32_LIMIT
    return YARDSTICK_FACTOR * max(distances[backend][name] for backend in YARDSTICKS if backend in distances)
