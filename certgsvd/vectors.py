"""Lengths, directions and gradients of the samples of a batch. They prove nothing."""

from collections.abc import Sequence

import torch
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


def uphill(batch: Tensor, norm: float) -> tuple[Tensor, Tensor]:
    """For each sample g, the v of length 1 in the norm that makes g·v largest, and that g·v."""
    if norm == 2:
        return unit(batch), lengths(batch)
    flat = batch.reshape(len(batch), -1).nan_to_num(0, 0, 0)
    signs = flat.sign()
    if norm == 1:
        signs = signs * torch.zeros_like(flat).scatter_(1, flat.abs().argmax(1, keepdim=True), 1)
    return signs.view(batch.shape), (signs * flat).sum(1).nan_to_num(0, 0)


def pulled_back(outputs: Tensor, inputs: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, ...]:
    """The gradient of weights·outputs in each of the inputs: 0 in one that the outputs do not depend on."""
    # Given the weights as `grad_outputs`, torch imports sympy, which takes longer than most searches.
    return torch.autograd.grad((outputs * weights.detach()).sum(), inputs, materialize_grads=True)
