"""Each option alone and beside every other, and what each means on inputs small enough to work out by hand."""

import itertools
import math

import pytest
import torch

from flashgpt import alibi_slopes, attention
from tests.kernels.accuracy import check_attention
from tests.kernels.option_cases import OPTIONS, SDPA_LACKS, make_case
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    FP64,
    every_backend,
    indices,
    kernel_for,
    make_qkv,
    needs_triton,
    own_backends,
    pick,
    randn,
)

# Each option is on in its own four of six cases. So any two are on together somewhere, and each without the other.
_CASES_OF = dict(zip(OPTIONS, itertools.combinations(range(6), 4), strict=True))
COVERING = [tuple(option for option in OPTIONS if case in _CASES_OF[option]) for case in range(6)]


def test_the_covering_cases_cover_every_pair():
    for first, second in itertools.combinations(OPTIONS, 2):
        assert {(first in case, second in case) for case in COVERING} >= {(True, True), (True, False), (False, True)}


@every_backend
@pytest.mark.parametrize("option", [x for x in OPTIONS if x not in ("causal", "deterministic", "grouped")])
def test_each_option_with_a_causal_mask(backend, option):
    if backend == "sdpa" and option in SDPA_LACKS:
        pytest.skip("the refusal is tested with the other errors")
    check_attention(**make_case({"causal", option}, BF16), backend=backend, kernel=kernel_for(backend))


@needs_triton
@pytest.mark.parametrize("family", ["16-bit", "fp32"])
@pytest.mark.parametrize("case", range(7))
def test_option_pairs_in_triton(family, case):
    dtype = FP32 if family == "fp32" else (BF16, FP16)[case % 2]
    dim = 32 if family == "fp32" else (64, 128, 128, 64, 256, 32, 128)[case]
    arguments = make_case([*COVERING, OPTIONS][case], dtype, dim, queries=pick(135, 250) if family == "fp32" else None)
    check_attention(**arguments, backend="triton", kernel=kernel_for("triton", dtype))


@needs_triton
@pytest.mark.parametrize(("dtype", "left_out"), [(BF16, ()), (FP32, ("causal", "bottom_right", "mask"))], ids=str)
def test_options_while_decoding(dtype, left_out):
    arguments = make_case(set(OPTIONS) - {"packed", *left_out}, dtype, queries=5)
    check_attention(**arguments, backend="triton", kernel=kernel_for("triton", fast_path=False))


@pytest.mark.parametrize("backend", ["naive", "tiled", "sdpa"])
@pytest.mark.parametrize("first", OPTIONS[:-1])
def test_option_pairs_in_pytorch(backend, first):
    for second in OPTIONS[OPTIONS.index(first) + 1 :]:
        options = {first, second} - (SDPA_LACKS if backend == "sdpa" else set())
        check_attention(**make_case(options, FP64, 8, queries=30, heads=2), block_size=16, backend=backend)


@pytest.mark.parametrize("backend", ["naive", "tiled"])
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_all_options_in_pytorch(backend, dtype):
    check_attention(**make_case(OPTIONS, dtype), block_size=48, backend=backend)


@every_backend
@pytest.mark.parametrize("axes", ["bhqk", "1hqk", "b11k", "11q1", "1h11", "qk", "k", ""])
def test_bias_broadcasts(backend, axes):
    sizes = {"b": 2, "h": 2, "q": pick(20, 144), "k": pick(30, 208), "1": 1}
    bias = randn(*(sizes[axis] for axis in axes), dtype=BF16)
    qkv = make_qkv(2, 2, sizes["q"], sizes["k"])
    check_attention(*qkv, bias=bias, causal=True, backend=backend, kernel=kernel_for(backend))


@pytest.mark.parametrize("backend", ["naive", "tiled"])
@pytest.mark.parametrize("axes", ["1hqk", "111k", "11q1", "1h11"])
def test_mask_and_bias_broadcast_over_packed_sequences(backend, axes):
    arguments = make_case({"packed"}, FP64, 8, heads=2)
    sizes = {"h": 2, "q": arguments["q"].shape[2], "k": arguments["k"].shape[2], "1": 1}
    shape = [sizes[axis] for axis in axes]
    check_attention(**arguments, bias=randn(*shape, dtype=FP64), mask=randn(*shape) > -1, backend=backend)


def visibility(backend, queries, keys, **options):
    """With equal scores and one-hot values, the output shows which keys each query sees."""
    q, k = torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, keys, 8)
    out = attention(q.to(DEVICE), k.to(DEVICE), torch.eye(keys, device=DEVICE)[None, None], backend=backend, **options)
    return " ".join("".join("x" if weight > 0 else "." for weight in row) for row in out[0, 0].tolist())


@pytest.mark.parametrize("backend", ["naive", "tiled", "sdpa"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"causal": True}, "x.... xx... xxx.."),
        ({"causal": True, "align": "bottom_right"}, "xxx.. xxxx. xxxxx"),
        ({"window": (0, 0)}, "x.... .x... ..x.."),
        ({"window": (1, None)}, "xxxxx xxxxx .xxxx"),
        ({"window": (0, 2), "align": "bottom_right"}, "..xxx ...xx ....x"),
        ({"window": (1, 2), "causal": True}, "x.... xx... .xx.."),
        ({"window": (2**40, 2**31 - 1)}, "xxxxx xxxxx xxxxx"),
        ({"causal": True, "kv_starts": [1]}, "..... .x... .xx.."),
        ({"causal": True, "align": "bottom_right", "kv_starts": [1], "kv_lengths": [4]}, ".x... .xx.. .xxx."),
    ],
    ids=str,
)
def test_visible_keys(backend, options, expected):
    options = {name: indices(value) if isinstance(value, list) else value for name, value in options.items()}
    assert visibility(backend, 3, 5, **options) == expected


@pytest.mark.parametrize("backend", ["naive", "tiled"])
def test_the_order_of_the_changes_to_a_score(backend):
    q, k, v, bias, slopes, sinks = (
        torch.tensor(x, dtype=FP64, device=DEVICE) for x in ([[2]], [[3], [-1]], [[10], [20]], [5, 7], [0.25], [4])
    )
    out, lse = attention(
        q, k, v, scale=0.5, softcap=2, bias=bias, alibi_slopes=slopes, sinks=sinks, return_lse=True, backend=backend
    )
    first, second = math.exp(2 * math.tanh(3 / 2) + 5), math.exp(2 * math.tanh(-1 / 2) + 7 - 0.25)
    total = first + second + math.exp(4)
    assert out.item() == pytest.approx((10 * first + 20 * second) / total, rel=1e-12)
    assert lse.item() == pytest.approx(math.log(total), rel=1e-12)


@own_backends
def test_sinks_far_from_the_scores(backend):
    sinks = torch.tensor([-math.inf, -200, 0, 200], device=DEVICE)
    check_attention(*make_qkv(1, 4, 40, 30), causal=True, align="bottom_right", sinks=sinks, backend=backend)


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [(1, [8]), (3, [4, 8, 2]), (8, range(1, 9)), (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5])],
)
def test_alibi_slopes(heads, exponents):
    assert torch.equal(alibi_slopes(heads), torch.tensor([2.0**-x for x in exponents]))
