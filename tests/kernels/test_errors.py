"""Bad input gets an error that names the argument."""

import math

import pytest
import torch

from flashgpt import UnsupportedError, attention, attention_kernel
from tests.kernels.support import (
    DEVICE,
    FP32,
    FP64,
    every_backend,
    indices,
    make_qkv,
    needs_triton,
    randn,
    run_python,
)


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def offsets(q, k=None):
    return {"cu_seqlens_q": torch.tensor(q), "cu_seqlens_k": torch.tensor(k or q)}


BAD_ARGUMENTS = [
    ({"q": [[1.0]]}, TypeError, "q must be a tensor"),
    ({"q": zeros(1, 4, 6, 8, dtype=torch.int32)}, TypeError, "q must have dtype"),
    ({"k": zeros(1, 2, 6, 8).half()}, TypeError, "q, k and v must have the same dtype"),
    ({"v": zeros(1, 2, 6, 8, device="meta")}, ValueError, "v must be on the same device"),
    ({"q": zeros(4, 6, 8)}, ValueError, "q, k and v must all have shape"),
    ({name: zeros(8) for name in "qkv"}, ValueError, "q, k and v must all have shape"),
    ({"q": zeros(2, 4, 6, 8)}, ValueError, "same batch size"),
    ({"q": zeros(1, 3, 6, 8)}, ValueError, "heads of k must divide"),
    ({"q": zeros(1, 4, 6, 9)}, ValueError, "q and k must have the same head dim"),
    ({"v": zeros(1, 2, 5, 8)}, ValueError, "v must have the heads and length of k"),
    ({"v": zeros(1, 1, 6, 8)}, ValueError, "v must have the heads and length of k"),
    ({name: zeros(6, 257) for name in "qkv"}, ValueError, "head dim of q and k must be between 1 and 256"),
    ({name: zeros(6, 0) for name in "qkv"}, ValueError, "head dim of q and k must be between 1 and 256"),
    ({"v": zeros(1, 2, 6, 257)}, ValueError, "head dim of v"),
    ({"causal": "no"}, TypeError, "causal"),
    ({"causal": zeros(6, 6)}, TypeError, "causal"),
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number"),
    ({"window": 4}, TypeError, "window must be a pair"),
    ({"window": (-1, None)}, ValueError, r"window\[0\] must be at least 0"),
    ({"window": (None, 1.5)}, TypeError, r"window\[1\] must be an integer"),
    ({"align": "bottom"}, ValueError, "align"),
    ({"mask": zeros(6, 6)}, TypeError, "mask must have dtype torch.bool"),
    ({"mask": zeros(2, 6, 6).bool()}, ValueError, "mask must broadcast"),
    ({"mask": zeros(1, 1, 1, 6, 6).bool()}, ValueError, "mask must broadcast"),
    ({"bias": zeros(6, 6).bool()}, TypeError, "bias must have dtype"),
    ({"bias": zeros(6, 5)}, ValueError, "bias must broadcast"),
    ({"bias": zeros(6, 6, device="meta")}, ValueError, "bias must be on the same device"),
    ({"alibi_slopes": zeros(2)}, ValueError, "alibi_slopes must have shape"),
    ({"alibi_slopes": zeros(4, requires_grad=True)}, ValueError, "alibi_slopes get no gradient"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": math.inf}, ValueError, "softcap must be finite"),
    ({"sinks": zeros(1, 4)}, ValueError, "sinks must have shape"),
    ({"dropout": 1.0}, ValueError, "dropout"),
    ({"dropout": -0.1}, ValueError, "dropout"),
    ({"cu_seqlens_q": torch.tensor([0, 6])}, ValueError, "cu_seqlens_k must be given together"),
    ({"max_seqlen_q": 6}, ValueError, "pass cu_seqlens_q"),
    (offsets([0.0, 6.0]), TypeError, "cu_seqlens_q must have dtype"),
    (offsets([[0, 6]]), ValueError, "cu_seqlens_q must have shape"),
    (offsets([0, 6], [0, 3, 6]), ValueError, "cu_seqlens_k must have shape"),
    (offsets([1, 6]), ValueError, "cu_seqlens_q must start at 0"),
    (offsets([0, 3, 6], [0, 4, 2]), ValueError, "cu_seqlens_k must not decrease"),
    (offsets([0, 7]), ValueError, "cu_seqlens_q must not decrease or pass"),
    (offsets([0, 2, 6]) | {"max_seqlen_q": 3}, ValueError, "max_seqlen_q must cover"),
    (offsets([0, 6]) | {"max_seqlen_k": torch.tensor(6)}, TypeError, "max_seqlen_k must be an integer"),
    (offsets([0, 6]) | {name: zeros(2, 6, 8) for name in "qkv"}, ValueError, "batch size of q must be 1"),
    (offsets([0, 2, 6]) | {"kv_lengths": torch.tensor([3, 3])}, ValueError, "kv_lengths must be between"),
    ({"kv_lengths": torch.tensor([7])}, ValueError, "kv_lengths must be between"),
    ({"kv_lengths": torch.tensor([3, 3])}, ValueError, "kv_lengths must have shape"),
    ({"kv_lengths": [3]}, TypeError, "kv_lengths must be a tensor"),
    ({"kv_starts": torch.tensor([-1])}, ValueError, "kv_starts must be between"),
    ({"kv_starts": torch.tensor([4]), "kv_lengths": torch.tensor([3])}, ValueError, "between 0 and kv_lengths"),
    ({"block_size": 0}, ValueError, "block_size"),
    ({"backend": "flash"}, ValueError, "backend must be one of"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS])
def test_bad_arguments(change, error, message):
    arguments = {"q": zeros(1, 4, 6, 8), "k": zeros(1, 2, 6, 8), "v": zeros(1, 2, 6, 8)} | change
    for function in (attention, attention_kernel):
        with pytest.raises(error, match=message):
            function(**arguments)


@every_backend
def test_offsets_are_read_and_checked_when_no_maximum_is_given(backend):
    wrong = indices([0, 30, 20])
    with pytest.raises(ValueError, match="cu_seqlens_q must not decrease"):
        attention(*make_qkv(1, 1, 30), cu_seqlens_q=wrong, cu_seqlens_k=wrong, backend=backend)


@pytest.mark.parametrize("option", ["softcap", "sinks", "dropout", "return_lse"])
def test_sdpa_refuses_what_it_lacks(option):
    value = {"softcap": 5.0, "sinks": randn(1), "dropout": 0.1, "return_lse": True}[option]
    with pytest.raises(UnsupportedError, match=option):
        attention(*make_qkv(1, 1, 4, dtype=FP32), backend="sdpa", **{option: value})


@needs_triton
def test_triton_refuses_float64():
    with pytest.raises(UnsupportedError, match="float64"):
        attention(*make_qkv(1, 1, 4, dtype=FP64), backend="triton")


@needs_triton
def test_an_interpreter_turned_on_too_late_is_named():
    code = """
import os, torch, triton, flashgpt
os.environ["TRITON_INTERPRET"] = "1"
flashgpt.attention(*torch.ones(3, 4, 8), backend="triton")
"""
    last_line = run_python(code).stderr.splitlines()[-1]
    assert "UnsupportedError" in last_line and "TRITON_INTERPRET=1" in last_line


def test_the_pytorch_backends_need_nothing_but_torch():
    code = """
import sys
sys.modules["triton"] = None  # as if it were not installed
import torch, flashgpt
x = torch.ones(4, 8, requires_grad=True)
for backend in ("auto", "naive", "tiled", "sdpa"):
    flashgpt.attention(x, x, x, backend=backend).sum().backward()
assert not {"hydra", "wandb", "transformers"} & set(sys.modules)
flashgpt.attention(x, x, x, backend="triton")
"""
    assert "UnsupportedError: Triton is not installed" in run_python(code).stderr.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("triton", "packed([0, 90, 50])"),
        ("triton", "packed([0, 50, 10**9])"),
        ("triton", "packed([5, 50, 100])"),
        ("triton", "dict(kv_lengths=on_gpu([101]))"),
        ("tiled", "packed([0, 50, 10**9])"),
        ("naive", "packed([0, 10, 100], longest=50)"),
    ],
)
def test_wrong_indices_on_the_gpu_fail_an_assertion_there(backend, options):
    code = f"""
import torch, flashgpt
on_gpu = lambda values: torch.tensor(values, dtype=torch.int32, device="{DEVICE}")
def packed(offsets, longest=100):
    offsets = on_gpu(offsets)
    return dict(cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=longest, max_seqlen_k=longest)
x = torch.ones(1, 1, 100, 64, dtype=torch.bfloat16, device="{DEVICE}")
flashgpt.attention(x, x, x, causal=True, backend="{backend}", **{options})
torch.cuda.synchronize()
"""
    result = run_python(code)
    assert result.returncode != 0 and "Assertion `" in result.stdout + result.stderr, result.stderr[-2000:]
