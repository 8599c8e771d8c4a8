"""A pass that is repeated from its recording gives what a fresh one would."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from flashgpt import attention
from flashgpt.kernels.flash import recording
from tests.kernels.accuracy import check_attention
from tests.kernels.support import FP32, LAYOUTS, both_passes, make_qkv, packing

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    monkeypatch.setattr(recording, "_recordings", fresh := {})
    return fresh


def test_new_tensors_and_offsets_reuse_the_recording(recordings):
    calls = [(make_qkv(1, 2, 500), packing(lengths)) for lengths in ([300, 200], [200, 300], [300, 11])]
    for qkv, options in calls:
        check_attention(*qkv, causal=True, **options, backend="triton")
    assert len(recordings) == 2


def test_tensors_that_were_one_may_be_three_later():
    q, k, v = make_qkv(1, 2, 300)
    for inputs in ((q, q, q), (q, k, v), (q, k, k), (k, q, k)):
        check_attention(*inputs, causal=True, backend="triton")


def test_settings_and_layouts_are_not_remembered():
    q, k, v = make_qkv(1, 2, 300)
    shifted = k.new_empty(k.numel() + 1)[1:].view_as(k).copy_(k)
    for keys, options in ((k, {}), (k, {"scale": 0.3}), (LAYOUTS["heads_inside"](k), {}), (shifted, {})):
        check_attention(q, keys, v, causal=True, **options, backend="triton")


def test_tf32_ends_with_its_permission():
    qkv = make_qkv(1, 2, 200, dtype=FP32)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        attention(*qkv, causal=True, backend="triton")
    finally:
        torch.set_float32_matmul_precision(before)
    check_attention(*qkv, causal=True, backend="triton")


def test_a_thread_that_has_never_used_the_gpu():
    first, second = make_qkv(1, 2, 300), make_qkv(1, 2, 300)
    both_passes(attention, *first, causal=True)  # leaves memory in the allocator, so that the thread makes no call
    for qkv in (first, second, [x[:, :, :200] for x in second]):
        with ThreadPoolExecutor(1) as thread:
            out = thread.submit(attention, *qkv, causal=True).result()
        assert torch.equal(out, attention(*qkv, causal=True))


def test_old_recordings_are_dropped(recordings, monkeypatch):
    monkeypatch.setattr(recording, "MOST_LAYOUTS", 3)
    for length in range(100, 110):
        attention.__wrapped__(*make_qkv(1, 2, length), causal=True)  # with no shortcut
        assert 0 < len(recordings) <= 3
