"""The operator among PyTorch's machinery: the compiler, checkpointing, streams, graphs and higher derivatives."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from flashgpt import attention
from flashgpt.kernels import passes
from flashgpt.kernels.arguments import build_problem
from flashgpt.kernels.backends.dropout import draw_seed
from tests.kernels.accuracy import assert_accurate, check_attention
from tests.kernels.option_cases import OPTIONS, SDPA_LACKS, make_case
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP32,
    FP64,
    LAYOUTS,
    both_passes,
    every_backend,
    indices,
    make_qkv,
    own_backends,
    packing,
    pick,
    randn,
    recomputing_backends,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(results, expected):
    """Sums may be ordered differently from run to run."""
    for name, result, wanted in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        assert_accurate(name, result, wanted.double())


@recomputing_backends
@pytest.mark.parametrize("options", ["none", "all"])
def test_opcheck(backend, options):
    q, k, v = (LAYOUTS["heads_inside"](x).requires_grad_() for x in make_qkv(1, 2, 20, dim=32, dtype=FP32))
    problem = build_problem(q, k, v)
    if options == "all":
        arguments = make_case(set(OPTIONS) - {"dlse"}, FP32, 32, queries=17, heads=1)
        for name in ("q", "k", "v", "bias", "sinks"):
            arguments[name] = arguments[name].nan_to_num(neginf=0).requires_grad_()
        problem = build_problem(**arguments)._replace(seed=draw_seed(DEVICE))
    torch.library.opcheck(torch.ops.flashgpt.attention, (*problem, backend))

    problem = [x.detach() if isinstance(x, torch.Tensor) else x for x in problem]
    out, lse = torch.ops.flashgpt.attention(*problem, backend)
    arguments = (out, lse, torch.randn_like(out), None, options == "all", backend, *problem)
    torch.library.opcheck(
        torch.ops.flashgpt.attention_backward, arguments, test_utils=("test_schema", "test_faketensor")
    )


@every_backend
def test_compiles_whole_with_every_option(backend):
    options = set(OPTIONS) - (SDPA_LACKS if backend == "sdpa" else set())
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    check_attention(**make_case(options, FP32, 32, queries=20, heads=pick(1, 6)), run=compiled, backend=backend)


@every_backend
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_one_graph_serves_many_lengths(backend, packed):
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (100, 101, 117, 200):
        options = packing([length - 30, 30]) if packed else {}
        with torch.compiler.set_stance("default" if length == 100 else "fail_on_recompile"):
            check_attention(*make_qkv(1, 2, length), causal=True, **options, run=compiled, backend=backend)


@pytest.mark.gpu
def test_inductor_with_strided_inputs_under_autocast():
    def layer(x):
        with torch.autocast("cuda", BF16):
            q, k, v = (2 * x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
            return attention(q, k, v, causal=True).transpose(1, 2).flatten(2) * 2

    x = randn(2, 300, 3 * 2 * 64)
    results, expected = both_passes(torch.compile(layer, fullgraph=True), x), both_passes(layer, x)
    for name, result, wanted in zip(("out", "dx"), results, expected, strict=True):
        assert_accurate(name, result, wanted.double(), dtype=BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_new_lengths_and_batch_sizes_compile_few_kernels(dtype, monkeypatch):
    import triton

    def run(lengths):
        for length in lengths:
            both_passes(attention, *make_qkv(1 + length % 3, 2, length, dtype=dtype), causal=True, backend="triton")

    run(range(100, 117))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    run(range(117, 201))
    assert len(compiled) <= 3, compiled


@own_backends
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout_mask(backend, reentrant):
    def gradients(wrap):
        torch.manual_seed(1)
        inputs = [x.requires_grad_() for x in make_qkv(1, 1, 40)]
        out = wrap(lambda *x: attention(*x, causal=True, dropout=0.3, backend=backend), *inputs)
        out.square().sum().backward()
        return out.detach(), *(x.grad for x in inputs)

    assert_same(gradients(lambda *x: checkpoint(*x, use_reentrant=reentrant)), gradients(lambda f, *x: f(*x)))


@every_backend
@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: FlopCounterMode(display=False)])
def test_modes(backend, context):
    q, k, v = make_qkv(1, 2, 30)
    expected = attention(q, k, v, causal=True, backend=backend)
    with context():
        assert torch.equal(attention(q.clone(), k, v, causal=True, backend=backend), expected)


@pytest.mark.parametrize("backend", ["auto", "naive", "triton"])
def test_meta_tensors(backend):
    q, k, v = (x.to("meta") for x in make_qkv(2, 4, 5, 7, v_dim=16, key_heads=2))
    results = both_passes(attention, q, k, v, causal=True, backend=backend)
    assert [x.shape for x in results] == [(2, 4, 5, 16), q.shape, k.shape, v.shape]


@recomputing_backends
def test_per_sample_gradients_by_torch_func(backend):
    def loss(q, k, v, dout):
        out = attention(q, k, v, backend=backend)
        return (out * dout).sum(), out

    *qkv, dout = (randn(2, 2, 20, 64) for _ in range(4))
    gradients, out = torch.vmap(torch.func.grad(loss, argnums=(0, 1, 2), has_aux=True))(*qkv, dout)
    assert_same((out, *gradients), both_passes(attention, *qkv, dout=dout, backend=backend))


@recomputing_backends
def test_a_second_derivative_raises(backend):
    q, k, v = (x.requires_grad_() for x in make_qkv(1, 1, 20))
    [dq] = torch.autograd.grad(attention(q, k, v, backend=backend).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (dq.square().sum() + q.sum()).backward()


@recomputing_backends
def test_a_forward_mode_derivative_raises(backend):
    q, k, v = make_qkv(1, 1, 20)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v, backend=backend)


def test_naive_has_the_right_second_derivative():
    def function(q, k, v, bias, sinks):
        return attention(q, k, v, causal=True, align="bottom_right", softcap=2, bias=bias, sinks=sinks, backend="naive")

    inputs = *make_qkv(1, 2, 4, 3, 2, dtype=FP64), randn(4, 3, dtype=FP64), randn(2, dtype=FP64)
    assert torch.autograd.gradgradcheck(function, [x.requires_grad_() for x in inputs])


@recomputing_backends
def test_an_input_changed_before_the_backward_pass_is_noticed(backend):
    q, k, v = make_qkv(1, 1, 20)
    lengths = indices([15])
    out = attention(q.requires_grad_(), k, v, causal=True, kv_lengths=lengths, backend=backend)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_deterministic_follows_pytorch():
    q, k, v = make_qkv(1, 1, 4)
    assert not build_problem(q, k, v).deterministic
    torch.use_deterministic_algorithms(True)
    try:
        assert build_problem(q, k, v).deterministic and not build_problem(q, k, v, deterministic=False).deterministic
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@every_backend
def test_no_call_waits_for_the_gpu(backend):
    arguments = make_case(set(OPTIONS) - {"dlse"} - (SDPA_LACKS if backend == "sdpa" else set()), BF16, 128)
    q, k, v, bias = (arguments.pop(name) for name in ("q", "k", "v", "bias"))
    with waiting_forbidden():
        results = both_passes(lambda *x: attention(*x[:3], bias=x[3], **arguments, backend=backend), q, k, v, bias)
    assert all(x.isfinite().all() for x in results)


@pytest.mark.gpu
@recomputing_backends
@pytest.mark.parametrize("kind", ["packed", "decoding"])
def test_a_cuda_graph_replays_with_new_values_and_lengths(backend, kind):
    if kind == "packed":
        inputs, options = make_qkv(1, 4, 600), packing([400, 0, 200])
        index, new_index = options["cu_seqlens_q"], indices([0, 130, 470, 590])
    else:
        index, new_index = indices([3000, 20]), indices([5, 2500])
        inputs, options = make_qkv(2, 4, 1, 3008, key_heads=2), {"kv_lengths": index, "align": "bottom_right"}

    def step():
        return both_passes(attention, *inputs, causal=True, **options, backend=backend)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):  # capture fails for a launch on any other stream
        results = step()
    index.copy_(new_index)
    for _ in range(2):
        for x in inputs:
            x.normal_()
        graph.replay()
        assert_same(results, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current():
    check_attention(*(x.to("cuda:1") for x in make_qkv(1, 2, 200)), causal=True, backend="triton")


@recomputing_backends
@pytest.mark.parametrize("length", pick([40], [300, 4100]))
def test_gradients_can_go_into_one_buffer(backend, length):
    inputs, dout = make_qkv(1, 2, length), randn(1, 2, length, 64, dtype=BF16)
    problem = build_problem(*inputs, causal=True)
    out, lse = passes.forward(backend, problem)
    into = dout.new_full((1, length, 3, 2, 64), torch.nan).permute(2, 0, 3, 1, 4).unbind()
    passes.backward(backend, problem, out, lse, dout, None, False, into)
    assert_same((out, *into), both_passes(attention, *inputs, dout=dout, causal=True, backend=backend))
