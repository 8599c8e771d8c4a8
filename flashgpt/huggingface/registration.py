"""Makes `attn_implementation="flashgpt"` known to `transformers`."""

import functools
from collections.abc import Callable
from typing import Any

from flashgpt.huggingface.library import import_transformers
from flashgpt.kernels.problem import UnsupportedError

NAME = "flashgpt"


def register_transformers() -> None:
    """After this, models of `transformers` take `attn_implementation="flashgpt"`. Calling it again does nothing."""
    transformers = import_transformers()
    if NAME in transformers.AttentionInterface():
        return
    from flashgpt.huggingface.attention import attend  # these import `transformers`
    from flashgpt.huggingface.masks import describe_mask

    base = transformers.PreTrainedModel
    base._check_and_adjust_attn_implementation = _accepting_our_name(base._check_and_adjust_attn_implementation)
    transformers.AttentionMaskInterface.register(NAME, describe_mask)
    transformers.AttentionInterface.register(NAME, attend)


def _accepting_our_name(check: Callable[..., str]) -> Callable[..., str]:
    """`transformers` takes any name with "flash" in it for a kernel to fetch from the hub, or swaps it for one."""

    @functools.wraps(check)
    def check_or_accept(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation != NAME:
            return check(model, attn_implementation, *args, **kwargs)
        if not (model._supports_attention_backend or model._can_set_attn_implementation()):
            raise UnsupportedError(f"{type(model).__name__} computes attention itself, so it cannot use '{NAME}'")
        return NAME

    return check_or_accept
