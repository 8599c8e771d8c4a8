"""How the fused kernels are started."""

from typing import Any

import numpy as np
import torch

from flashgpt.kernels.flash.platform import INTERPRETED


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: Any) -> None:
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device):
        kernel[(programs,)](*arguments, **options)
