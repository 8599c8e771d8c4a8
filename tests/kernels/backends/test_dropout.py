"""The mask's statistics, and that every backend draws the same one. Bounds are five standard deviations."""

import math

import pytest
import torch

from flashgpt import attention
from flashgpt.kernels.backends.dropout import draw_seed, keep_mask
from tests.kernels.reference import dropout_keep, next_dropout_seed
from tests.kernels.support import BF16, DEVICE, indices, make_qkv, own_backends

SIZE = 512


def mask(rate, seed=None, heads=4):
    places = torch.arange(SIZE, device=DEVICE)
    return keep_mask(draw_seed(DEVICE) if seed is None else seed, rate, 1, heads, places[:, None], places)[0]


def standardised(keep, rate):
    return (keep.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))


def assert_noise(x):
    assert abs(x.mean()) < 5 / math.sqrt(x.numel())


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_varies_binomially_by_row_and_column(rate):
    x = standardised(mask(rate), rate)
    assert_noise(x)
    for axis in (1, 2):
        assert_noise((x.sum(axis).square() / SIZE - 1) / math.sqrt(2))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_neighbours_are_independent(rate):
    x = standardised(mask(rate), rate)
    for lag in (1, 2, 3, 8, 64, 128):
        assert_noise(x[:, lag:] * x[:, :-lag])
        assert_noise(x[:, :, lag:] * x[:, :, :-lag])
        assert_noise(x[:, lag:, lag:] * x[:, :-lag, :-lag])
    assert_noise(x[1:] * x[:-1])
    assert_noise((x * x.mT).triu(1))
    # A product of a row's and a column's key could leave a pattern on the corners of a rectangle.
    assert_noise(x[:, ::2, ::2] * x[:, 1::2, ::2] * x[:, ::2, 1::2] * x[:, 1::2, 1::2])


def test_no_two_rows_are_alike():
    rows = standardised(mask(0.5, heads=1), 0.5)[0]
    correlations = (rows @ rows.T / math.sqrt(SIZE)).triu(1)
    assert correlations.abs().max() < 6  # the largest of 130,000 normal deviates is about 4.5


@pytest.mark.parametrize("other", [[1, 0], [0, 1], [-(2**31), 0]])
def test_seeds_one_bit_apart_give_unrelated_masks(other):
    assert_noise(standardised(mask(0.5, indices([0, 0])), 0.5) * standardised(mask(0.5, indices(other)), 0.5))


def test_the_extreme_rates():
    assert mask(1e-12).all() and mask(1 - 1e-12).sum() <= 1


@own_backends
def test_every_backend_drops_the_same_pairs(backend):
    q, k, _ = make_qkv(2, 2, 70, 64)
    v = torch.eye(64, dtype=BF16, device=DEVICE).repeat(2, 2, 1, 1)
    expected = dropout_keep(next_dropout_seed(DEVICE), 0.3, 2, 2, 70, 64)
    assert torch.equal(attention(q, k, v, causal=True, dropout=0.3, backend=backend) > 0, expected.tril())


@own_backends
def test_the_mask_follows_torchs_generator(backend):
    qkv = make_qkv(1, 1, 20)

    def two_calls():
        torch.manual_seed(5)
        return [attention(*qkv, causal=True, dropout=0.5, backend=backend) for _ in range(2)]

    (first, second), again = two_calls(), two_calls()
    assert not torch.equal(first, second)
    assert torch.equal(first, again[0]) and torch.equal(second, again[1])


def test_without_dropout_the_generator_is_left_alone():
    qkv = make_qkv(1, 1, 20)
    before = next_dropout_seed(DEVICE)
    attention(*qkv, backend="tiled")
    assert torch.equal(next_dropout_seed(DEVICE), before)
