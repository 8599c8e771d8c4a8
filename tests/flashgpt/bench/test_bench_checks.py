"""The cases, the ways of calling peers, and the check that stands between a result and the stopwatch."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from flashgpt import attention
from flashgpt.bench import flex, implementations, unfused
from flashgpt.bench.attention import AttentionCase
from flashgpt.bench.case import BOTH, FORWARD, OURS, CannotRun, WrongResult
from flashgpt.bench.runner import Runner
from flashgpt.bench.suite import gpu_cases
from flashgpt.config.bench import CaseOptions
from flashgpt.hardware import Hardware

CPU = torch.device("cpu")
OPTIONS = [
    {},
    {"causal": False, "kv_heads": 2},
    {"window": [140, 0]},
    {"window": [20, 150], "causal": False, "alibi": True},
    {"queries": 7, "alibi": True},
    {"queries": 1, "causal": False, "backward": False},
    {"bias": True, "causal": False},
    {"documents": [1, 270, 29], "softcap": 2.0},
    {"window": [0, 0]},
    {"peaked": True, "dtype": "bf16"},
    {"dropout": 0.2},
]


def make_case(**options):
    batch = 1 if "documents" in options else 2
    return AttentionCase("test", (batch, 4, 300, 32), CaseOptions(**{"dtype": "fp32"} | options))


def check(case, implementation=OURS):
    return Runner(Hardware.select("cpu", "auto")).check(case, implementation)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_right_results_pass(options):
    case = make_case(**options)
    gradients = {"dq", "dk", "dv"} if case.options.backward else set()
    for implementation in (OURS, "naive" if "documents" in options else "sdpa"):
        assert check(case, implementation).errors.keys() - {"dbias"} == {"out", *gradients}


def wrong_gradient(q, k, v, **options):
    return attention(q, 1.01 * k - 0.01 * k.detach(), v, **options)


def last_head_lost(q, k, v, **options):
    return attention(q, k, v, **options) * torch.tensor([1, 1, 1, 0]).view(4, 1, 1)


def other_mask_backward(q, k, v, **options):
    first, second = attention(q, k, v, **options), attention(q, k, v, **options)
    return first.detach() + (second - second.detach())


def less_dropout(q, k, v, **options):
    return attention(q, k, v, **options | {"dropout": 0.1}) * 0.9 / 0.8


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        (wrong_gradient, {}, "dk is off"),
        (last_head_lost, {"dtype": "bf16"}, "out is off"),
        (lambda *operands, **options: attention(*operands, **options) * torch.nan, {}, "not finite"),
        (other_mask_backward, {"dropout": 0.2}, "dq is off"),
        (less_dropout, {"dropout": 0.2}, "dropout removes 0.10"),
    ],
)
def test_wrong_results_are_caught(monkeypatch, fault, options, message):
    monkeypatch.setattr(implementations, "attention", fault)
    with pytest.raises(WrongResult, match=message):
        check(make_case(**options))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", OPTIONS[2:5] + OPTIONS[6:8], ids=str)
def test_flex_gets_the_same_problem(options):
    case = make_case(**options | {"backward": False})
    inputs = case.inputs(CPU)
    mask = flex.block_mask(inputs)
    out = flex_attention(*(x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v)), flex.score_mod(inputs), mask)
    torch.testing.assert_close(out, case.build(OURS, CPU).passes[FORWARD]())
    if mask is not None:
        expected = create_block_mask(mask.mask_mod, None, None, inputs.queries, inputs.keys, device="cpu")
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices"):
            torch.testing.assert_close(getattr(mask, name), getattr(expected, name))


def test_a_peer_says_why_it_cannot_run():
    with pytest.raises(CannotRun, match="no option for softcap"):
        check(make_case(softcap=30.0), "sdpa")
    with pytest.raises(CannotRun, match="No viable backend"):
        implementations._sdpa(make_case().inputs(CPU), [SDPBackend.CUDNN_ATTENTION])


def test_flops_count_only_visible_pairs():
    case = make_case(documents=[100, 200], window=[9, 0])
    pairs = 300 * 10 - 2 * sum(range(10))
    assert case.work() == {FORWARD: 4 * 4 * 32 * pairs, BOTH: 14 * 4 * 32 * pairs}


@pytest.mark.parametrize("kind", [unfused.SoftmaxCase, unfused.ScoresCase])
def test_unfused_operators_are_checked_but_never_timed_in_the_interpreter(monkeypatch, kind):
    case = kind("test", (1, 2, 8, 16), CaseOptions(dtype="fp32"))
    monkeypatch.setattr(unfused, "is_interpreted", lambda: True)
    with pytest.raises(CannotRun, match="interpreter"):
        check(case)
    assert check(case, "eager").errors
    if not torch.cuda.is_available():
        monkeypatch.setattr(unfused, "is_interpreted", lambda: False)
        assert check(case).errors


def test_built_in_cases_have_distinct_names():
    names = [case.name for case in gpu_cases()]
    assert len(set(names)) == len(names)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [OURS, "fa2"])
def test_a_turn_on_a_gpu_gives_every_figure(implementation):
    runner, case = Runner(Hardware.select("cuda", "auto")), replace(make_case(dtype="fp16"), shape=(2, 4, 512, 64))
    runner.check(case, implementation)
    assert runner.load(case, implementation)[FORWARD] >= 2 * 2 * 4 * 512 * 64
    samples = runner.take_turn(implementation, BOTH, turn_ms=2)
    assert samples.gpu_ms and samples.wall_ms and samples.host_ms
