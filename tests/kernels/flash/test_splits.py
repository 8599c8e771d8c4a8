import pytest
import torch

pytest.importorskip("triton")

from flashgpt import attention
from flashgpt.kernels.arguments import build_problem
from flashgpt.kernels.flash.platform import platform_of
from flashgpt.kernels.flash.shares import splits_of_key_heads
from tests.kernels.accuracy import check_attention
from tests.kernels.flash.platforms import PLATFORMS
from tests.kernels.support import BF16, ON_HOPPER, both_families, indices, kernel_for, make_qkv, pick


@pytest.mark.parametrize(
    ("batch", "key_heads", "length", "splits"),
    [(1, 1, 4096, 16), (1, 8, 4096, 2), (1, 8, 8192, 1), (16, 1, 4096, 1), (1, 32, 512, 1), (1, 1, 100, 1)],
)
def test_key_heads_are_split_only_to_fill_the_gpu(batch, key_heads, length, splits):
    problem = build_problem(*make_qkv(batch, 32, length, dim=1, key_heads=key_heads))
    assert splits_of_key_heads(problem, PLATFORMS["sm_90"]) == splits


@both_families
@pytest.mark.parametrize("padded", [False, True])
def test_split_key_heads_add_up(dtype, padded):
    qkv = make_qkv(1, 12, 700, pick(130, 2000), key_heads=2, dtype=dtype)
    options = {"kv_lengths": indices([pick(100, 1900)])} if padded else {}
    assert splits_of_key_heads(build_problem(*qkv), platform_of(qkv[0].device)) > 1
    check_attention(*qkv, causal=True, **options, backend="triton", kernel=kernel_for("triton", fast_path=True))


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_the_shares_of_a_long_walk_take_no_memory_of_their_own():
    check_attention(*make_qkv(1, 4, 4096, dim=128, key_heads=1, dtype=BF16), causal=True, backend="triton")
    qkv = [x.requires_grad_() for x in make_qkv(1, 32, 4096, dim=128, key_heads=1, dtype=BF16)]
    out = attention(*qkv, causal=True)
    torch.autograd.grad(out, qkv, out, retain_graph=True)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    torch.autograd.grad(out, qkv, out)
    assert torch.cuda.max_memory_allocated() - held < 3.25 * out.nbytes  # dq and its sum; the shares would add 1
