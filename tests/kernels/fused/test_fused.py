"""Each fused operation against its plain version in float64. With no GPU, the kernels run in Triton's interpreter."""

import json
import math

import pytest
import torch

from flashgpt.kernels import fused
from flashgpt.kernels.fused import loss, norm
from flashgpt.kernels.fused.embedding import FusedEmbedding, plain_embed
from flashgpt.kernels.fused.fold import FusedFold, plain_fold
from flashgpt.kernels.fused.linear import MixedLinear, linear
from flashgpt.kernels.fused.loss import NO_TARGET, ChunkedCrossEntropy, plain_linear_cross_entropy
from flashgpt.kernels.fused.mlp import FusedGeluMLP, plain_gelu_mlp
from flashgpt.kernels.fused.norm import FusedAddAndNorm, add_and_norm, plain_add_and_norm
from flashgpt.kernels.fused.rotary import FusedRotation, plain_rotate
from flashgpt.kernels.fused.swiglu import FusedSwiGLU, plain_swiglu
from flashgpt.model import GPT, AttentionConfig, GPTConfig
from tests.kernels.accuracy import assert_accurate
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ON_HOPPER,
    needs_triton,
    pick,
    poisoned_memory,
    randn,
    run_python,
)

pytestmark = needs_triton
HALF = pick(FP16, BF16)  # the interpreter does not round to bfloat16 as a GPU does
both_widths = pytest.mark.parametrize("dtype", [HALF, FP32], ids=str)
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")


def results_and_gradients(function, tensors, *settings):
    leaves = [None if x is None else x.detach().requires_grad_() for x in tensors]
    outputs = function(*leaves, *settings)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # Sixteenths, which every type holds exactly.
    incoming = [(torch.arange(y.numel(), device=DEVICE) + n).cos().mul(13).round() / 16 for n, y in enumerate(outputs)]
    incoming = [dy.view(y.shape).to(y.dtype) for dy, y in zip(incoming, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], incoming)]


def check(fused_version, plain_version, tensors, *settings, dtype):
    """Holds both passes to the accuracy rule. In 16 bits, the peer is the plain version under autocast."""

    def autocast(function):
        return torch.autocast(DEVICE.type, dtype, enabled=dtype != FP32)(function)

    with poisoned_memory():
        actual = results_and_gradients(autocast(fused_version), tensors, *settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "can_fuse", lambda x: False)
        peer = results_and_gradients(autocast(plain_version), tensors, *settings)
    exact = results_and_gradients(plain_version, [None if x is None else x.double() for x in tensors], *settings)
    for index, (result, other, wanted) in enumerate(zip(actual, peer, exact, strict=True)):
        assert_accurate(f"result {index}", result, wanted, peers=[other], dtype=dtype)


@pytest.mark.parametrize("has_bias", [False, True])
def test_mixed_linear(has_bias):
    tensors = randn(3, 50, 72, dtype=HALF), randn(40, 72), randn(40) if has_bias else None
    check(MixedLinear.apply, torch.nn.functional.linear, tensors, dtype=HALF)


@pytest.mark.parametrize(
    ("stream_dtype", "dtype", "width", "center", "has_bias"),
    [(HALF, HALF, 384, True, False), (FP32, FP16, 100, True, True), (FP32, FP32, 5000, False, False)],
)
def test_add_and_norm(stream_dtype, dtype, width, center, has_bias):
    shape = pick(1, 77), 37, width
    stream, update = randn(*shape, dtype=stream_dtype) + 3, randn(*shape, dtype=dtype)
    tensors = stream, update, randn(width), randn(width) if has_bias else None
    check(FusedAddAndNorm.apply, plain_add_and_norm, tensors, 1e-2, center, 0.0, dtype=dtype)


@pytest.fixture
def always_folds(monkeypatch):
    monkeypatch.setattr(fused, "can_fuse", lambda x: x.dtype != torch.float64)
    monkeypatch.setattr(norm, "folding_pays", lambda stream: True)


@pytest.mark.parametrize("has_bias", [False, True])
def test_fold_with_a_shift(has_bias):
    tensors = randn(1100, 20), randn(1100) if has_bias else None, randn(20), randn(20)
    check(FusedFold.apply, plain_fold, tensors, dtype=FP32)


