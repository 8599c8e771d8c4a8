"""Arguments for `check_attention` with any set of options turned on."""

import math

import torch

from flashgpt import alibi_slopes
from tests.kernels.support import DEVICE, indices, make_qkv, packing, pick, randn

OPTIONS = (
    "causal",
    "window",
    "bottom_right",
    "packed",
    "kv_starts",
    "kv_lengths",
    "mask",
    "bias",
    "alibi",
    "softcap",
    "sinks",
    "dropout",
    "dlse",
    "deterministic",
    "grouped",
)
SDPA_LACKS = {"softcap", "sinks", "dropout", "dlse", "deterministic"}


def make_case(on, dtype, dim=64, queries=None, heads=None):
    """Lengths are ragged, and memory that holds no token of a sequence holds NaN."""
    queries = queries or pick(135, 650)
    keys = queries + pick(22, 101) if queries > 16 else pick(400, 3001)
    heads = heads or pick(2, 12)
    arguments = {}
    if "packed" in on:
        q_lengths, k_lengths = [queries // 5, 0, queries, 1, 9], [keys // 3, 4, keys, 7, 0]
        batch, total_queries, total_keys = 1, sum(q_lengths) + 3, sum(k_lengths) + 2
        arguments |= packing(q_lengths, k_lengths)
        origins = [(0, start) for start in arguments["cu_seqlens_k"].tolist()]
    else:
        batch, total_queries, total_keys = 2, queries, keys
        k_lengths, origins = [keys] * batch, [(row, 0) for row in range(batch)]
    key_heads = max(heads // 3, 1) if "grouped" in on else heads
    q, k, v = make_qkv(batch, heads, total_queries, total_keys, dim, key_heads=key_heads, dtype=dtype)

    ends = [length - length // (3 + s) * ("kv_lengths" in on) for s, length in enumerate(k_lengths)]
    starts = [end // (4 + s) * ("kv_starts" in on) for s, end in enumerate(ends)]
    unused = torch.ones(batch, 1, total_keys, 1, dtype=torch.bool, device=DEVICE)
    for (row, origin), start, end in zip(origins, starts, ends, strict=False):
        unused[row, :, origin + start : origin + end] = False
    k, v = k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan)
    if "packed" in on:
        q[:, :, sum(q_lengths) :] = math.nan

    bias = randn(heads, total_queries, total_keys, dtype=dtype)
    mask = randn(batch, 1, total_queries, total_keys) > -0.8
    bias[0, 2], mask[:, :, 3] = -math.inf, False
    settings = {
        "causal": {"causal": True},
        "window": {"window": (keys // 4, keys // 9)},
        "bottom_right": {"align": "bottom_right"},
        "kv_starts": {"kv_starts": indices(starts)},
        "kv_lengths": {"kv_lengths": indices(ends)},
        "mask": {"mask": mask},
        "bias": {"bias": bias.masked_fill(randn(*bias.shape) > 1.5, -math.inf)},
        "alibi": {"alibi_slopes": alibi_slopes(heads, DEVICE) / (1 + randn(len(k_lengths), 1).abs())},
        "softcap": {"softcap": 2.5},
        "sinks": {"sinks": 2 + randn(heads)},
        "dropout": {"dropout": 0.3},
        "dlse": {"dlse": True},
        "deterministic": {"deterministic": True},
    }
    for option in on:
        arguments |= settings.get(option, {})
    return {"q": q, "k": k, "v": v, **arguments}
