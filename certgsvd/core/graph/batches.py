"""Broadcasting over a batch."""

from torch import Tensor


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """One value for each sample, shaped to broadcast over a batch."""
    return values.view(-1, *[1] * (like.ndim - 1))
