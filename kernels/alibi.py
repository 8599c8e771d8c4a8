"""The slopes of ALiBi (Press, Smith and Lewis, "Train Short, Test Long")."""

import torch
from torch import Tensor

from flashgpt.kernels.checks import as_integer


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """One fp32 slope a head, for the `alibi_slopes` of `attention`.

    For a power of two they fall geometrically to 2 ** -8. Further heads take the slopes that lie between those.
    """
    heads = as_integer("heads", heads, 1)
    whole = 1 << (heads.bit_length() - 1)
    steps = [n + 1.0 for n in range(whole)] + [n + 0.5 for n in range(heads - whole)]
    return torch.tensor([2 ** (-8 * step / whole) for step in steps], dtype=torch.float32, device=device)
