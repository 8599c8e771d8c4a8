import pytest
import torch

from flashgpt import qk_scores
from tests.kernels.accuracy import assert_accurate
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    LAYOUTS,
    both_passes,
    far_apart,
    make_qkv,
    needs_triton,
    pick,
    poisoned_memory,
    randn,
)

pytestmark = needs_triton


def plain(q, k, scale):
    return q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT * scale


def check(q, k, scale=0.3):
    """With no peers, the rule leaves room for one rounding only."""
    dscores = randn(*q.shape[:3], k.shape[2], dtype=q.dtype)
    with poisoned_memory():
        results = both_passes(qk_scores, q, k, dout=dscores, scale=scale)
    exact = both_passes(plain, q.double(), k.double(), dout=dscores.double(), scale=scale)
    for name, result, wanted in zip(("scores", "dq", "dk"), results, exact, strict=True):
        assert result.dtype == q.dtype
        assert_accurate(name, result, wanted)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("dim", [1, 64, 300])
def test_types_and_dims(dtype, dim):
    check(*make_qkv(*pick((1, 2, 130, 140), (3, 4, 700, 515)), dim, key_heads=2, dtype=dtype)[:2])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_grouped_heads(layout):
    check(*map(LAYOUTS[layout], make_qkv(2, 4, 20, 30, key_heads=2)[:2]))


@pytest.mark.parametrize("axis", range(4))
def test_offsets_beyond_32_bits(axis):
    q, k = far_apart([randn(3, 3, 20, 16, dtype=FP16) for _ in range(2)], axis)
    assert_accurate("scores", qk_scores(q, k, 1.0), plain(q.double(), k.double(), 1.0))


@pytest.mark.gpu
def test_more_matrices_than_a_grid_axis_holds():
    check(*make_qkv(40_000, 2, 4, dim=16)[:2])


def test_views_of_a_fused_projection_match_pytorch():
    q, k, _ = randn(4, 24, 192, dtype=FP16).view(4, 24, 3, 2, 32).permute(2, 0, 3, 1, 4)
    torch.testing.assert_close(qk_scores(q, k, 1.2), q @ k.mT * 1.2, rtol=1e-3, atol=1e-5)


def test_the_scale_is_applied_before_rounding():
    q = torch.full((1, 1, 2, 128), 32, dtype=FP16, device=DEVICE)
    assert (qk_scores(q, q, 1 / 128) == 1024).all()


@pytest.mark.parametrize("shape", [(0, 1, 3, 3, 8), (1, 1, 0, 3, 8), (1, 1, 3, 0, 8), (1, 1, 3, 3, 0)], ids=str)
def test_empty_tensors(shape):
    check(*make_qkv(*shape)[:2])


def test_autocast_compilation_and_opcheck():
    q, k, _ = make_qkv(2, 4, 20, 30, key_heads=2, dtype=FP32)
    with torch.autocast(DEVICE.type, BF16):
        scores = torch.compile(qk_scores, fullgraph=True, dynamic=True, backend="aot_eager")(q, k, 0.5)
    assert torch.equal(scores, qk_scores(q.bfloat16(), k.bfloat16(), 0.5))
    torch.library.opcheck(torch.ops.flashgpt.qk_scores, (q.requires_grad_(), k.requires_grad_(), 0.5))


def test_the_second_derivative_is_right():
    def penalty_gradient(function, q, k):
        q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
        [dq] = torch.autograd.grad(function(q, k, 0.3).square().sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), k)[0]

    q, k, _ = make_qkv(1, 2, 5, dim=8, dtype=FP32)
    assert_accurate("dk", penalty_gradient(qk_scores, q, k), penalty_gradient(plain, q.double(), k.double()))


def test_bad_arguments():
    q = randn(1, 4, 2, 8)
    for k, error, message in (
        (q.half(), TypeError, "k must have dtype"),
        (q[0], ValueError, "q and k must have shape"),
        (q[..., :4], ValueError, "same batch and dim"),
        (q[:, :3], ValueError, "heads of k must divide"),
    ):
        with pytest.raises(error, match=message):
            qk_scores(q, k, 1.0)
