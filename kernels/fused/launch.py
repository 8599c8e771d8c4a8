"""How the fused kernels are started. Each begins with `await_earlier_kernels`."""

from typing import Any

import numpy as np
import torch

from flashgpt.kernels.flash.platform import INTERPRETED, platform_of

PDL = True


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: Any) -> None:
    if INTERPRETED:
        with np.errstate(all="ignore"):  # infinities stand for logits that do not exist
            kernel[(programs,)](*arguments, **options)
        return
    if platform_of(device).is_hopper and PDL:
        options["launch_pdl"] = True
    with torch.cuda.device(device):
        kernel[(programs,)](*arguments, **options)