@pytest.mark.parametrize(("center", "has_bias"), [(True, True), (True, False), (False, False)])
def test_a_norm_folded_into_the_next_layer(center, has_bias, always_folds):
    def folded(stream, update, gain, shift, weight, bias):
        stream, x = add_and_norm(stream, update, gain, shift, 1e-5, center, 0.0, may_fold=True)
        assert x.gain is gain
        return stream, linear(*x.operands(weight, bias))

    def plain(stream, update, gain, shift, weight, bias):
        stream, x = plain_add_and_norm(stream, update, gain, shift, 1e-5, center, 0.0)
        return stream, torch.nn.functional.linear(x, weight, bias)

    gain, shift, bias = randn(72), *((randn(72), randn(40)) if has_bias else (None, None))
    gain[:9] = 0  # these features leave no trace in the result, and their gains still have a gradient
    tensors = randn(2, 37, 72, dtype=HALF) + 3, randn(2, 37, 72, dtype=HALF), gain, shift, randn(40, 72), bias
    check(folded, plain, tensors, dtype=HALF)


@both_widths
def test_swiglu(dtype):
    x = 4 * randn(3, 37, 200, dtype=dtype)
    x[0, 0, :2] = torch.tensor([-200, 200])
    check(FusedSwiGLU.apply, plain_swiglu, [x], dtype=dtype)


def test_dropout_is_fair_new_each_time_and_the_same_in_both_passes():
    zeros, weight = torch.zeros(128, 384, device=DEVICE), randn(384)

    def factors():
        update = torch.ones_like(zeros, requires_grad=True)
        total, _ = FusedAddAndNorm.apply(zeros, update, weight, None, 1e-5, True, 0.2)
        assert torch.equal(*torch.autograd.grad(total.sum(), update), total)
        return total.detach()

    first, second = factors(), factors()
    assert first.unique().tolist() == [0, 1.25]
    kept = (first > 0).float()
    assert kept.mean().item() == pytest.approx(0.8, abs=0.01)
    for other in (kept.roll(1, 0), kept.roll(1, 1), second > 0):
        assert (kept * other).mean().item() == pytest.approx(0.8**2, abs=0.015)


@pytest.mark.parametrize("positions", [None, (9,), (2, 9)])
def test_embedding(positions):
    tokens, places = (torch.randint(5, shape, device=DEVICE) for shape in [(2, 9), positions or (9,)])

    def taking_tables(function):
        return lambda table, other: function(tokens, table, places, other, HALF if table.dtype == FP32 else table.dtype)

    tables = randn(6, 40), randn(5, 40) if positions else None
    check(taking_tables(FusedEmbedding.apply), taking_tables(plain_embed), tables, dtype=HALF)


@pytest.fixture(params=[True, False], ids=["as_large", "as_small"])
def any_vocab(request, monkeypatch):
    """Hopper has other kernels for a large vocabulary in bf16."""
    if request.param and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(loss, "LARGE_VOCAB", 0 if request.param else math.inf)


def chunked_cross_entropy(x, weight, targets):
    return ChunkedCrossEntropy.apply(x, weight, targets, True)


@both_widths
@pytest.mark.parametrize("vocab", [66, 9001])
def test_cross_entropy_in_uneven_chunks(dtype, vocab, monkeypatch):
    rows = pick(37, 3001)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", rows // 2 * vocab)
    targets = torch.randint(vocab, (rows,), device=DEVICE)
    targets[:3], targets[3], targets[4] = NO_TARGET, 0, vocab - 1
    tensors = randn(rows, 32, dtype=dtype), randn(vocab, 32)
    check(chunked_cross_entropy, plain_linear_cross_entropy, tensors, targets, dtype=dtype)


def test_cross_entropy_of_targets_that_are_all_but_impossible(any_vocab):
    x, weight, targets = randn(24, 32, dtype=HALF), randn(66, 32), torch.randint(66, (24,), device=DEVICE)
    x *= torch.arange(24, device=DEVICE)[:, None]  # losses from a few nats to hundreds
    targets[-1] = NO_TARGET
    check(chunked_cross_entropy, plain_linear_cross_entropy, [x, weight], targets, dtype=HALF)


