"""What the two kernel families of the loss work on."""

from typing import NamedTuple

from torch import Tensor


class Chunk(NamedTuple):
    """Some rows. A `differentiate_logits` fills in the last three, and returns `x` times `factors`."""

    x: Tensor
    targets: Tensor
    room: Tensor  # for the gradient of the logits, over `factors`
    losses: Tensor
    factors: Tensor
