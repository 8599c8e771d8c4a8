"""What the kernels need to know about the device they run on."""

import functools
from typing import NamedTuple

import torch
import triton

from flashgpt.kernels.runtime import is_interpreted

INTERPRETED = is_interpreted()


class Platform(NamedTuple):
    arch: str  # "sm_90", "gfx942" or "interpreter"
    shared_bytes: int  # the most that one program may use
    processors: int

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90"

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def is_rdna(self) -> bool:
        return self.arch.startswith("gfx1")


# Several processors, so that decoding splits its keys here as it does on a GPU.
INTERPRETER = Platform("interpreter", shared_bytes=2**31, processors=4)


@functools.cache
def platform_of(device: torch.device) -> Platform:
    if INTERPRETED:
        return INTERPRETER
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Platform(arch, properties["max_shared_mem"], properties["multiprocessor_count"])
