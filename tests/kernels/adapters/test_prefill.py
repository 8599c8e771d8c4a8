import itertools
import math

import pytest
import torch

from flashgpt import context_attention_fwd
from tests.kernels.accuracy import assert_accurate
from tests.kernels.reference import reference_parts
from tests.kernels.support import (
    BF16,
    FP32,
    FP64,
    both_families,
    indices,
    pick,
    poisoned_memory,
    randn,
    recomputing_backends,
)

UNTOUCHED = 7.0


def check(starts, lengths, tokens, heads, key_heads, dtype, reference_options, index_type=torch.int32, **options):
    q, k, v = (randn(tokens, count, 128, dtype=dtype) for count in (heads, key_heads, key_heads))
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
    gaps = sorted(set(range(tokens)).difference(*(range(span.start, span.stop) for span in spans)))
    q[gaps] = k[gaps] = v[gaps] = math.nan
    o = torch.full_like(q, UNTOUCHED)
    with poisoned_memory():
        context_attention_fwd(
            q, k, v, o, indices(starts, index_type), indices(lengths, index_type), max(lengths), **options
        )

    assert (o[gaps] == UNTOUCHED).all()
    for span in spans:
        *qkv, out = (x[span].transpose(0, 1)[None] for x in (q, k, v, o))
        exact, *peers = (
            reference_parts(*qkv, dtype=precision, flash=flash, **reference_options)[0]
            for precision, flash in ((FP64, False), (dtype, False), (dtype, True))
        )
        assert_accurate(f"tokens {span.start} to {span.stop}", out, exact, peers=peers)


@recomputing_backends
@both_families
@pytest.mark.parametrize(
    ("causal", "back", "ahead", "window"),
    [
        (True, None, None, (None, None)),
        (False, 0, 0, (None, None)),
        (False, 32, 32, (32, 32)),
        (False, 32, 0, (32, None)),
        (False, 0, 32, (None, 32)),
    ],
    ids=str,
)
def test_a_batch_of_prompts(backend, dtype, causal, back, ahead, window):
    lengths = pick([70, 45], [512, 1024, 777, 640, 901])
    starts = [0, *itertools.accumulate(lengths)][:-1]
    options = {"is_causal": causal, "sliding_window_q": back, "sliding_window_k": ahead, "backend": backend}
    heads, key_heads = pick((2, 1), (32, 8))
    check(starts, lengths, sum(lengths), heads, key_heads, dtype, {"causal": causal, "window": window}, **options)


@recomputing_backends
@both_families
def test_sequences_in_any_order_with_gaps(backend, dtype):
    options = {"index_type": torch.int64, "softmax_scale": 0.2, "backend": backend}
    check([200, 3, 60, 150], [141, 40, 0, 1], 350, 2, 2, dtype, {"causal": True, "scale": 0.2}, **options)


def test_starts_may_be_cumulative_offsets():
    check([0, 20, 50], [20, 30], 50, 2, 1, BF16, {"causal": True})


def test_compiles_whole():
    def run(q):
        o = torch.zeros_like(q)
        context_attention_fwd(q, q, q, o, starts, lengths, 20)
        return o + 1

    torch.compiler.reset()
    q, starts, lengths = randn(40, 2, 128, dtype=BF16), indices([22, 0]), indices([15, 20])
    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(q), run(q))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"o": torch.zeros(10, 2, 4)}, ValueError, "o must have shape"),
        ({"o": torch.zeros(10, 2, 8).half()}, TypeError, "o must have dtype"),
        ({"o": torch.zeros(8).expand(10, 2, 8)}, ValueError, "o must not be an expanded"),
        ({"k": torch.zeros(9, 2, 8)}, ValueError, "k must have shape"),
        ({"b_start_loc": torch.tensor([0])}, ValueError, "b_start_loc must have shape"),
        ({"b_start_loc": torch.tensor([-1, 4])}, ValueError, "b_start_loc must lie within"),
        ({"b_start_loc": torch.tensor([0, 3])}, ValueError, "overlap"),
        ({"b_seq_len": torch.tensor([4, 7])}, ValueError, "b_seq_len must keep"),
        ({"b_seq_len": torch.tensor([4.0, 6.0])}, TypeError, "b_seq_len must have dtype"),
        ({"max_input_len": 5}, ValueError, "max_input_len must cover"),
        ({"sliding_window_q": -1}, ValueError, "sliding_window_q"),
        ({"backend": "sdpa"}, ValueError, "backend"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {name: torch.zeros(10, 2, 8, dtype=FP32) for name in "qkvo"}
    arguments |= {"b_start_loc": torch.tensor([0, 4]), "b_seq_len": torch.tensor([4, 6]), "max_input_len": 6}
    with pytest.raises(error, match=message):
        context_attention_fwd(**arguments | change)
