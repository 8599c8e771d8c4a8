"""FlexAttention, compiled for one case.

Its functions are traced into the kernel, so they leave out every sum with zero: a peer gets no needless work.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from flashgpt.bench.inputs import Inputs, key_ranges, reach

BLOCK = 128


def compile_flex(inputs: Inputs) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # each case is one compilation
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return partial(compiled, score_mod=score_mod(inputs), block_mask=block_mask(inputs), enable_gqa=inputs.is_grouped)


def score_mod(inputs: Inputs) -> Callable[..., Tensor] | None:
    softcap, causal = inputs.options.softcap, inputs.options.causal
    bias, slopes, shift = inputs.bias, inputs.slopes, inputs.shift

    def modify(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[0, head, i, j]
        if slopes is not None:
            distance = (i + shift if shift else i) - j
            score = score - slopes[head] * (distance if causal else distance.abs())
        return score

    return None if softcap is None and bias is None and slopes is None else modify


def block_mask(inputs: Inputs) -> BlockMask | None:
    """What `create_block_mask` gives, without the gigabytes that it spends on a queries x keys matrix."""
    options, device, shift = inputs.options, inputs.q.device, inputs.shift
    back, ahead = reach(options)
    if back is None and ahead is None and not options.documents:
        return None
    document = torch.repeat_interleave(torch.tensor(options.documents)).int().to(device) if options.documents else None

    def visible(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        position = i + shift if shift else i
        conditions = []
        if ahead is not None:
            conditions.append(j <= (position + ahead if ahead else position))
        if back is not None:
            conditions.append(position - j <= back)
        if document is not None:
            conditions.append(document[i] == document[j])
        result = conditions[0]
        for condition in conditions[1:]:
            result = result & condition
        return result

    first, last = key_ranges(inputs.keys, options)
    padding = (0, -inputs.queries % BLOCK)  # rows that see nothing
    first = F.pad(first, padding, value=inputs.keys).view(-1, BLOCK, 1)
    last = F.pad(last, padding, value=-1).view(-1, BLOCK, 1)
    starts = torch.arange(0, inputs.keys, BLOCK)
    touched = (first.amin(1) < starts + BLOCK) & (starts <= last.amax(1))
    full = (first.amax(1) <= starts) & (starts + BLOCK - 1 <= last.amin(1))
    return BlockMask.from_kv_blocks(
        *_list_blocks((touched & ~full).to(device)),
        *_list_blocks(full.to(device)),
        BLOCK_SIZE=BLOCK,
        mask_mod=visible,
        seq_lengths=(inputs.queries, inputs.keys),
    )


def _list_blocks(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are chosen, and their columns ahead of the others."""
    flags = chosen.int()[None, None]
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int().contiguous()
