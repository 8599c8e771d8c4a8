"""The ranges that a key's value can be held to. None, which leaves a key unset, is within all of them."""

import math
from collections.abc import Collection

from flashgpt.errors import UserError


def check_range(key: str, value: float | None, low: float, below: float = math.inf) -> None:
    if value is not None and not low <= value < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise UserError(f"{key} must be at least {low}{upper}, not {value}")


def check_positive(key: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise UserError(f"{key} must be above 0, not {value}")


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key} must be one of {', '.join(choices)}, not {value!r}")
