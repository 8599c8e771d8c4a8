"""The online softmax and its gradient, one block of scores at a time."""

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import Band
from flashgpt.kernels.flash.schedule import Sizes, Tile
from flashgpt.kernels.flash.scores import LOG2_E, Rules, Site, drop


@triton.jit
def softmax_step(
    rules: Rules, scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, FUSED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The block's weights, the new maximum and sum, and the factor that rescales what was accumulated before."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    reference = tl.where(new_max == -float("inf"), 0.0, new_max)
    weights = weigh(rules, scores, reference, FUSED)
    rescale = tl.exp2((row_max - reference) * (rules.unit * LOG2_E))
    return weights, new_max, row_sum * rescale + tl.sum(weights, 1), rescale


@triton.jit
def weigh(rules: Rules, scores: tl.tensor, reference: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    """exp(logits - reference). FUSED saves an instruction a score, but can overflow once logits pass 2^27."""
    unit = rules.unit * LOG2_E
    if FUSED:
        return tl.exp2(scores * unit - (reference * unit)[:, None])
    else:
        return tl.exp2((scores - reference[:, None]) * unit)


@triton.jit
def finish_rows(
    rules: Rules, sizes: Sizes, tile: Tile, head: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns the accumulator into the output, and the log-sum-exp."""
    lse = row_max * rules.unit + tl.log(row_sum)
    factor = 1.0 / row_sum
    if rules.sinks is not None:
        sink = tl.where(tile.sequence < sizes.sequences, tl.load(rules.sinks + head).to(tl.float32), -float("inf"))
        top = tl.maximum(lse, sink)
        top = tl.where(top == -float("inf"), 0.0, top)
        share = tl.exp(lse - top)
        total = share + tl.exp(sink - top)
        factor *= tl.where(share == 0.0, 0.0, share / total)
        lse = top + tl.log(total)
    if rules.dropout is not None:
        factor *= rules.dropout.gain
    return tl.where(row_sum == 0.0, 0.0, factor), lse


@triton.jit
def delta_of(out: tl.tensor, dout: tl.tensor) -> tl.tensor:
    return tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)


@triton.jit
def store_delta(
    total: tl.tensor, lse: tl.tensor, dlse: tl.tensor, delta: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Complete `delta_of` with the gradient of the log-sum-exp, if there is one; store and return it."""
    if dlse is not None:
        total -= tl.load(dlse + index, inside)
    total = tl.where(tl.load(lse + index, inside, -float("inf")) == -float("inf"), 0.0, total)
    tl.store(delta + index, total, inside)
    return total


@triton.jit
def load_offset(rules: Rules, lse: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Each query's log-sum-exp, as `probabilities` takes it."""
    offset = tl.load(lse + index, inside, -float("inf"))
    offset = tl.where(offset == -float("inf"), float("inf"), offset)  # a query that sees nothing weighs nothing
    return offset * LOG2_E if rules.bias is None else offset


@triton.jit
def load_statistics(
    rules: Rules, lse: tl.tensor, delta: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return load_offset(rules, lse, index, inside), tl.load(delta + index, inside, 0.0)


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
def finish_gradient(total: tl.tensor, factor: tl.tensor, band: Band) -> tl.tensor:
    """Apply the factor that the steps left out. Tokens with nothing to see are padding, and may have held NaN."""
    return tl.where(band.other_length > 0, total * factor, 0.0)


@triton.jit
def finish_key_gradients(rules: Rules, dk: tl.tensor, dv: tl.tensor, band: Band) -> tuple[tl.tensor, tl.tensor]:
    gain = 1.0 if rules.dropout is None else rules.dropout.gain
    return finish_gradient(dk, rules.scale, band), finish_gradient(dv, gain, band)
