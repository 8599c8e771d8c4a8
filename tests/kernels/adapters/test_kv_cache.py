import math

import pytest
import torch

from flashgpt import UnsupportedError, alibi_slopes, flash_attn_with_kvcache
from flashgpt.kernels import fused, shortcuts
from flashgpt.kernels.adapters import kv_cache
from tests.kernels.accuracy import assert_accurate
from tests.kernels.reference import reference_attention
from tests.kernels.support import BF16, DEVICE, FP32, indices, needs_triton, randn, recomputing_backends

CAPACITY = 48


@pytest.fixture(params=["plain", pytest.param("fused", marks=needs_triton)])
def either_append(request, monkeypatch):
    monkeypatch.setattr(fused, "can_fuse", lambda x: request.param == "fused")
    monkeypatch.setattr(shortcuts, "_is_current", lambda x: False)  # or the second would repeat the first


def make_call(lengths, *, rows=None, leftpad=None, cache_rows=3, queries=2, new=2, dtype=FP32):
    """Arguments for two sequences. Slots that hold no token hold NaN."""
    caches = torch.full((2, cache_rows, CAPACITY, 2, 64), math.nan, dtype=dtype, device=DEVICE)
    for s, end in enumerate([lengths] * 2 if isinstance(lengths, int) else lengths):
        caches[:, rows[s] if rows else s, leftpad[s] if leftpad else 0 : end].normal_()
    arguments = {"q": randn(2, queries, 4, 64, dtype=dtype), "k_cache": caches[0], "v_cache": caches[1]}
    if new:
        arguments |= {name: randn(2, new, 2, 64, dtype=dtype) for name in "kv"}
    given = {"cache_seqlens": lengths, "cache_batch_idx": rows, "cache_leftpad": leftpad}
    return arguments | {name: indices(x) if isinstance(x, list) else x for name, x in given.items()}


def make_tables(positions=CAPACITY, pairs=16):
    angles = 3 * randn(positions, pairs)
    return {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}


def rotated(x, positions, call):
    """`x`, (seq, heads, dim), with each pair of features multiplied as a complex number."""
    if "rotary_cos" not in call:
        return x
    turns = torch.complex(call["rotary_cos"], call["rotary_sin"])[positions][:, None]
    pairs, x = torch.arange(turns.shape[2]), x.clone()
    real, imaginary = (
        (2 * pairs, 2 * pairs + 1) if call.get("rotary_interleaved", True) else (pairs, pairs + len(pairs))
    )
    product = torch.complex(x[..., real], x[..., imaginary]) * turns
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def check(call, meaning, run=flash_attn_with_kvcache):
    """Follow each sequence alone, and compare the results and every slot of the caches."""
    expected = {name: call[f"{name}_cache"].clone() for name in "kv"}
    out, lse = run(**call, return_softmax_lse=True)
    assert out.is_contiguous()
    for s, q in enumerate(call["q"]):
        row, start, end = (
            default if (x := call[name]) is None else x if isinstance(x, int) else int(x[s])
            for name, default in (("cache_batch_idx", s), ("cache_leftpad", 0), ("cache_seqlens", CAPACITY))
        )
        if "k" in call:
            slots = torch.arange(end, end + call["k"].shape[1])
            q = rotated(q, end + torch.arange(len(q)) * ("causal" in meaning or "window" in meaning), call)
            expected["k"][row, slots], expected["v"][row, slots] = rotated(call["k"][s], slots, call), call["v"][s]
            end += len(slots)
        inputs = [x.transpose(0, 1)[None] for x in (q, *(cache[row, start:end] for cache in expected.values()))]
        exact_out, exact_lse = reference_attention(*inputs, align="bottom_right", **meaning)
        peer, _ = reference_attention(*inputs, align="bottom_right", dtype=q.dtype, flash=True, **meaning)
        assert_accurate("out", out[s].transpose(0, 1), exact_out[0], peers=[peer[0]])
        assert_accurate("lse", lse[s], exact_lse[0])
    for name, cache in expected.items():
        torch.testing.assert_close(call[f"{name}_cache"], cache, equal_nan=True)


@pytest.mark.parametrize("new", [0, 2])
@pytest.mark.parametrize("lengths", [0, 30, [5, CAPACITY - 2]], ids=str)
def test_appends_in_place_and_attends(lengths, new, either_append):
    check(make_call(lengths, new=new) | {"causal": True}, {"causal": True})


def test_without_lengths_the_whole_cache_counts():
    check(make_call(CAPACITY, new=0) | {"cache_seqlens": None}, {})


@recomputing_backends
@pytest.mark.parametrize(("rows", "new"), [(None, 2), ([2, 0], 2), ([1, 1], 0)])
def test_rows_left_padding_and_score_options(backend, rows, new, monkeypatch):
    monkeypatch.setattr(kv_cache, "choose_backend", lambda *_: backend)
    shared = {"softcap": 2.0, "alibi_slopes": alibi_slopes(4, DEVICE)}
    call = make_call([20, 40], rows=rows, leftpad=[17, 3], new=new)
    check(call | shared | {"softmax_scale": 0.2, "window_size": (9, -1)}, shared | {"scale": 0.2, "window": (9, None)})


