"""Gradient parity: every parameter's gradient under every backend, against `naive` in float64."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashgpt.accuracy import relative_error
from flashgpt.config.compare import CompareConfig
from flashgpt.data.batches import MicroBatch, Windows
from flashgpt.data.corpus import Corpus
from flashgpt.hardware import Hardware
from flashgpt.model import GPT

FP32_LIMIT = 1e-4
# In 16 bits the whole model rounds, so a backend is held to a multiple of what PyTorch's own attention loses.
YARDSTICK_FACTOR = 2
# A few tokens decide the error on one batch, so two right kernels can differ by more than that factor there.
YARDSTICK_BATCHES = 8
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


class Setting(NamedTuple):
    backend: str
    precision: str
    plain: bool = False  # the model lacks what is beyond `sdpa`


class Gradients(NamedTuple):
    kernel: str  # the one that ran
    by_name: dict[str, Tensor]


class Errors(NamedTuple):
    kernel: str
    by_name: dict[str, float]


@dataclass(frozen=True)
class _Probe:
    """The gradients at fixed weights, in any setting."""

    config: CompareConfig
    vocab_size: int
    weights: Mapping[str, Tensor]
    device: torch.device

    def gradients(self, setting: Setting, batch: MicroBatch) -> Gradients:
        # The other dropout masks would differ between precisions; attention's is the same in every backend.
        model_config = replace(self.config.model, dropout=0.0, **(BEYOND_SDPA if setting.plain else {}))
        with self.device:
            model = GPT(model_config, self.vocab_size, self.config.with_backend(setting.backend).attention)
        model.load_state_dict({name: self.weights[name] for name in model.state_dict()})
        return _gradients(model, batch, Hardware(self.device, setting.precision))

    def mean_errors(self, settings: Iterable[Setting], batches: Sequence[MicroBatch]) -> dict[Setting, Errors]:
        means: dict[Setting, Errors] = {}
        distinct = dict.fromkeys(settings)
        references = {setting.plain: Setting("naive", "fp64", setting.plain) for setting in distinct}
        for batch in batches:
            exact = {plain: self.gradients(reference, batch).by_name for plain, reference in references.items()}
            for setting in distinct:
                kernel, found = self.gradients(setting, batch)
                mean = means.setdefault(setting, Errors(kernel, dict.fromkeys(found, 0.0)))
                for name, gradient in found.items():
                    mean.by_name[name] += relative_error(gradient, exact[setting.plain][name]) / len(batches)
        return means


def check_parity(
    config: CompareConfig, corpus: Corpus, backends: Sequence[str], weights: Mapping[str, Tensor], label: str
) -> list[ParityCheck]:
    """Checks `backends` on `weights`: in fp32, and in the training precision, where another kernel may run."""
    training = Hardware.select(config.device, config.train.precision)
    probe = _Probe(config, corpus.tokenizer.vocab_size, weights, training.device)
    rows, length = reference_batch_shape(config)
    windows = Windows(corpus.train, length, training.device, config.data.document_mask)
    starts = windows.random_starts(rows * YARDSTICK_BATCHES, config.seed, step=0)  # training starts at step 1
    batches = list(windows.micro_batches(starts, rows))
    is_beyond_sdpa = replace(config.model, **BEYOND_SDPA) != config.model
    checks = []
    for precision in dict.fromkeys(["fp32", training.precision]):
        checked = [Setting(backend, precision) for backend in backends]
        if precision == "fp32":
            measured = probe.mean_errors(checked, batches[:1])
            limits = dict.fromkeys(measured[checked[0]].by_name, FP32_LIMIT)
        else:
            naive, sdpa = Setting("naive", precision), Setting("sdpa", precision, plain=is_beyond_sdpa)
            measured = probe.mean_errors([*checked, naive, sdpa], batches)
            limits = _limits_beside(measured[naive].by_name, measured[sdpa].by_name)
        for setting in checked:
            kernel, found = measured[setting]
            errors = [GradientError(name, error, limits[name]) for name, error in found.items()]
            checks.append(ParityCheck(setting.backend, kernel, label, precision, (rows, length), errors))
    return checks


def _limits_beside(naive: Mapping[str, float], sdpa: Mapping[str, float]) -> dict[str, float]:
    largest = max(sdpa.values())
    return {name: YARDSTICK_FACTOR * max(error, sdpa.get(name, largest)) for name, error in naive.items()}


def reference_batch_shape(config: CompareConfig) -> tuple[int, int]:
    """The training batch, with fewer rows and then shorter ones until the reference fits `compare.parity_gib`."""
    model = config.model
    scores = int(config.compare.parity_gib * 2**30) // (REFERENCE_BYTES_PER_SCORE * model.layers * model.heads)
    length = min(config.context, max(2, math.isqrt(scores)))
    return min(config.train.batch_size, max(1, scores // length**2)), length


def _gradients(model: GPT, batch: MicroBatch, hardware: Hardware) -> Gradients:
    model.to(torch.promote_types(hardware.dtype, torch.float32))
    hardware.seed(0)
    scale = FP16_LOSS_SCALE if hardware.precision == "fp16" else 1
    with hardware.autocast():
        kernel = model.attention_kernel(batch.tokens, batch.documents)
        loss = model(*batch) / batch.targets.numel()
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients: dict[str, Tensor] = {}
    for name, scaled in zip(names, torch.autograd.grad(loss * scale, parameters), strict=True):
        gradient = scaled / scale
        if name.endswith(".qkv.weight"):  # taken whole, the large gradient of v would hide a fault in dq or dk
            parts = gradient.split(model.config.qkv_widths)
            gradients |= {f"{name}[{letter}]": part for letter, part in zip("qkv", parts, strict=True)}
        else:
            gradients[name] = gradient
    return Gradients(kernel, gradients)
