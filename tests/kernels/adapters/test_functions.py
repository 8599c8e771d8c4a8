import pytest
import torch

from flashgpt import FlashAttentionTiled, FlashAttentionTriton
from tests.kernels.accuracy import assert_accurate
from tests.kernels.reference import reference_attention
from tests.kernels.support import both_passes, needs_triton, randn

pytestmark = pytest.mark.parametrize(
    "function", [FlashAttentionTiled, pytest.param(FlashAttentionTriton, marks=needs_triton)]
)


def inputs():
    return [randn(2, length, 64).requires_grad_() for length in (64, 48, 48)]


def assert_matches_reference(apply, causal):
    qkv = inputs()
    exact = both_passes(lambda *x: reference_attention(*x, causal=causal)[0], *(x.double()[:, None] for x in qkv))
    for name, result, wanted in zip(("out", "dq", "dk", "dv"), both_passes(apply, *qkv), exact, strict=True):
        assert_accurate(name, result, wanted[:, 0])


@pytest.mark.parametrize("causal", [False, True])
def test_both_passes(function, causal):
    assert_matches_reference(lambda *qkv: function.apply(*qkv, causal), causal)


def test_is_causal_may_be_left_out(function):
    assert_matches_reference(function.apply, causal=False)


def test_compiles_whole(function):
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k, v: function.apply(q, k, v, True), fullgraph=True, backend="aot_eager")
    assert_matches_reference(compiled, causal=True)


def test_the_one_saved_tensor_of_its_shape_is_the_log_sum_exp(function):
    qkv = inputs()
    out = function.apply(*qkv, True)
    [lse] = [x for x in out.grad_fn.saved_tensors if x.shape == (2, 64)]
    assert_accurate("lse", lse, reference_attention(*(x[:, None] for x in qkv), causal=True)[1][:, 0])


def test_a_second_derivative_raises(function):
    q, k, v = inputs()
    [dq] = torch.autograd.grad(function.apply(q, k, v, True).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dq.square().sum().backward()
