import math

import numpy as np
import pytest
import torch

from flashgpt import online_softmax_step, tiled_attention
from tests.kernels.reference import reference_attention

both_kinds = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64).numpy()


@both_kinds
@pytest.mark.parametrize("leading", [(), (5,), (2, 5)], ids=str)
def test_two_steps_equal_one_on_the_joined_block(kind, leading):
    scores, v = kind(1000 * normal(*leading, 9)), kind(normal(*leading[:-1], 9, 3))
    first = online_softmax_step(-math.inf, 0.0, 0.0, scores[..., :4], v[..., :4, :])
    before = [np.asarray(x).copy() for x in (*first, scores, v)]
    two_steps = online_softmax_step(*first, scores[..., 4:], v[..., 4:, :])
    for stepped, joined in zip(two_steps, online_softmax_step(-math.inf, 0.0, 0.0, scores, v), strict=True):
        assert type(stepped) is type(scores)
        np.testing.assert_allclose(stepped, joined, rtol=1e-12)
    assert all(map(np.array_equal, (*first, scores, v), before))


@both_kinds
@pytest.mark.parametrize("shape", [(1,), (1, 1)], ids=["flat", "with_last_axis"])
def test_a_step_by_hand(kind, shape):
    m, l, acc = kind(np.zeros(shape)), kind(np.ones(shape)), kind(np.array([[8.0]]))
    m, l, acc = online_softmax_step(m, l, acc, kind(np.log([[4.0, 2.0]])), kind(np.array([[10.0], [100.0]])))
    assert m.shape == l.shape == shape
    assert (m.item(), l.item(), acc.item()) == pytest.approx((math.log(4), 1.75, 62))


@both_kinds
@pytest.mark.parametrize("keys", [4, 0])
def test_a_wholly_masked_first_block_leaves_the_start(kind, keys):
    start = np.full(3, -math.inf), np.zeros(3), np.zeros((3, 2))
    state = online_softmax_step(*map(kind, start), kind(np.full((3, keys), -math.inf)), kind(normal(keys, 2)))
    assert all(map(np.array_equal, state, start))


def test_a_block_of_the_wrong_length_is_named():
    with pytest.raises(ValueError, match="v_block"):
        online_softmax_step(-math.inf, 0.0, 0.0, normal(3, 4), normal(5, 2))


@both_kinds
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [1, 40], ids=["ordinary", "thousands"])
def test_every_block_size_gives_the_same(kind, causal, size):
    q, k, v = size * normal(11, 8), size * normal(13, 8), normal(13, 5)
    exact = reference_attention(*(torch.from_numpy(x)[None, None] for x in (q, k, v)), causal=causal)
    for block_size in (*range(1, 15), 1000):
        for result, wanted in zip(tiled_attention(kind(q), kind(k), kind(v), block_size, causal), exact, strict=True):
            assert type(result) is type(kind(q))
            np.testing.assert_allclose(result, wanted[0, 0], rtol=0, atol=1e-9)


def test_arrays_may_be_read_only_or_reversed():
    x = normal(6, 4)[::-1]
    x.flags.writeable = False
    assert np.array_equal(tiled_attention(x, x, x, 2)[0], tiled_attention(x.copy(), x.copy(), x.copy(), 2)[0])
