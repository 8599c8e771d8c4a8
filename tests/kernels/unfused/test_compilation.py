"""The unfused kernels compile for GPUs that are not there."""

import pytest

from tests.kernels.support import needs_triton, run_python

CODE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from flashgpt.kernels.unfused import scores_kernel, softmax_kernels

class AbsentGpu:
    get_current_target = staticmethod(lambda: GPUTarget{target})
    get_current_device = get_current_stream = staticmethod(lambda *device: 0)

def compile_only(kernel, grid):
    return lambda *args, **options: print(kernel.warmup(*args, grid=grid, **options).metadata.shared)

triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.__getitem__ = compile_only
for x in (torch.empty(2, 2, 64, 64, dtype=torch.bfloat16), torch.empty(1, 2, 3, 20001)):
    softmax_kernels.forward(x, 1.0, None)
    softmax_kernels.forward(x, 1.0, x[:, :1] > 0)
    softmax_kernels.backward(x, x, 1.0)
    scores_kernel.forward(x, x, 1.0)
"""


@needs_triton
@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=["sm_90", "gfx942"])
def test_kernels_compile_and_fit_the_smallest_shared_memory(target):
    result = run_python(CODE.format(target=target), TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    shared_bytes = [int(line) for line in result.stdout.split()]
    assert len(shared_bytes) == 8 and max(shared_bytes) <= 65536
