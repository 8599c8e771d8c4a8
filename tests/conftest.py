import os

# Test processes that each took every core would spend most of their time spinning. PyTorch reads this at its import.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

import flashgpt  # noqa: F401 - with no GPU it turns on Triton's interpreter, which must precede any import of Triton


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Test processes share the GPU, and PyTorch would keep the gigabytes that a few tests need."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
