"""The accuracy rule is tight enough to catch a small fault."""

import math

import pytest
import torch

from flashgpt import attention
from tests.kernels.accuracy import check_attention
from tests.kernels.support import BF16, FP16, FP32, make_qkv


@pytest.mark.parametrize(("dtype", "fault"), [(BF16, 2e-2), (FP16, 3e-3), (FP32, 3e-5)], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_gradient_that_is_slightly_off_is_named(dtype, fault, name):
    def faulty(**arguments):
        arguments[name].register_hook(lambda gradient: gradient * (1 + fault))
        return attention(**arguments)

    with pytest.raises(AssertionError, match=f"^tiled d{name}: error"):
        check_attention(*make_qkv(1, 2, 300, dtype=dtype), causal=True, run=faulty, backend="tiled")


def test_a_window_that_is_one_key_too_wide_fails():
    def faulty(**arguments):
        return attention(**arguments | {"window": (201, 0)})

    with pytest.raises(AssertionError, match="tiled out: error"):
        check_attention(*make_qkv(1, 2, 300), window=(200, 0), run=faulty, backend="tiled")


def test_one_entry_that_is_not_finite_fails():
    def faulty(**arguments):
        out, lse = attention(**arguments)
        fault = torch.zeros_like(out)
        fault[0, 0, 3, 5] = math.nan
        return out + fault, lse

    with pytest.raises(AssertionError, match=r"out: 1 entries are not finite, the first at \[0, 0, 3, 5\]"):
        check_attention(*make_qkv(1, 1, 10), run=faulty, backend="tiled")
