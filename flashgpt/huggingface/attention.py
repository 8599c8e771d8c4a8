"""The attention function that the layers of `transformers` call.

Models take our name for a kind of flash attention. Some therefore build no mask, and describe it in arguments instead.
"""

from typing import Any

import torch
from torch import Tensor, nn

from flashgpt.huggingface.masks import Visibility
from flashgpt.kernels.adapters.flash_attn import as_bound, as_window
from flashgpt.kernels.attention import attention
from flashgpt.kernels.problem import UnsupportedError

# A layer passes on all of its model's keyword arguments. These would change the result.
REFUSED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each token",
    "read_index": "continuous batching",
    "block_table": "continuous batching",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """(batch, heads, seq, dim) in; (batch, seq, heads, dim) out, and no attention weights."""
    _refuse_unsupported(others, attention_mask is not None, query.shape[2])
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = _visibility(attention_mask, query, key, causal, sliding_window)
    if others.get("cu_seq_lens_q") is not None and "cu_seqlens_q" not in options:
        options |= _given_packing(options, others)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if query.shape[0] != key.shape[0] and query.shape[0] == 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)

    batch, heads, queries, _ = query.shape
    if "cu_seqlens_q" in options and batch > 1:
        if "bias" in options:
            raise UnsupportedError("flashgpt takes packed sequences with a position bias only in a batch of one row")
        query, key, value = (x.transpose(0, 1).flatten(1, 2).unsqueeze(0) for x in (query, key, value))
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    out = attention(query, key, value, deterministic=deterministic or None, **scores, **options)
    return out.transpose(1, 2).contiguous().view(batch, queries, heads, value.shape[3]), None


def _refuse_unsupported(arguments: dict[str, Any], has_mask: bool, queries: int) -> None:
    for name, feature in REFUSED.items():
        if arguments.get(name) is not None:
            raise UnsupportedError(f"flashgpt does not support {feature} ({name}): use attn_implementation='eager'")
    if arguments.get("output_attentions"):
        raise UnsupportedError("flashgpt has no weights for output_attentions: use attn_implementation='eager'")
    positions = arguments.get("position_ids")
    if not has_mask and "cu_seq_lens_q" not in arguments and positions is not None and positions.shape == (queries, 2):
        # Pixtral in transformers 5.17 leaves flash attention to tell its images apart by their patches' coordinates.
        raise UnsupportedError("this model does not say where its images end: upgrade transformers")


def _visibility(
    mask: Visibility | Tensor | None, query: Tensor, key: Tensor, causal: bool, window: int | tuple[int, int] | None
) -> dict[str, Any]:
    if isinstance(mask, Visibility):
        _check_lengths(mask, query.shape[2], key.shape[2])
        if window is None or mask.options["window"] != (None, None):
            return dict(mask.options)
        if not mask.options["causal"] and query.shape[2] != key.shape[2]:
            raise UnsupportedError("flashgpt cannot place a sliding window that the mask lacks in cross-attention")
        return mask.options | {"window": _window(window)}
    if mask is not None and mask.ndim != 2:  # a dense mask says everything, as it does to eager attention
        return {"mask" if mask.dtype == torch.bool else "bias": mask}
    options = {"causal": causal, "window": _window(window), "align": "bottom_right"}
    return options if mask is None else options | {"mask": mask.bool()[:, None, None, :]}


def _check_lengths(mask: Visibility, queries: int, keys: int) -> None:
    """A dense mask of the wrong size would fail to broadcast. Its options would just give a wrong result."""
    options, made_for = mask.options, mask.shape[2:]
    if options["causal"] or options["window"] != (None, None) or "cu_seqlens_q" in options:
        fits = made_for == (queries, keys)
    else:
        fits = made_for[1] == keys or not _has_tensors(options)
    if not fits:
        raise ValueError(f"the attention mask is for {made_for} queries and keys, but there are {(queries, keys)}")


def _has_tensors(options: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) for value in options.values())


def _window(size: int | tuple[int, int] | None) -> tuple[int | None, int | None]:
    """One number counts the query itself, and a pair is FlashAttention's."""
    if size is None:
        return None, None
    return as_window(size) if isinstance(size, tuple) else (size - 1, size - 1)


def _given_packing(options: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    if _has_tensors(options):
        raise UnsupportedError("cu_seq_lens_q cannot be combined with padding, a dense mask or a static cache")
    return {
        "cu_seqlens_q": arguments["cu_seq_lens_q"],
        "cu_seqlens_k": arguments.get("cu_seq_lens_k"),
        "max_seqlen_q": as_bound(arguments.get("max_length_q")),
        "max_seqlen_k": as_bound(arguments.get("max_length_k")),
    }
