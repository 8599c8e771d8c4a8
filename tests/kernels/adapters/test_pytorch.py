import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from flashgpt import UnsupportedError, scaled_dot_product_attention
from tests.kernels.accuracy import assert_accurate
from tests.kernels.support import BF16, DEVICE, FP16, FP32, FP64, both_passes, make_qkv, randn

# Shapes are tested in float64, which compiles no kernel on a GPU.
LEADING_AXES = {
    "none": ((), (), ()),
    "one": ((3,), (3,), (3,)),
    "two": ((2, 3), (2, 3), (2, 3)),
    "four": ((2, 1, 3, 2), (2, 1, 3, 2), (2, 1, 3, 2)),
    "one_key_head": ((2, 3), (2, 1), (2, 1)),
    "one_query_head": ((2, 1), (2, 3), (2, 3)),
    "shared_queries": ((1, 3), (2, 3), (2, 3)),
    "each_broadcast": ((2, 1, 3), (4, 3), (1,)),
    "fewer_axes": ((2, 3), (), (3,)),
    "empty_batch": ((0, 2, 3), (0, 2, 3), (0, 2, 3)),
}


def operands(q, k, v, dtype=FP64):
    return randn(*q, 20, 64, dtype=dtype), randn(*k, 28, 64, dtype=dtype), randn(*v, 28, 64, dtype=dtype)


def pytorchs(*inputs, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*inputs, **options)


def check(*inputs, run=scaled_dot_product_attention, their_options=None, **options):
    exact = both_passes(pytorchs, *(x.double() for x in inputs), **(their_options or options))
    results = both_passes(run, *inputs, **options)
    for name, result, wanted in zip(("out", "dq", "dk", "dv", "dmask"), results, exact, strict=False):
        assert result.dtype == inputs[0].dtype
        assert_accurate(name, result, wanted)


@pytest.mark.parametrize("axes", LEADING_AXES)
def test_leading_axes_broadcast(axes):
    check(*operands(*LEADING_AXES[axes]), is_causal=True, scale=0.2)


@pytest.mark.parametrize(
    "axes", [((2, 6), (2, 2), (2, 2)), ((6,), (3,), (3,)), ((2, 6), (2, 2), (2, 3)), ((2, 2, 4), (2, 2), (1, 1, 2))]
)
def test_grouped_heads(axes):
    check(*operands(*axes), enable_gqa=True)


@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ((), (20, 28)),
        ((3,), (3, 20, 28)),
        ((3, 3), (3, 20, 28)),
        ((2, 3), (2, 1, 1, 28)),
        ((2, 4, 3), (4, 1, 20, 28)),
        ((2, 4, 3), (2, 1, 3, 20, 1)),
        ((2, 4, 3), (1, 1, 3, 20, 28)),
    ],
)
def test_masks_broadcast_and_a_float_one_gets_a_gradient(axes, shape):
    inputs = operands(axes, axes, axes)
    check(*inputs, attn_mask=randn(*shape) > -0.5)
    if shape[-1] > 1:  # a softmax ignores what is added to a whole row
        check(*inputs, randn(*shape, dtype=FP64))


def test_rows_that_a_mask_hides_wholly():
    """PyTorch gives zeros for a row of -inf, and the mean of the values for one of the lowest finite number."""
    q, k, v = make_qkv(1, 2, 20, 28, dtype=FP32)
    mask = torch.zeros(20, 28, device=DEVICE)
    mask[3], mask[5], mask[7, 4:] = -torch.inf, torch.finfo(FP32).min, torch.finfo(FP32).min
    expected = pytorchs(q.double(), k.double(), v.double(), mask.double())
    assert_accurate("out", scaled_dot_product_attention(q, k, v, mask), expected)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 8)])
@pytest.mark.parametrize("axes", [(2, 3), (2, 1, 3)])
def test_causal_biases(bias, diagonal, axes):
    dense = torch.ones(20, 28, dtype=torch.bool, device=DEVICE).tril(diagonal)
    check(*operands(axes, axes, axes), attn_mask=bias(20, 28), their_options={"attn_mask": dense})


