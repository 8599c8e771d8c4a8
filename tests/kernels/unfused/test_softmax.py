import contextlib
import math

import pytest
import torch

from flashgpt import scaled_softmax, scaled_softmax_backward, scaled_softmax_forward
from tests.kernels.accuracy import assert_accurate
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    LAYOUTS,
    both_passes,
    far_apart,
    needs_triton,
    pick,
    poisoned_memory,
    randn,
)

pytestmark = needs_triton


def plain(x, scale, mask=None):
    logits = scale * x if mask is None else torch.where(mask, scale * x, -math.inf)
    alive = (logits > -math.inf).any(dim=-1, keepdim=True)
    return torch.where(alive, logits, 0).softmax(dim=-1) * alive


def check(x, scale, mask=None, dy=None, function=scaled_softmax):
    dy = randn(*x.shape, dtype=x.dtype) if dy is None else dy
    with poisoned_memory() if function is scaled_softmax else contextlib.nullcontext():
        y, dx = both_passes(function, x, dout=dy, scale=scale, mask=mask)
    assert y.dtype == dx.dtype == x.dtype
    exact_y, exact_dx = both_passes(plain, x.double(), dout=dy.double(), scale=scale, mask=mask)
    _, peer_dx = both_passes(plain, x, dout=dy, scale=scale, mask=mask)
    assert_accurate("y", y, exact_y)
    assert_accurate("dx", dx, exact_dx, peers=[peer_dx], terms=scale * exact_y * dy)
    return y, dx


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(1, 4, 64, 64), pick((1, 1, 40, 1024), (4, 8, 1024, 1024))], ids=str)
def test_typical_shapes(dtype, shape):
    check(randn(*shape, dtype=dtype), 0.7)


@pytest.mark.parametrize("length", [1, 7, 129, 4096, 16384, 16385, 50_000])
def test_rows_of_any_length(length):
    check(3 * randn(3, length, dtype=BF16), 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_the_largest_shape(dtype):
    x = torch.randn(2, 40, 4096, 4096, dtype=dtype, device=DEVICE)
    y = scaled_softmax_forward(x, 0.5)
    dx = scaled_softmax_backward(x, y, 0.5)
    for place in ((0, 0), (1, 39)):
        exact_y, exact_dx = both_passes(plain, x[place].double(), dout=x[place].double(), scale=0.5)
        assert_accurate("y", y[place], exact_y)
        assert_accurate("dx", dx[place], exact_dx)


@pytest.mark.parametrize("scale", [0.0, -2.0, 100])
def test_any_finite_scale(scale):
    check(randn(5, 64), scale)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_no_finite_input_overflows(dtype):
    x = randn(3, 64, dtype=dtype)
    x[0], x[1, 5] = torch.finfo(dtype).min, torch.finfo(dtype).max
    assert_accurate("y", scaled_softmax(x, 4.0), plain(x.double(), 4.0))


@pytest.mark.parametrize("shape", [(2, 3, 5, 40), (2, 1, 5, 40), (3, 1, 40), (40,), (5, 1), ()], ids=str)
def test_a_mask_broadcasts(shape):
    check(randn(2, 3, 5, 40), 0.5, randn(*shape) > -0.3)


@pytest.mark.parametrize("length", [40, 20_000])
def test_a_wholly_masked_row_gives_zeros_and_the_incoming_gradient_is_kept(length):
    x, mask, dy = randn(4, length), randn(4, length) > 0, randn(4, length)
    mask[0], x[1], mask[2, : length // 2] = False, -math.inf, False
    x[0] = math.nan
    before = dy.clone()
    y, dx = check(x, 0.5, mask, dy)
    assert not y[:2].any() and not dx[:2].any()
    assert torch.equal(dy, before)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    x, dy = (LAYOUTS[layout](randn(1, 1, 6, 40)) for _ in range(2))
    check(x, 0.5, dy=dy)


def test_an_expanded_gradient():
    check(randn(6, 40), 0.5, dy=randn(6, 1).expand(6, 40))


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(axis):
    x, dy = far_apart([randn(40, 40, dtype=FP16) for _ in range(2)], axis)
    check(x, 0.5, dy=dy)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (9,)], ids=str)
def test_empty_tensors_and_one_row(shape):
    check(randn(*shape), 1.0)


def test_the_two_functions_are_the_two_passes():
    x, dy = randn(5, 64, dtype=FP16).requires_grad_(), randn(5, 64, dtype=FP16)
    y, dx = check(x, 0.3, dy=dy)
    assert torch.equal(scaled_softmax_forward(x, 0.3), y) and not scaled_softmax_forward(x, 0.3).requires_grad
    assert torch.equal(scaled_softmax_backward(dy, y, 0.3), dx)


def test_compiles_whole_and_passes_opcheck():
    x, mask = randn(2, 5, 40), randn(5, 40) > 0
    check(x, 0.5, mask, function=torch.compile(scaled_softmax, fullgraph=True, dynamic=True, backend="aot_eager"))
    torch.library.opcheck(torch.ops.flashgpt.scaled_softmax_backward, (x, x, 0.5))
    torch.library.opcheck(torch.ops.flashgpt.scaled_softmax, (x.requires_grad_(), 0.5, mask))


def test_a_second_derivative_raises():
    x = randn(5, 64).requires_grad_()
    [dx] = torch.autograd.grad(scaled_softmax(x, 1.0)[:, 0].sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        dx.square().sum().backward()


def test_bad_arguments():
    x = randn(2, 4)
    for call, error, message in (
        (lambda: scaled_softmax(x.long(), 1), TypeError, "x must have dtype"),
        (lambda: scaled_softmax(x[0, 0], 1), ValueError, "x must have at least one axis"),
        (lambda: scaled_softmax(x, math.inf), ValueError, "scale must be finite"),
        (lambda: scaled_softmax(x, 1, x), TypeError, "mask must have dtype"),
        (lambda: scaled_softmax(x, 1, x.T > 0), ValueError, "mask must broadcast"),
        (lambda: scaled_softmax_backward(x[:1], x, 1), ValueError, "dy must have shape"),
        (lambda: scaled_softmax_backward(x.half(), x, 1), TypeError, "dy must have dtype"),
    ):
        with pytest.raises(error, match=message):
            call()