@needs_triton
@pytest.mark.parametrize("queries", [1, 20], ids=["decoding", "prefill"])
@pytest.mark.parametrize("heads_outside", [False, True])
def test_triton_picks_rows_in_any_layout(queries, heads_outside, monkeypatch):
    monkeypatch.setattr(kv_cache, "choose_backend", lambda *_: "triton")
    call = make_call([7, 28], rows=[2, 1], queries=queries, new=queries, dtype=BF16)
    if heads_outside:
        call |= {name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ("k_cache", "v_cache")}
    check(call | {"causal": True}, {"causal": True})


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("meaning", [{}, {"causal": True}], ids=["full", "causal"])
@pytest.mark.parametrize(("queries", "new", "pairs"), [(2, 2, 16), (3, 1, 32), (1, 3, 5)])
def test_rotary_tables_turn_queries_and_new_keys(interleaved, meaning, queries, new, pairs, either_append):
    call = make_call([5, 40], rows=[2, 0], leftpad=[2, 0], queries=queries, new=new) | make_tables(pairs=pairs)
    check(call | meaning | {"rotary_interleaved": interleaved}, meaning)


FAULTS = {
    "full": ({"cache_seqlens": CAPACITY - 1}, ValueError, "cache is full"),
    "one_row_full": ({"cache_seqlens": indices([3, CAPACITY - 1])}, ValueError, "cache is full"),
    "negative_length": ({"cache_seqlens": indices([3, -2])}, ValueError, "negative"),
    "no_lengths": ({"cache_seqlens": None}, ValueError, "need cache_seqlens"),
    "no_such_row": ({"cache_batch_idx": indices([0, 3])}, ValueError, "cache_batch_idx"),
    "negative_row": ({"cache_batch_idx": indices([0, -1]), "cache_seqlens": 5}, ValueError, "cache_batch_idx"),
    "padding_past_the_end": ({"cache_leftpad": indices([6, 0])}, ValueError, "cache_leftpad"),
    "short_tables": (make_tables(positions=10), ValueError, "rotary tables"),
    "wide_tables": (make_tables(pairs=33), ValueError, "rotary_cos"),
    "one_table": (make_tables() | {"rotary_sin": None}, TypeError, "rotary_sin"),
    "tables_without_keys": (make_tables() | {"k": None, "v": None}, ValueError, "only together with new k"),
    "keys_without_values": ({"v": None}, TypeError, "v must be a tensor"),
    "values_of_another_shape": ({"v": randn(2, 1, 2, 64)}, ValueError, "v must have shape"),
    "values_of_another_type": ({"v": randn(2, 2, 2, 64, dtype=BF16)}, TypeError, "v must have dtype"),
    "wrong_option": ({"softcap": -1.0}, ValueError, "softcap"),
    "paged": ({"block_table": indices([[0], [1]])}, UnsupportedError, "block_table"),
    "splits": ({"num_splits": 2}, UnsupportedError, "num_splits"),
}


def assert_refused_with_nothing_written(fault, run=flash_attn_with_kvcache):
    changes, error, message = FAULTS[fault]
    call = make_call([5, 9]) | changes
    caches = [call["k_cache"], call["v_cache"]]
    before = [x.clone() for x in caches]
    with pytest.raises(error, match=message):
        run(**call)
    torch.testing.assert_close(caches, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_call_that_raises_writes_nothing(fault, either_append):
    assert_refused_with_nothing_written(fault)


def test_many_heads_and_values_of_another_dim(either_append):
    call = make_call([5, 9]) | make_tables(pairs=12) | {"q": randn(2, 2, 40, 24)}
    for name, dim in (("k", 24), ("v", 40)):
        call |= {name: randn(2, 2, 40, dim), f"{name}_cache": randn(3, 40, CAPACITY, dim).transpose(1, 2)}
    check(call, {})


def test_a_stream_of_like_calls_follows_the_lengths_until_the_cache_is_full():
    call = make_call([5, CAPACITY - 4], queries=1, new=1) | make_tables(2 * CAPACITY) | {"causal": True}
    for _ in range(4):
        call |= {name: torch.randn_like(call[name]) for name in "qkv"}
        check(call, {"causal": True})
        call["cache_seqlens"] = call["cache_seqlens"] + 1
    with pytest.raises(ValueError, match="cache is full"):
        flash_attn_with_kvcache(**call, return_softmax_lse=True)


def test_autograd_notices_that_a_cache_it_saved_was_written(either_append):
    call = make_call([5, 9])
    for _ in range(2):  # the second call may take a shortcut
        weight = torch.ones((), device=DEVICE, requires_grad=True)
        loss = (weight * call["k_cache"]).sum()
        flash_attn_with_kvcache(**call)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_compiles_whole_and_still_checks_before_it_writes():
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    check(make_call([5, 40], rows=[2, 0]) | make_tables() | {"causal": True}, {"causal": True}, compiled)
    assert_refused_with_nothing_written("one_row_full", compiled)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lengths():
    call = make_call([6, 41], rows=[2, 0]) | {"causal": True}
    call["cache_seqlens"] -= 1
    flash_attn_with_kvcache(**call)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    call["cache_seqlens"] += 1

    def replay(**_):
        graph.replay()
        return results

    check(call, {"causal": True}, replay)