def test_with_four_axes_a_mask_and_is_causal_both_apply():
    mask = randn(20, 28) > -1
    check(*make_qkv(2, 3, 20, 28, dtype=FP64), attn_mask=mask, is_causal=True, their_options={"attn_mask": mask.tril()})


def test_dropout_keeps_the_mean_and_a_rate_of_one_drops_all():
    q, k, v = make_qkv(2, 3, 64, dtype=FP64)
    out = scaled_dot_product_attention(q * 0, k, torch.ones_like(v), dropout_p=0.5)
    assert out.std() > 0.05
    assert out.mean().item() == pytest.approx(1, abs=0.05)
    assert not any(x.any() for x in both_passes(scaled_dot_product_attention, q, k, v, dropout_p=1.0))


def test_follows_autocast_with_a_mask_of_any_float_type():
    q, k, v = make_qkv(1, 2, 20, 28, dtype=FP32)
    mask = randn(20, 28, dtype=BF16)
    with torch.autocast(DEVICE.type, BF16):
        out = scaled_dot_product_attention(q, k, v, mask)
    assert torch.equal(out, scaled_dot_product_attention(q.to(BF16), k.to(BF16), v.to(BF16), mask))


WRONG = {
    "one_axis": lambda q, k, v: ((q[0, 0, 0], k, v), {}),
    "two_types": lambda q, k, v: ((q, k.double(), v), {}),
    "integers": lambda q, k, v: ((q.int(), k.int(), v.int()), {}),
    "two_dims": lambda q, k, v: ((q, k[..., :32], v), {}),
    "two_lengths": lambda q, k, v: ((q, k, v[:, :, :9]), {}),
    "two_batches": lambda q, k, v: ((q, *(torch.cat([x, x]) for x in (k, v))), {}),
    "groups_not_enabled": lambda q, k, v: ((q, k[:, :2], v[:, :2]), {}),
    "uneven_groups": lambda q, k, v: ((q, k[:, :3], v[:, :3]), {"enable_gqa": True}),
    "mask_of_integers": lambda q, k, v: ((q, k, v, randn(20, 28).int()), {}),
    "mask_of_another_type": lambda q, k, v: ((q, k, v, randn(20, 28, dtype=FP16)), {}),
    "mask_of_another_shape": lambda q, k, v: ((q, k, v, randn(28, 20)), {}),
    "mask_with_more_axes": lambda q, k, v: ((q[0], k[0], v[0], randn(2, 4, 20, 28)), {}),
    "mask_and_causal": lambda q, k, v: ((q[0], k[0], v[0], randn(20, 28)), {"is_causal": True}),
    "bias_and_causal": lambda q, k, v: ((q, k, v, causal_upper_left(20, 28)), {"is_causal": True}),
    "dropout_over_one": lambda q, k, v: ((q, k, v), {"dropout_p": 1.5}),
    "no_tensor": lambda q, k, v: ((q, None, v), {}),
}


@pytest.mark.parametrize("case", WRONG)
def test_raises_what_pytorch_raises(case):
    inputs, options = WRONG[case](*make_qkv(2, 4, 20, 28, dtype=FP32))
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        pytorchs(*inputs, **options)
    with pytest.raises(RuntimeError if isinstance(theirs.value, RuntimeError) else theirs.type):
        scaled_dot_product_attention(*inputs, **options)


def test_says_what_only_pytorch_can_do():
    wide, nested = randn(1, 1, 4, 264), torch.nested.nested_tensor([randn(3, 2, 8)], layout=torch.jagged)
    for x, reason in ((wide, "at most 256"), (nested, "nested")):
        with pytest.raises(UnsupportedError, match=reason):
            scaled_dot_product_attention(x, x, x)
    with pytest.raises(RuntimeError, match="made for the lengths"):
        scaled_dot_product_attention(*make_qkv(1, 1, 20, 28), causal_lower_right(20, 30))


def test_compiles_whole():
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    check(*make_qkv(2, 4, 20, 28, key_heads=2, dtype=FP32), is_causal=True, enable_gqa=True, run=compiled)
    check(*operands((2, 1, 3), (4, 3), (1,)), randn(4, 1, 20, 28, dtype=FP64), run=compiled)
