"""The cases of `attention`."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import torch

from flashgpt import alibi_slopes
from flashgpt.bench.case import BOTH, FORWARD, Case, Program
from flashgpt.bench.implementations import CPU_PEERS, GPU_PEERS, IMPLEMENTATIONS
from flashgpt.bench.inputs import Inputs, key_ranges
from flashgpt.bench.reference import attention_errors
from flashgpt.errors import UserError

BOTH_PASSES_FLOPS = 3.5  # two matrix products forward and five backward


@dataclass(frozen=True)
class AttentionCase(Case):
    """The shape is (batch, heads, length, dim)."""

    operator = "attention"

    def __post_init__(self) -> None:
        (batch, heads, length, _), options = self.shape, self.options
        if heads % (options.kv_heads or heads):
            raise UserError(f"options.kv_heads={options.kv_heads} does not divide {heads} heads")
        if (options.queries or length) > length:
            raise UserError(f"options.queries={options.queries} is more than the length, {length}")
        if options.documents and (batch, length) != (1, sum(options.documents)):
            raise UserError(f"options.documents needs a shape of batch 1 and length {sum(options.documents)}")
        if options.documents and (options.queries or options.bias):
            raise UserError("options.documents goes with neither options.queries nor options.bias")

    @property
    def variant(self) -> Hashable:
        options = replace(self.options, peaked=False, documents=[1] if self.options.documents else [])
        return super().variant, repr(options)

    def peers(self, device: torch.device) -> tuple[str, ...]:
        if self.options.deterministic:
            return ("default",)
        return GPU_PEERS if device.type == "cuda" else CPU_PEERS

    def work(self) -> dict[str, float]:
        batch, heads, length, dim = self.shape
        first, last = key_ranges(length, self.options)
        flops = 4 * batch * heads * dim * int((last - first + 1).sum())
        return {FORWARD: flops, BOTH: BOTH_PASSES_FLOPS * flops} if self.options.backward else {FORWARD: flops}

    def build(self, implementation: str, device: torch.device) -> Program:
        inputs = self.inputs(device)
        call = IMPLEMENTATIONS[implementation](inputs)
        passes: dict[str, Callable[[], object]] = {FORWARD: call.forward}
        if self.options.backward:
            leaves = inputs.leaves(call)
            with call.context():
                d_out = torch.randn_like(call.forward())
            passes[BOTH] = lambda: torch.autograd.grad(call.forward(), leaves, d_out)
        return Program(passes, partial(attention_errors, inputs, call), call.context, call.kernel)

    def inputs(self, device: torch.device) -> Inputs:
        (batch, heads, keys, dim), options = self.shape, self.options
        queries, kv_shape = options.queries or keys, (batch, keys, options.kv_heads or heads, dim)
        bias_shape = (1, heads, queries, keys) if options.bias else (0,)
        q, k, v, bias = self.draw(device, (batch, queries, heads, dim), kv_shape, kv_shape, bias_shape)
        if options.peaked:  # scores of 0 ± 3, and of 16 ± 6 for the first token
            q *= 3
            q[..., 0] += 8
            k[:, 0] = 0
            k[:, 0, :, 0] = 2 * math.sqrt(dim)
        slopes = alibi_slopes(heads, device) if options.alibi else None
        return Inputs(q, k, v, bias.requires_grad_(options.backward) if options.bias else None, slopes, options)
