"""Checks of single arguments. Each error names the argument and what was expected."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
BOOLEANS = (torch.bool,)


def check_tensor(name: str, x: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on the same device as the other tensors, {device}, got {x.device}")


def check_shape(name: str, x: Tensor, meaning: str, *shapes: tuple[int, ...]) -> None:
    for shape in shapes:
        if x.shape == shape:
            return
    expected = " or ".join(str(tuple(shape)) for shape in shapes)
    raise ValueError(f"{name} must have shape {expected}, {meaning}, got {tuple(x.shape)}")


def check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    trailing = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in trailing):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}, got shape {tuple(x.shape)}")


def check_heads(heads: int, key_heads: int) -> None:
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"the heads of k must divide the heads of q, got {key_heads} and {heads}")


def as_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    integer: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if integer < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return integer


def as_finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, Tensor) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def check_values(holds: Tensor, message: str, *, wait: bool) -> None:
    """Raise a ValueError unless `holds` is true throughout or, without waiting, fail an assertion on its device."""
    if not wait:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)
