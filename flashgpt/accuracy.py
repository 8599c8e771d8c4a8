"""How `compare` and `bench` measure a result against its float64 reference."""

from torch import Tensor


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The L2 distance over the size of `exact` or, where that is zero, the distance itself."""
    return float((result.double() - exact).norm()) / (float(exact.norm()) or 1.0)
