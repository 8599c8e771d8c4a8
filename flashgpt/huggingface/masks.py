"""What a model builds once a forward pass in place of a dense mask: the options of `attention` that say the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from flashgpt.huggingface.patterns import Pattern, recognise
from flashgpt.kernels.problem import UnsupportedError

_PLAIN = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)


@dataclass(frozen=True)
class Visibility:
    """Travels through a model as its `attention_mask`, and has what `transformers` and `accelerate` ask of one."""

    shape: tuple[int, int, int, int]  # of the dense mask
    options: dict[str, Any]
    ndim = 4

    def to(self, device: torch.device, non_blocking: bool = False) -> "Visibility":
        moved = {name: x.to(device) for name, x in self.options.items() if isinstance(x, Tensor)}
        return Visibility(self.shape, self.options | moved)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError("this model computes with its attention mask, so it needs attn_implementation='eager'")

    __add__ = __radd__ = __getitem__ = _refuse
    dtype = property(_refuse)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visibility | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> Visibility | Tensor:
    """The mask function of `transformers`' interface. A pattern that has no options becomes a dense boolean mask."""
    if isinstance(attention_mask, Visibility):  # `generate` has built it ahead of a compiled step
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    shift = q_offset - kv_offset  # query i stands at key i + shift; a static cache keeps this on the device
    if attention_mask is None and mask_function in _PLAIN:  # the compiler can follow this much
        options = _alignment(Pattern(causal=mask_function is masking_utils.causal_mask_function), shape, shift, device)
    else:
        options = _read_options(mask_function, attention_mask, shape, shift, kv_offset, device)
    if options is not None:
        return Visibility(shape, options)
    sizes: tuple[int, int, int, Any, int] = (batch_size, q_length, kv_length, q_offset, kv_offset)
    dense: Any = masking_utils.sdpa_mask(
        *sizes, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
    )
    return dense


def _alignment(
    pattern: Pattern, shape: tuple[int, ...], shift: int | Tensor, device: torch.device | str
) -> dict[str, Any] | None:
    """The pattern's options, with the queries put in their place among the keys."""
    batch, _, queries, keys = shape
    options: dict[str, Any] = {"causal": pattern.causal, "window": pattern.window}
    if not pattern.causal and pattern.window == (None, None):
        return options
    if not isinstance(shift, Tensor):
        if shift == 0:
            return options
        if shift + queries == keys:
            return options | {"align": "bottom_right"}
        if not 0 <= shift + queries <= keys:
            return None
    if not pattern.causal:
        return None
    # The slots of a static cache that lie after the last query are hidden from all of them.
    lengths = torch.full((batch,), queries, device=device) + shift
    return options | {"align": "bottom_right", "kv_lengths": lengths}


@torch.compiler.disable
def _read_options(
    mask_function: Callable[..., Any],
    padding: Tensor | None,
    shape: tuple[int, ...],
    shift: int | Tensor,
    kv_offset: int,
    device: torch.device | str,
) -> dict[str, Any] | None:
    """Waits for the GPU once if there is padding or packing."""
    _, _, queries, keys = shape
    pattern = recognise(mask_function)
    if pattern is None or (options := _alignment(pattern, shape, shift, device)) is None:
        return None
    if pattern.sequence_ids is not None:
        is_self_attention = padding is None and queries == keys and "align" not in options
        return options | _packing(pattern.sequence_ids) if is_self_attention else None
    if padding is None:
        return options
    if padding.ndim != 2:
        return None
    kept = F.pad(padding, (0, max(kv_offset + keys - padding.shape[1], 0)))[:, kv_offset : kv_offset + keys]
    return options | _padding(kept.expand(shape[0], keys), options.get("kv_lengths"), "align" in options)


def _packing(sequence_ids: Tensor) -> dict[str, Any]:
    """The offsets of the sequences in all rows laid end to end."""
    batch, length = sequence_ids.shape
    is_first = F.pad(sequence_ids.diff() != 0, (1, 0), value=True)
    offsets = F.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    if len(offsets) == batch + 1:
        return {}
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": length, "max_seqlen_k": length}


def _padding(kept: Tensor, lengths: Tensor | None, end_is_fixed: bool) -> dict[str, Any]:
    """Where each row's keys start and end or, if some in between are hidden, a mask with one entry a key."""
    keys = kept.shape[1]
    j = torch.arange(keys, device=kept.device)
    if lengths is not None:
        kept = kept & (j < lengths[:, None])
    counts = kept.sum(dim=1)
    if end_is_fixed:  # it also says where the queries stand
        ends = torch.full_like(counts, keys) if lengths is None else lengths
    else:
        ends = (kept.cumsum(dim=1) == 0).sum(dim=1) + counts
    starts = ends - counts
    holes = kept != ((j >= starts[:, None]) & (j < ends[:, None]))
    has_holes, starts_late, ends_early = torch.stack([holes.any(), starts.any(), (ends < keys).any()]).tolist()
    if has_holes:
        return {"mask": kept[:, None, None, :]}
    return ({"kv_starts": starts} if starts_late else {}) | ({"kv_lengths": ends} if ends_early else {})
