"""Lengths and directions of the samples of a batch. They prove nothing."""

from torch import Tensor

from certgsvd.core.graph.batches import per_sample


def lengths(batch: Tensor) -> Tensor:
    """Each sample's Euclidean norm, with no overflow or underflow on the way; 0 if it is not finite."""
    flat = batch.reshape(len(batch), -1)
    largest = flat.abs().amax(1)
    return ((flat / largest[:, None]).norm(dim=1) * largest).nan_to_num(0, 0)


def unit(batch: Tensor) -> Tensor:
    """Each sample over its length, or 0 where it has none."""
    return (batch / per_sample(lengths(batch), batch)).nan_to_num(0, 0, 0)
