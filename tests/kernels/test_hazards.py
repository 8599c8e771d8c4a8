"""Inputs of the kinds that have broken other attention libraries."""

import math

import pytest
import torch

from flashgpt import attention
from tests.kernels.accuracy import assert_accurate, check_attention
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    LAYOUTS,
    both_families,
    both_passes,
    every_backend,
    far_apart,
    indices,
    kernel_for,
    make_qkv,
    own_backends,
    packing,
    pick,
    randn,
    recomputing_backends,
)


@recomputing_backends
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "head", "row"])
@pytest.mark.parametrize("path", ["fast", "misaligned", "decoding"])
def test_offsets_beyond_32_bits(backend, axis, path):
    shape = [1, 1, 40, 64]
    shape[axis] = max(shape[axis], 3)
    q, k, v, dout = far_apart([randn(*shape, dtype=BF16) for _ in range(4)], axis, offset=int(path == "misaligned"))
    if path == "decoding":
        q, dout = q[:, :, -2:], dout[:, :, -2:]
    check_attention(q, k, v, dout=dout, backend=backend, kernel=kernel_for(backend, fast_path=path == "fast"))


@recomputing_backends
def test_a_bias_with_offsets_beyond_32_bits(backend):
    [bias] = far_apart([randn(1, 1, 48, 48, dtype=BF16)], axis=2)
    check_attention(*make_qkv(1, 1, 48), bias=bias, causal=True, backend=backend, kernel=kernel_for(backend))


@pytest.mark.parametrize("backend", ["naive", "tiled", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("layout", "length"), [("batch", 16), ("batch", 17), ("heads", 17), ("packed", 16)])
def test_more_sequences_than_a_grid_axis_holds(backend, layout, length):
    def run(q, k, v, dout):
        count = len(q)
        shape = {"batch": (count, 1, length), "heads": (1, count, length), "packed": (1, 1, count * length)}[layout]
        options = packing([length] * count) if layout == "packed" else {}
        q, k, v, dout = (x.view(*shape, -1) for x in (q, k, v, dout))
        results = both_passes(attention, q, k, v, dout=dout, causal=True, backend=backend, **options)
        return [x.reshape(count, length, -1) for x in results]

    length, dim = (length, 64) if backend == "triton" else (length - 14, 2)
    inputs = [randn(80_000, length, dim, dtype=BF16) for _ in range(4)]
    halves = zip(run(*(x[:40_000] for x in inputs)), run(*(x[40_000:] for x in inputs)), strict=True)
    for name, whole, parts in zip(("out", "dq", "dk", "dv"), run(*inputs), halves, strict=True):
        assert_accurate(name, whole, torch.cat(parts).float())


@every_backend
@pytest.mark.parametrize(
    ("layouts", "fast_path"),
    [
        ("heads_inside every_second_row contiguous heads_inside", True),
        ("every_second_row contiguous heads_inside transposed", True),
        ("contiguous heads_inside every_second_row misaligned", True),
        ("transposed misaligned every_second_row heads_inside", False),
        ("misaligned heads_inside transposed every_second_row", False),
    ],
)
def test_each_tensor_in_another_layout(backend, layouts, fast_path):
    q, k, v, dout = (LAYOUTS[name](randn(2, 2, pick(40, 300), 64, dtype=BF16)) for name in layouts.split())
    check_attention(q, k, v, dout=dout, causal=True, backend=backend, kernel=kernel_for(backend, fast_path=fast_path))


@recomputing_backends
@pytest.mark.parametrize("dout_layout", ["expanded", "transposed"])
def test_fp32_with_the_output_gradient_in_another_layout(backend, dout_layout):
    q, k, v = make_qkv(2, 1, 64, 48, dtype=FP32)
    dout = q.new_ones(()).expand(q.shape) if dout_layout == "expanded" else LAYOUTS[dout_layout](randn(*q.shape))
    check_attention(q, k, v, dout=dout, causal=True, backend=backend, kernel=kernel_for(backend, FP32))


@every_backend
@pytest.mark.parametrize("expanded", ["dout", "batch", "heads", "rows"])
def test_strides_of_zero(backend, expanded):
    q, k, v = make_qkv(2, 2, pick(40, 300))
    dout = q.new_ones(()).expand(q.shape) if expanded == "dout" else None  # as from out.sum().backward()
    if expanded != "dout":
        axis = ("batch", "heads", "rows").index(expanded)
        q, v = (x.narrow(axis, 0, 1).expand(x.shape) for x in (q, v))
    check_attention(q, k, v, dout=dout, causal=True, backend=backend)


@every_backend
def test_rows_whose_first_tile_is_wholly_masked(backend):
    check_attention(*make_qkv(1, 1, 256), causal=True, window=(16, None), backend=backend, kernel=kernel_for(backend))


@every_backend
def test_rows_whose_first_tiles_a_mask_hides(backend):
    mask = torch.arange(300, device=DEVICE) >= 270
    check_attention(*make_qkv(1, 1, 20, 300), mask=mask, causal=True, align="bottom_right", backend=backend)


@own_backends
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_scores_below_any_finite_stand_in_for_minus_infinity(backend, dtype):
    q, k, v = make_qkv(1, 1, 150, dim=128, dtype=dtype)
    results = check_attention(q.fill_(32), k.fill_(-32), v, causal=True, backend=backend)
    running_mean = v.double().cumsum(2) / torch.arange(1, 151, device=DEVICE)[:, None]
    assert_accurate("out", results["out"], running_mean, largest_score=32 * 32 * 128**0.5)


@own_backends
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize(("place", "height"), [(-1, 1000), (0, 1000), (-1, 80), (150, 30), (slice(0, 130), -1000)])
def test_a_score_far_from_the_rest(backend, dtype, place, height):
    q, k, v = make_qkv(1, 1, pick(20, 200), pick(300, 700), dtype=dtype)
    q[..., 0], k[..., 0] = 8, 0
    q[:, :, ::3, 0] = 0  # ordinary rows share a tile with the others
    k[:, :, place, 0] = height
    check_attention(q, k, v, backend=backend, kernel=kernel_for(backend, dtype))


@own_backends
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("dim", "length"), pick([(64, 200)], [(64, 400), (64, 4200), (128, 400), (128, 4200)]))
@pytest.mark.parametrize("height", [12, 16, 30])
def test_a_key_that_takes_all_the_weight(backend, dtype, dim, length, height):
    """Its weight must cancel exactly in the output, or delta is off, and dq and dk are noise where they should be 0."""
    q, k, v = make_qkv(1, 3, length, dim=dim, dtype=dtype)
    q[..., 0], k[..., 0] = 8, 0
    k[:, 0, 0, 0] = k[:, 1, length // 3, 0] = k[:, 2, 0, 0] = height * dim**0.5 / 8
    k[:, 2, 128], v[:, 2, 128] = k[:, 2, 0], v[:, 2, 0]  # the same token again
    dout = attention(q, k, v, causal=True, backend="naive")  # as from a loss of squares, so that errors add up
    check_attention(q, k, v, dout=dout, causal=True, backend=backend)


@own_backends
def test_large_values_behind_a_rising_score(backend):
    q, k, v = make_qkv(1, 1, 20, 300)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 200:, 0] = 40
    check_attention(q, k, v * 1e25, backend=backend, kernel=kernel_for(backend))


