"""A call that takes a shortcut gives what the whole way would."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flashgpt import attention
from flashgpt.kernels import shortcuts
from flashgpt.kernels.shortcuts import note_launches, run_each_time, with_shortcuts
from tests.kernels.support import BF16, FP32, LAYOUTS, indices, make_qkv, packing


class Spy:
    """A function of one step, which notes the addresses that it gets."""

    def __init__(self, prepare=lambda x: x):
        self.prepare, self.whole_calls, self.launches = prepare, 0, []
        self.call = with_shortcuts(self.function)

    def function(self, x, option=None):
        self.whole_calls += 1
        x, out = self.prepare(x), torch.empty(2, 3)
        self.launches.append([x.data_ptr(), out.data_ptr()])
        note_launches(self.launches.append, [x, out], [out, None])
        return out.T


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(shortcuts, "_is_current", lambda x: True)


def test_a_like_call_repeats_the_launches_on_new_tensors(on_the_cpu):
    spy, inputs = Spy(), [torch.zeros(4) for _ in range(3)]
    results = [spy.call(x) for x in inputs]
    assert spy.whole_calls == 1
    assert spy.launches == [[x.data_ptr(), out.data_ptr()] for x, out in zip(inputs, results, strict=True)]
    assert {(out.shape, out.stride()) for out in results} == {((3, 2), (1, 3))}
    assert len({out.data_ptr() for out in results}) == 3


def test_any_difference_takes_the_whole_way(on_the_cpu):
    spy, x = Spy(), torch.zeros(4)
    others = torch.zeros(5), torch.zeros(8)[::2], torch.zeros(5)[1:], x.int()
    calls = [(x,), *((y,) for y in others), (x, 1), (x, True), (x, [1]), (x, [1]), (x, x), (x, x.clone())]
    for arguments in calls:
        spy.call(*arguments)
    assert spy.whole_calls == len(calls)


def test_a_tensor_that_pytorch_made_rules_a_shortcut_out(on_the_cpu):
    spy = Spy(prepare=torch.clone)
    for _ in range(3):
        spy.call(torch.zeros(4))
    assert spy.whole_calls == 3


def test_a_shortcut_checks_values_before_it_launches(on_the_cpu):
    def refuse_negative(arguments):
        if arguments[1].min() < 0:
            raise ValueError("negative")

    spy = Spy(prepare=lambda x: run_each_time(refuse_negative, [None, x]) or x)
    spy.call(torch.ones(4))
    with pytest.raises(ValueError, match="negative"):
        spy.call(-torch.ones(4))
    assert spy.whole_calls == len(spy.launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("layout", ["contiguous", "heads_inside"])
def test_attention_gives_the_same_bits_either_way(queries, layout):
    for length in (2000, 3, 777):
        qkv = [LAYOUTS[layout](x) for x in make_qkv(2, 4, queries, 2000, key_heads=2)]
        options = {"kv_lengths": indices([length, 9]), "causal": True, "align": "bottom_right", "return_lse": True}
        for actual, wanted in zip(attention(*qkv, **options), attention.__wrapped__(*qkv, **options), strict=True):
            assert torch.equal(actual, wanted)
            assert actual.stride() == wanted.stride()


@pytest.mark.gpu
def test_attention_still_heeds_what_is_not_in_its_layouts():
    qkv = make_qkv(1, 2, 300, dtype=FP32)
    assert not torch.equal(*(attention(*qkv, dropout=0.5) for _ in range(2)))
    assert attention(*qkv).dtype == FP32
    with torch.autocast("cuda", BF16):
        assert attention(*qkv).dtype == BF16
    offsets = packing([200, 100])["cu_seqlens_q"]
    attention(*qkv, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        attention(*qkv, cu_seqlens_q=offsets.add_(1), cu_seqlens_k=offsets)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "length"), [(4, 2, 300), (8, 1, 1024)])
def test_training_calls_give_the_same_bits_either_way(heads, key_heads, length):
    def gradients(function, qkv, dout):
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = function(*leaves, causal=True, window=(500, None))
        return out, *torch.autograd.grad(out, leaves, dout)

    for layout in ("contiguous", "contiguous", "contiguous", "heads_inside", "transposed", "transposed"):
        qkv = make_qkv(2, heads, length, key_heads=key_heads)
        dout = LAYOUTS[layout](torch.randn_like(qkv[0]))
        actual, wanted = gradients(attention, qkv, dout), gradients(attention.__wrapped__, qkv, dout)
        assert all(map(torch.equal, actual, wanted))
    assert "Differentiable" in actual[0].grad_fn.name()


@pytest.mark.gpu
def test_a_checkpointed_call_may_take_the_shortcut_only_when_it_runs_again():
    qkv = [x.requires_grad_() for x in make_qkv(1, 3, 333)]
    outs = checkpoint(attention, *qkv, use_reentrant=False), attention.__wrapped__(*qkv)
    assert all(map(torch.equal, *(torch.autograd.grad(out.sum(), qkv) for out in outs)))


@pytest.mark.gpu
def test_arguments_by_keyword_get_their_own_gradients():
    q, k, v = qkv = [x.requires_grad_() for x in make_qkv(1, 3, 222)]
    wanted = torch.autograd.grad(attention(q, k, v).sum(), qkv)
    for _ in range(3):
        assert all(map(torch.equal, torch.autograd.grad(attention(q, v=v, k=k).sum(), qkv), wanted))
