"""Runs the three measurements of a comparison, in order."""

import math
from collections.abc import Callable, Iterator

from torch import Tensor

from flashgpt.comparison.curves import Curve, copy_weights, train_curve
from flashgpt.comparison.parity import ParityCheck, check_parity
from flashgpt.comparison.report import Report
from flashgpt.comparison.scaling import ScalingPoint, measure_scaling
from flashgpt.config.compare import COMPARABLE, CompareConfig
from flashgpt.data.corpus import Corpus
from flashgpt.errors import UserError
from flashgpt.hardware import is_out_of_memory
from flashgpt.training.facts import RunFacts
from flashgpt.training.trainer import Trainer

Announce = Callable[[str, int], Callable[[], None]]
"""Starts a stage, given its name and its number of parts, and returns the function to call after each part."""


def choose_backends(config: CompareConfig, corpus: Corpus) -> tuple[dict[str, str], dict[str, str]]:
    """The kernel of each backend that can run the config, plainest first, and the reason for each that cannot."""
    named = config.attention.backend
    wanted = config.compare.backends if named == "auto" else ["naive", named]
    if len(set(wanted)) < 2:
        raise UserError("a comparison needs two backends: name them with compare.backends=[naive,triton]")
    kernels, skipped = {}, {}
    for backend in sorted(set(wanted), key=COMPARABLE.index):
        try:
            kernels[backend] = Trainer(config.with_backend(backend), corpus).kernel
        except ValueError as error:
            skipped[backend] = str(error)
    if len(kernels) < 2:
        raise UserError(f"fewer than two backends can run this model: {_list_reasons(skipped)}")
    return kernels, skipped


def measure(
    config: CompareConfig, corpus: Corpus, kernels: dict[str, str], skipped: dict[str, str], announce: Announce
) -> Report:
    curves: list[Curve] = []
    weights, skipped = {}, dict(skipped)
    for backend in kernels:
        trainer = Trainer(config.with_backend(backend), corpus)
        is_baseline = not curves  # the first backend that gets to the end
        if is_baseline:
            facts, weights["initial"] = RunFacts.of(trainer), copy_weights(trainer)
        try:
            curves.append(_train(trainer, backend, announce))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            skipped[backend] = "out of memory at this batch size and context"
            continue
        if is_baseline:
            _check_finite(curves[0])
            weights["trained"] = copy_weights(trainer)
    del trainer  # its tensors would count towards the peaks measured below
    if not curves:
        raise UserError(f"no backend could train: {_list_reasons(skipped)}")

    other_seeds = list(_train_other_seeds(config.with_backend(curves[0].backend), corpus, announce))
    parity = list(_check_gradients(config, corpus, list(kernels), weights, announce))
    scaling = list(_time_contexts(config, corpus, kernels, announce))
    return Report(config, facts, curves, other_seeds, parity, scaling, skipped)


def _train(trainer: Trainer, name: str, announce: Announce) -> Curve:
    return train_curve(trainer, announce(f"training {name}", trainer.config.train.last_step))


def _train_other_seeds(config: CompareConfig, corpus: Corpus, announce: Announce) -> Iterator[Curve]:
    for seed in range(config.seed + 1, config.seed + 1 + config.compare.other_seeds):
        curve = _train(Trainer(config, corpus, weights_seed=seed), f"from seed {seed}", announce)
        _check_finite(curve)
        yield curve


def _check_gradients(
    config: CompareConfig,
    corpus: Corpus,
    backends: list[str],
    weights: dict[str, dict[str, Tensor]],
    announce: Announce,
) -> Iterator[ParityCheck]:
    advance = announce("checking gradients", len(weights))
    for label, state in weights.items():
        yield from check_parity(config, corpus, backends, state, label)
        advance()


def _time_contexts(
    config: CompareConfig, corpus: Corpus, kernels: dict[str, str], announce: Announce
) -> Iterator[ScalingPoint]:
    advance = announce("timing contexts", len(kernels) * len(set(config.compare.contexts)))
    for backend, kernel in kernels.items():
        for point in measure_scaling(config, corpus, backend, kernel):
            yield point
            advance()


def _check_finite(yardstick: Curve) -> None:
    if not all(map(math.isfinite, [*yardstick.losses, yardstick.val_loss])):
        raise UserError(f"{yardstick.backend} diverges, so there is nothing to compare with: try a lower optimizer.lr")


def _list_reasons(skipped: dict[str, str]) -> str:
    return "; ".join(f"{backend}: {reason}" for backend, reason in skipped.items())
