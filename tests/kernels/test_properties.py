"""Random shapes, strides, values and options. The examples are the same in every run."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.kernels.accuracy import check_attention
from tests.kernels.option_cases import OPTIONS, SDPA_LACKS
from tests.kernels.support import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    ON_GPU,
    indices,
    kernel_for,
    make_qkv,
    needs_triton,
    packing,
    pick,
    randn,
)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking would compile and interpret for minutes
    )


@st.composite
def cases(draw, on, dtype, *, longest, shortest=0, dims=None, layouts=tuple(LAYOUTS)):
    """Arguments for `check_attention` with the options in `on`."""
    lengths = st.integers(shortest, longest)
    sequences, key_heads = draw(st.integers(1, 4 if "packed" in on else 2)), draw(st.integers(1, 2))
    heads = key_heads * (draw(st.integers(2, 3)) if "grouped" in on else 1)
    dim, v_dim = dims or (draw(st.integers(1, 40)), draw(st.integers(1, 40)))
    if "packed" in on:
        others = st.lists(st.integers(0, longest), min_size=sequences - 1, max_size=sequences - 1)
        q_lengths, k_lengths = (draw(st.permutations([draw(lengths), *draw(others)])) for _ in "qk")
        batch, queries, keys = 1, *(sum(x) + draw(st.integers(0, 3)) for x in (q_lengths, k_lengths))
    else:
        batch, queries, keys = sequences, draw(lengths), draw(lengths)
        k_lengths = [keys] * batch
    ends = [draw(st.integers(0, length)) if "kv_lengths" in on else length for length in k_lengths]
    starts = [draw(st.integers(0, end)) for end in ends]
    window = draw(st.integers(0, longest)), draw(st.integers(0, longest))
    mask_shape, bias_shape = ([draw(st.sampled_from([n, 1])) for n in (batch, heads, queries, keys)] for _ in "mb")
    orders = [draw(st.sampled_from(layouts)) for _ in "qkvo"]
    spread, mean = draw(st.sampled_from([1, 0.05, 3])), draw(st.sampled_from([0, 2]))

    torch.manual_seed(draw(st.integers(0, 2**16)))
    q, k, v = make_qkv(batch, heads, queries, keys, dim, key_heads=key_heads, v_dim=v_dim, dtype=dtype)
    tensors = q * spread, k + mean, v + mean, randn(batch, heads, queries, v_dim, dtype=dtype)
    arguments = {
        name: LAYOUTS[order](x) for name, order, x in zip(("q", "k", "v", "dout"), orders, tensors, strict=True)
    }
    choices = {
        "causal": {"causal": True},
        "window": {"window": window},
        "bottom_right": {"align": "bottom_right"},
        "packed": packing(q_lengths, k_lengths) if "packed" in on else {},
        "kv_starts": {"kv_starts": indices(starts)},
        "kv_lengths": {"kv_lengths": indices(ends)},
        "mask": {"mask": randn(*mask_shape) > -0.5},
        "bias": {"bias": randn(*bias_shape, dtype=dtype)},
        "alibi": {"alibi_slopes": randn(heads).abs() / 8},
        "softcap": {"softcap": draw(st.sampled_from([1.5, 30.0]))},
        "sinks": {"sinks": randn(heads)},
        "dropout": {"dropout": draw(st.sampled_from([0.1, 0.6]))},
        "dlse": {"dlse": True},
        "deterministic": {"deterministic": True},
    }
    for option in sorted(on):
        arguments |= choices.get(option, {})
    return arguments


def any_case(options=OPTIONS, **limits):
    switches = st.tuples(*(st.booleans() for _ in options)).map(
        lambda on: [x for x, y in zip(options, on, strict=True) if y]
    )
    return st.tuples(switches, st.sampled_from([FP32, BF16, FP16])).flatmap(lambda x: cases(*x, **limits))


@pytest.mark.parametrize("backend", ["naive", "tiled"])
@examples(pick(150, 60))
@given(arguments=any_case(longest=40), block_size=st.integers(5, 50))
def test_any_options_in_pytorch(backend, arguments, block_size):
    check_attention(**arguments, block_size=block_size, backend=backend)


@examples(pick(60, 15))
@given(arguments=any_case([x for x in OPTIONS if x not in SDPA_LACKS], longest=40))
def test_any_options_in_sdpa(arguments):
    check_attention(**arguments, backend="sdpa")


@needs_triton
@pytest.mark.skipif(ON_GPU, reason="each example would compile kernels of its own")
@examples(30)
@given(arguments=any_case(longest=100))
def test_any_options_in_the_interpreter(arguments):
    check_attention(**arguments, backend="triton", kernel="triton-interpreter")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "on"),
    [
        (BF16, "causal grouped"),
        (BF16, "window bottom_right kv_starts kv_lengths"),
        (FP16, "packed causal bottom_right grouped sinks"),
        (BF16, "packed window deterministic"),
        (FP32, "packed window bottom_right kv_lengths grouped"),
    ],
    ids=str,
)
@examples(25)
@given(data=st.data())
def test_any_shape_on_the_gpu(dtype, on, data):
    layouts = tuple(LAYOUTS)[:3]
    arguments = data.draw(cases(on.split(), dtype, shortest=17, longest=700, dims=(64, 64), layouts=layouts))
    fast_path = dtype != FP32 or arguments["max_seqlen_q"] >= 256
    check_attention(**arguments, backend="triton", kernel=kernel_for("triton", fast_path=fast_path))
