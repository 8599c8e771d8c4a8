"""The softmax backwards, one block of scores at a time, from two numbers for each query."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import Band
from flashgpt.kernels.flash.blocks import split_in_three
from flashgpt.kernels.flash.schedule import Schedule
from flashgpt.kernels.flash.scores import LOG2_E, Rules, Site, drop


class Statistics(NamedTuple):
    """Contiguous tensors with an entry for each query."""

    lse: Any
    dlse: Any = None
    delta: Any = None  # sum(out * dout) - dlse
    folded: Any = None  # eight bf16: -lse / scale and -delta, in a form that the tensor cores can add to products
    scale: Any = None


@triton.jit
def delta_of(out: tl.tensor, dout: tl.tensor) -> tl.tensor:
    return tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)


@triton.jit
def store_delta(
    statistics: Statistics, total: tl.tensor, lse: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Complete `delta_of` with the gradient of the log-sum-exp, if there is one; store and return it."""
    if statistics.dlse is not None:
        total -= tl.load(statistics.dlse + index, inside)
    sees_nothing = lse == -float("inf")
    total = tl.where(sees_nothing, 0.0, total)
    tl.store(statistics.delta + index, total, inside)
    if statistics.folded is not None:
        words = statistics.folded.to(tl.pointer_type(tl.int32)) + 4 * index
        store_parts(words, tl.where(sees_nothing, 0.0, -lse / statistics.scale), inside)
        store_parts(words + 2, -total, inside)
    return total


@triton.jit
def store_parts(words: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """Three bf16 that add up to `x` exactly, and a zero."""
    high, middle, low = [part.to(tl.int32, bitcast=True) for part in split_in_three(x)]
    tl.store(words, high | ((middle >> 16) & 0xFFFF), inside)
    tl.store(words + 1, low, inside)


@triton.jit
def load_lse(statistics: Statistics, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(statistics.lse + index, inside, -float("inf"))


@triton.jit
def offset_of(rules: Rules, lse: tl.tensor) -> tl.tensor:
    """The log-sum-exp, as `probabilities` takes it."""
    offset = tl.where(lse == -float("inf"), float("inf"), lse)  # a query that sees nothing weighs nothing
    return offset * LOG2_E if rules.bias is None else offset


@triton.jit
def load_statistics(rules: Rules, statistics: Statistics, index: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return offset_of(rules, load_lse(statistics, index, inside)), tl.load(statistics.delta + index, inside, 0.0)


@triton.jit
def probabilities(rules: Rules, scores: tl.tensor, offset: tl.tensor) -> tl.tensor:
    if rules.bias is None:
        return tl.exp2(scores * (rules.unit * LOG2_E) - offset)
    else:  # a bias may be the most negative float, which would overflow in base 2
        return tl.exp2((scores - offset) * LOG2_E)


@triton.jit
def logit_gradients(rules: Rules, site: Site, p: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """Back through dropout and the softmax."""
    if rules.dropout is not None:
        dp = drop(rules, site, dp) * rules.dropout.gain
    return p * (dp - delta)


@triton.jit
def finish_gradient(schedule: Schedule, band: Band, total: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Apply the factor that the steps left out. Packed tokens with nothing to see are padding, and may hold NaN."""
    return total * factor if schedule.tiles is None else tl.where(band.other_length > 0, total * factor, 0.0)


@triton.jit
def finish_key_gradients(schedule: Schedule, rules: Rules, band: Band, dk: tl.tensor, dv: tl.tensor) -> tl.tuple:
    gain = 1.0 if rules.dropout is None else rules.dropout.gain
    return finish_gradient(schedule, band, dk, rules.scale), finish_gradient(schedule, band, dv, gain)
