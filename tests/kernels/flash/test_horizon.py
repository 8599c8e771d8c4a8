"""Under ALiBi, keys that are too far away to weigh anything are skipped, and no others."""

import math

import pytest
import torch

pytest.importorskip("triton")

from flashgpt import attention
from flashgpt.kernels.flash import horizon
from tests.kernels.accuracy import check_attention
from tests.kernels.support import BF16, DEVICE, FP32, make_qkv, packing

LENGTH = 397


@pytest.fixture(autouse=True)
def at_any_length(monkeypatch):
    monkeypatch.setattr(horizon, "SHORTEST_BAND", 1)


def slopes(*values):
    return torch.tensor(values, device=DEVICE)


def test_far_keys_are_not_read():
    q, k, v = make_qkv(1, 1, LENGTH)
    v[:, :, 0] = math.nan
    out = attention(q, k, v, causal=True, alibi_slopes=slopes(4.0), backend="triton")
    assert out[:, :, 0].isnan().all()
    assert out[:, :, 256:].isfinite().all()


@pytest.mark.parametrize(("dtype", "causal"), [(BF16, True), (FP32, False)], ids=str)
def test_heads_of_one_group_keep_the_farthest_horizon(dtype, causal):
    qkv = make_qkv(1, 4, LENGTH, key_heads=2, dtype=dtype)
    check_attention(*qkv, causal=causal, alibi_slopes=slopes(8.0, 2.0, 8.0, 0.01), backend="triton")


@pytest.mark.parametrize("slope", [0.0, -0.05])
def test_a_slope_that_does_not_fall_hides_nothing(slope):
    check_attention(*make_qkv(1, 1, LENGTH), causal=True, alibi_slopes=slopes(slope), backend="triton")


def test_a_far_key_with_a_large_score_is_seen():
    q, k, v = make_qkv(1, 1, LENGTH)
    q[..., 0], k[..., 0], k[:, :, 0, 0] = 64, 0, 256
    check_attention(q, k, v, causal=True, alibi_slopes=slopes(4.0), backend="triton")


def test_queries_with_no_key_at_their_own_position_see_the_nearest():
    qkv = make_qkv(1, 1, LENGTH, 60)
    check_attention(*qkv, causal=True, alibi_slopes=slopes(2.0), backend="triton")


def test_packed_sequences_have_their_own_slopes():
    options = packing([LENGTH - 7, 0, LENGTH]) | {"alibi_slopes": slopes([0.01], [1.0], [4.0])}
    check_attention(*make_qkv(1, 1, 2 * LENGTH), causal=True, **options, backend="triton")