def test_cross_entropy_of_very_negative_logits_ignores_the_padding(any_vocab):
    x, weight = torch.ones(4, 32, device=DEVICE, dtype=HALF), (randn(66, 32) / 4 - 4).to(HALF).float()
    check(chunked_cross_entropy, plain_linear_cross_entropy, [x, weight], torch.arange(4, device=DEVICE), dtype=HALF)


def test_a_target_beyond_the_vocabulary_gives_no_finite_loss(any_vocab):
    assert chunked_cross_entropy(randn(1, 32, dtype=HALF), randn(66, 32), torch.tensor([66], device=DEVICE)).isnan()


@both_widths
@pytest.mark.parametrize("positions", [(9,), (2, 9)])
def test_rotation(dtype, positions):
    angles = randn(*positions, 12)
    check(
        FusedRotation.apply, plain_rotate, [randn(2, 9, 8, 24, dtype=dtype)], angles.cos(), angles.sin(), 6, dtype=dtype
    )


def test_the_hopper_products_compile_fit_and_overlap():
    from tests.kernels.flash.platforms import PLATFORMS  # which needs Triton

    result = run_python(
        "import runpy; runpy.run_module('tests.kernels.fused.compile_offline', run_name='__main__')",
        TRITON_INTERPRET="0",
    )
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout.splitlines()[-1])
    assert len(kernels) == 6
    for kernel in kernels:
        assert kernel["shared"] <= PLATFORMS["sm_90"].shared_bytes
        assert kernel["async_products"] >= 4 * kernel["waits"] > 0  # short of registers, ptxas waits after each
        assert not kernel["unset_registers"]


@needs_hopper
@pytest.mark.parametrize(
    ("rows", "width", "hidden", "approximate", "has_bias", "dtype"),
    [
        (16384, 384, 1536, "tanh", False, BF16),
        (16384, 384, 1536, "none", False, BF16),
        (1, 8, 8, "tanh", False, BF16),
        (9001, 200, 1000, "none", True, FP16),
    ],
)
@pytest.mark.parametrize("saves_memory", [False, True])
def test_gelu_mlp(rows, width, hidden, approximate, has_bias, dtype, saves_memory, monkeypatch):
    monkeypatch.setattr(fused, "LARGE_ACTIVATION", 0 if saves_memory else math.inf)
    up, down = 3 * randn(hidden, width) / width**0.5, randn(width, hidden) / hidden**0.5
    up_bias, down_bias = (randn(hidden), randn(width)) if has_bias else (None, None)
    tensors = randn(1, rows, width, dtype=dtype), up, up_bias, down, down_bias
    check(FusedGeluMLP.apply, plain_gelu_mlp, tensors, approximate, dtype=dtype)


@pytest.mark.parametrize(
    "form", [{"bias": True}, {"positions": "rope", "norm": "rms", "activation": "swiglu", "kv_heads": 1}]
)
def test_a_fused_model_has_the_gradients_of_a_plain_one(form, monkeypatch):
    with DEVICE:
        model = GPT(GPTConfig(layers=2, heads=2, width=32, context=8, **form), 50, AttentionConfig("tiled"))
        tokens, targets = torch.randint(50, (2, 2, 8))

    def gradients():
        return torch.autograd.grad(model(tokens, targets), list(model.parameters()))

    monkeypatch.setattr(fused, "can_fuse", lambda x: x.dtype != torch.float64)
    actual = gradients()
    model.double()
    for (name, _), result, wanted in zip(model.named_parameters(), actual, gradients(), strict=True):
        assert_accurate(name, result, wanted)


@needs_hopper
def test_a_large_block_keeps_ten_activations_of_its_width():
    """Two norms, `q`, `k`, `v`, attention's output, and GELU's input, which is four times as wide."""

    def kept_bytes(layers):
        with DEVICE:
            model, tokens = GPT(GPTConfig(layers, heads=4, width=256, context=1024), 64), torch.randint(64, (32, 1024))
        with torch.autocast(DEVICE.type, BF16):
            loss = model(tokens, tokens)
        with_graph = torch.cuda.memory_allocated()
        del loss
        return with_graph - torch.cuda.memory_allocated()

    assert (kept_bytes(3) - kept_bytes(2)) / (32 * 1024 * 256 * 2) == pytest.approx(10, abs=0.25)
