"""Checks attention against float64, at a cost that is linear in the length.

The reference is computed for a spread of query rows, in every head and batch row. The output's gradient is zero in the
other rows, so the gradients are exact in full.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from flashgpt.bench.case import WrongResult, spread_rows
from flashgpt.bench.inputs import Call, Inputs

DROPOUT_SIGMAS = 6


def attention_errors(inputs: Inputs, call: Call) -> dict[str, float]:
    """The relative L2 error of the output and of each gradient."""
    rows = spread_rows(inputs.queries, inputs.q.device)
    kept = _find_kept_pairs(inputs, call, rows) if inputs.options.dropout else None
    d_out = torch.zeros_like(inputs.q)
    d_out[:, rows] = torch.randn_like(d_out[:, rows])
    results = _run(inputs, call, d_out)
    if not results["out"].isfinite().all():
        raise WrongResult("the output is not finite")
    results["out"] = results["out"][:, rows]

    visible, group = inputs.visible(rows), inputs.q.shape[2] // inputs.k.shape[2]
    # Summed over the heads: each result's squared error and squared size, and the dropped and the squared weight.
    squares: dict[str, Tensor] = defaultdict(lambda: rows.new_zeros(2, dtype=torch.float64))
    dropout_sums = rows.new_zeros(2, dtype=torch.float64)
    for kv_head in range(inputs.k.shape[2]):  # one at a time, to keep the matrices small
        heads, kv_heads = slice(kv_head * group, (kv_head + 1) * group), slice(kv_head, kv_head + 1)
        parts = {"dq": inputs.q[:, :, heads], "dk": inputs.k[:, :, kv_heads], "dv": inputs.v[:, :, kv_heads]}
        if inputs.bias is not None:
            parts["dbias"] = inputs.bias.transpose(1, 2)[:, :, heads]
        leaves = [part.detach().double().requires_grad_() for part in parts.values()]
        q, k, v, *bias = (leaf.transpose(1, 2) for leaf in leaves)
        weights = _scores(inputs, rows, heads, q, k, *bias).masked_fill(~visible, -math.inf).softmax(-1)
        if kept is not None:
            dropout_sums += torch.stack([(weights * ~kept[:, heads]).sum(), weights.square().sum()]).detach()
            weights = weights * kept[:, heads] / (1 - inputs.options.dropout)
        out = (weights @ v).transpose(1, 2)

        exact = {"out": out.detach()}
        if inputs.options.backward:
            exact |= zip(parts, torch.autograd.grad(out, leaves, d_out[:, rows, heads].double()), strict=True)
        for name, value in exact.items():
            result = results[name][:, :, kv_heads if name in ("dk", "dv") else heads]
            squares[name] += torch.stack([(result - value).square().sum(), value.square().sum()])

    if kept is not None:
        dropped_weight, squared_weight = dropout_sums.tolist()
        _check_dropout_rate(inputs.options.dropout, dropped_weight, squared_weight, math.prod(kept.shape[:3]))
    # A query that sees one key has no gradient. If all do, the error is measured against the size of the output.
    return {name: math.sqrt(error / (size or squares["out"][1])) for name, (error, size) in squares.items()}


def _scores(inputs: Inputs, rows: Tensor, heads: slice, q: Tensor, k: Tensor, bias: Tensor | None = None) -> Tensor:
    """(batch, heads, rows, keys), from tensors that hold only `heads`."""
    scores = q[:, :, rows] @ k.mT / math.sqrt(q.shape[3])
    if softcap := inputs.options.softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias[:, :, rows]
    if inputs.slopes is not None:
        scores = scores - inputs.slopes[heads, None, None].double() * inputs.distances(rows)
    return scores


def _run(inputs: Inputs, call: Call, d_out: Tensor) -> dict[str, Tensor]:
    """The implementation's results, each with its heads on the third axis."""
    out = _seeded_forward(call)
    results = {"out": _restore(call, out, inputs.q)}
    if inputs.options.backward:
        d_out = torch.empty_like(out).copy_(call.layout(d_out))
        dq, dk, dv, *d_bias = torch.autograd.grad(out, inputs.leaves(call), d_out)
        results["dq"] = _restore(call, dq, inputs.q)
        results["dk"], results["dv"] = _restore(call, dk, inputs.k), _restore(call, dv, inputs.v)
        if d_bias:
            results["dbias"] = d_bias[0].transpose(1, 2)
    return results


def _seeded_forward(call: Call) -> Tensor:
    torch.manual_seed(0)  # so that dropout draws the same mask each time
    return call.forward()


def _restore(call: Call, result: Tensor, like: Tensor) -> Tensor:
    restored = torch.empty_like(like)
    call.layout(restored).copy_(result.detach())
    return restored


def _find_kept_pairs(inputs: Inputs, call: Call, rows: Tensor) -> Tensor:
    """The implementation's own dropout mask, (batch, heads, rows, keys).

    With an identity matrix for a run of values and zeros for the rest, the output is those keys' weights.
    """
    v, dim = inputs.v, inputs.v.shape[3]
    original, runs = v.clone(), []
    for start in range(0, inputs.keys, dim):
        width = min(dim, inputs.keys - start)
        v.zero_()
        v[:, start : start + width] = torch.eye(width, dim, device=v.device)[:, None]
        runs.append(_restore(call, _seeded_forward(call), inputs.q)[:, rows, :, :width] != 0)
    v.copy_(original)
    return torch.cat(runs, dim=3).transpose(1, 2)


def _check_dropout_rate(rate: float, dropped_weight: float, squared_weight: float, rows: int) -> None:
    """Each row's weights sum to 1. The slack is for kernels that round the rate to 8 bits."""
    share, sigma = dropped_weight / rows, math.sqrt(rate * (1 - rate) * squared_weight) / rows
    if not abs(share - rate) <= DROPOUT_SIGMAS * sigma + 2**-8:
        raise WrongResult(f"dropout removes {share:.3f} of the weight, not {rate}")
