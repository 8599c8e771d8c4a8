"""Reads the mask functions of `transformers`, closures over closures, back into what they were built from."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import masking_utils


@dataclass
class Pattern:
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    sequence_ids: Tensor | None = None  # (batch, tokens), where several sequences are packed in a row


def recognise(function: Callable[..., Any]) -> Pattern | None:
    """None unless every condition in `function` is one that `attention` has an option for."""
    pattern, has_window, is_remapped = Pattern(), False, False
    for name, captured in _conditions(function):
        if name == "causal_mask_function":
            pattern.causal = True
        elif name == "sliding_window_overlay" and not has_window:
            pattern.window, has_window = (captured["sliding_window"] - 1, None), True
        elif name == "sliding_window_bidirectional_overlay" and not has_window:
            pattern.window, has_window = (captured["sliding_window"], captured["sliding_window"]), True
        elif name == "packed_sequence_mask_function" and pattern.sequence_ids is None:
            pattern.sequence_ids = captured["packed_sequence_mask"]
        elif name == "remap_positions_for_packed_sequence":
            is_remapped = True  # positions that count from each sequence's start leave the distances in it as they are
        elif name != "bidirectional_mask_function":
            return None
    return None if is_remapped and pattern.sequence_ids is None else pattern


def _conditions(function: Callable[..., Any]) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """For each condition that must hold, the function of `masking_utils` that made it and the values it captured."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        yield None, {}
        return
    name = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {variable: cell.cell_contents for variable, cell in cells}
    if name == "and_masks":
        for part in captured["mask_functions"]:
            yield from _conditions(part)
        return
    yield name, captured
    if name == "remap_positions_for_packed_sequence":
        yield from _conditions(captured["mask_function"])
