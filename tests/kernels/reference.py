"""Attention written out again, one sequence at a time, sharing no code with the backends."""

import itertools
import math

import torch


def reference_attention(q, k, v, *, dtype=torch.float64, **options):
    """`(out, lse)` by plain PyTorch in `dtype`, for the options of `flashgpt.attention` and tensors with four axes.

    For dropout, pass `seed=next_dropout_seed(device)`, taken just before the call under test.
    """
    out, lse, _, _ = reference_parts(q, k, v, dtype=dtype, **options)
    return out, lse


def reference_parts(q, k, v, *, dtype, flash=False, sinks=None, dropout=0.0, seed=None, **options):
    """`(out, lse, largest score in size, sequences)`; each sequence is `(batch, rows, columns, weights, factors)`.

    With `flash`, the softmax and what follows are done in flash attention's arithmetic.
    """
    batch, heads, queries, _ = q.shape
    wide = torch.promote_types(dtype, torch.float32)
    keep = dropout_keep(seed, dropout, batch, heads, queries, k.shape[2]) if dropout else None
    inputs = [x for x in (q, k, v, options.get("bias"), sinks) if x is not None]
    nothing = sum(x[..., :0].sum() if x.ndim else x * 0 for x in inputs)  # gives unused inputs a gradient of zero
    out = q.new_zeros(batch, heads, queries, v.shape[3], dtype=dtype) + nothing.to(dtype)
    lse = q.new_full((batch, heads, queries), -math.inf, dtype=wide) + nothing.to(wide)
    key_head = torch.arange(heads, device=q.device) // max(heads // max(k.shape[1], 1), 1)
    largest, sequences = 0.0, []

    for b, rows, columns, scores in _scores(q, k[:, key_head], dtype, flash, **options):
        values = v[b, :, columns][key_head].to(dtype)
        sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.to(scores.dtype)
        logits = torch.cat([scores, sink[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
        alive = (logits > -math.inf).any(dim=-1, keepdim=True)
        logits = torch.where(alive, logits, 0)
        weights = logits.softmax(dim=-1) * alive
        factors = torch.ones_like(scores) if keep is None else keep[b, :, rows, columns].to(scores) / (1 - dropout)
        if flash:
            out[b, :, rows] = _FlashArithmetic.apply(logits, values, factors * alive)
        else:
            out[b, :, rows] = (weights[..., :-1] * factors) @ values
        lse[b, :, rows] = torch.where(alive[..., 0], logits.logsumexp(dim=-1), -math.inf)
        if weights.numel():  # a score with no weight cannot cost accuracy, however large it is
            largest = max(largest, torch.where(weights > 1e-9, logits, 0).abs().max().item())
        sequences.append((b, rows, columns, weights.detach(), factors))
    return out, lse, largest, sequences


def _scores(
    q, k, dtype, flash, *, causal=False, scale=None, window=(None, None), align="top_left", mask=None, bias=None,
    alibi_slopes=None, softcap=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    kv_starts=None, kv_lengths=None, deterministic=None, block_size=None,
):  # fmt: skip
    """For each sequence: its batch row, its queries, the keys that exist, and their scores."""
    batch, heads, queries, dim = q.shape
    pairs = (batch, heads, queries, k.shape[2])
    if cu_seqlens_q is None:
        spans = [(b, (0, queries), (0, k.shape[2])) for b in range(batch)]
    else:
        spans = zip(itertools.repeat(0), *(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)))

    for s, (b, (q_start, q_end), (k_start, k_end)) in enumerate(spans):
        keys = k_end - k_start if kv_lengths is None else int(kv_lengths[s])
        first = 0 if kv_starts is None else int(kv_starts[s])
        rows, columns = slice(q_start, q_end), slice(k_start + first, k_start + keys)
        p = torch.arange(q_end - q_start, device=q.device)[:, None]
        if align == "bottom_right":
            p = p + keys - (q_end - q_start)
        j = torch.arange(first, keys, device=q.device)

        factor = 1 / math.sqrt(dim) if scale is None else scale
        if flash:
            scores = _Round.apply(q[b, :, rows].float() @ k[b, :, columns].float().mT, dtype) * factor
        else:
            scores = (q[b, :, rows].to(dtype) * factor) @ k[b, :, columns].to(dtype).mT
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        if bias is not None:
            scores = scores + bias.to(scores.dtype).expand(pairs)[b, :, rows, columns]
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[s % len(alibi_slopes)]
            scores = scores - (slopes.double()[:, None, None] * (p - j).abs()).to(scores.dtype)

        visible = torch.ones_like(scores, dtype=torch.bool)
        if causal:
            visible &= j <= p
        if window[0] is not None:
            visible &= p - j <= window[0]
        if window[1] is not None:
            visible &= j - p <= window[1]
        if mask is not None:
            visible &= mask.expand(pairs)[b, :, rows, columns]
        yield b, rows, columns, torch.where(visible, scores, -math.inf)


class _Round(torch.autograd.Function):
    """Flash attention rounds the gradient of the scores before it multiplies with it."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).float(), None


class _FlashArithmetic(torch.autograd.Function):
    """Flash attention rounds the probabilities, and takes the softmax's row sums from the rounded output."""

    @staticmethod
    def forward(ctx, logits, values, factors):
        weights = logits.softmax(dim=-1)
        rounded = (weights[..., :-1] * factors).to(values.dtype).float()
        out = (rounded @ values.float()).to(values.dtype)
        ctx.save_for_backward(weights, rounded, values, factors, out)
        return out

    @staticmethod
    def backward(ctx, dout):
        weights, rounded, values, factors, out = ctx.saved_tensors
        dout = dout.float()
        dweights = torch.nn.functional.pad((dout @ values.float().mT) * factors, (0, 1))
        return weights * (dweights - (out * dout).sum(dim=-1, keepdim=True)), (rounded.mT @ dout).to(out.dtype), None


def next_dropout_seed(device):
    """The seed that the next call with dropout on `device` will draw."""
    device = torch.device(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def dropout_keep(seed, rate, batch, heads, queries, keys):
    """The mask, (batch, heads, queries, keys), in unsigned 32-bit arithmetic carried out in 64 bits."""
    words = 2**32

    def scramble(x):
        x = x % words * 0x2C1B3C6D % words
        x = (x ^ (x // 2**15)) * 0x297A2D39 % words
        return x ^ (x // 2**15)

    def count(n):
        return torch.arange(n, device=seed.device)

    first, second = (word % words for word in seed.tolist())
    stream = scramble(first + count(batch * heads)).view(batch, heads, 1, 1)
    rows = scramble(stream + count(queries)[:, None]) | 1
    columns = scramble((stream ^ second) + count(keys)) | 1
    product = rows * (columns % 2**16) + (rows * (columns // 2**16) % 2**16) * 2**16
    return (product + 2**31) % words >= min(int(rate * words), words - 1)