@every_backend
@both_families
def test_keys_and_values_with_a_large_mean(backend, dtype):
    q, k, v = make_qkv(1, 2, pick(100, 600), dtype=dtype)
    check_attention(q, k + 5, v + 5, causal=True, backend=backend)


@every_backend
def test_queries_far_outnumber_keys(backend):
    options = packing([76, 34, 146], [1, 1, 1])
    results = check_attention(*make_qkv(1, 2, 256, 3), causal=True, **options, backend=backend)
    assert results["dq"].abs().max() < 1e-4


@every_backend
def test_a_partial_last_tile_with_a_bias(backend):
    i = torch.arange(1025, device=DEVICE)
    check_attention(*make_qkv(1, 1, 1025), causal=True, bias=(i[:, None] - i).to(BF16), backend=backend)


@every_backend
@pytest.mark.parametrize("queries", [1, 20])
def test_memory_beyond_the_valid_length(backend, queries):
    q, k, v = make_qkv(2, 2, queries, 3)
    k[0, :, 1:] = v[0, :, 1:] = math.nan
    check_attention(q, k, v, causal=True, align="bottom_right", kv_lengths=indices([1, 3]), backend=backend)


@every_backend
def test_tokens_past_the_last_offset(backend):
    q, k, v, dout = (randn(1, 1, 946, 64, dtype=BF16) for _ in range(4))
    for x in (q, k, v, dout):
        x[:, :, 944:] = math.nan
    results = check_attention(q, k, v, dout=dout, causal=True, **packing([144, 288, 512]), backend=backend)
    assert not any(results[name][:, :, 944:].any() for name in ("out", "dq", "dk", "dv"))


@every_backend
def test_nan_in_one_packed_sequence_stays_there(backend):
    inputs = [randn(1, 1, 90, 64, dtype=BF16) for _ in range(4)]
    options = {"causal": True, "backend": backend, **packing([30, 25, 35])}
    clean = both_passes(attention, *inputs[:3], dout=inputs[3], **options)
    for x in inputs:
        x[:, :, 30:55] = math.nan
    dirty = both_passes(attention, *inputs[:3], dout=inputs[3], **options)
    others = [*range(30), *range(55, 90)]
    for name, result, wanted in zip(("out", "dq", "dk", "dv"), dirty, clean, strict=True):
        assert_accurate(name, result[:, :, others], wanted[:, :, others].double())


@every_backend
def test_empty_sequences_with_grouped_heads(backend):
    qkv = make_qkv(1, 9, 2, 8, key_heads=3)
    check_attention(*qkv, causal=True, **packing([0, 1, 0, 1], [0, 3, 0, 5]), backend=backend)


@own_backends
@pytest.mark.parametrize("trainable", ["q", "k", "v", "bias", "sinks"])
def test_only_one_input_needs_a_gradient(backend, trainable):
    extra = {"sinks": randn(2)} if trainable == "sinks" else {"bias": randn(2, 48, 48, dtype=BF16)}
    frozen = {"q", "k", "v", "bias", "sinks"} - {trainable}
    results = check_attention(*make_qkv(1, 2, 48), causal=True, **extra, frozen=frozen, backend=backend)
    assert results[f"d{trainable}"].any()
