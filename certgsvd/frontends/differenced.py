"""A gradient from finite differences, for the searches, where autograd cannot follow a user's layer."""

from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.custom import run
from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.ops import Custom

# The relative step of a difference, and how many of them make a gradient.
STEP = 2.0**-20
MOST_DIRECTIONS = 32


def run_differenced(node: Node[Custom], x: Tensor) -> Tensor:
    """`custom.run`, whose gradient is measured along a few random orthogonal directions."""
    return _Differenced.apply(node, x)


class _Differenced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node[Custom], x: Tensor) -> Tensor:
        y = run(node, x.detach())
        ctx.node = node
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[None, Tensor]:
        x, y = (part.detach() for part in ctx.saved_tensors)
        size, generator = x[0].numel(), torch.Generator().manual_seed(0)
        draws = torch.randn(size, min(size, MOST_DIRECTIONS), generator=generator, dtype=x.dtype)
        step = per_sample(STEP * (x.reshape(len(x), -1).abs().amax(1) + STEP), x)
        gradient = torch.zeros_like(x)
        for direction in torch.linalg.qr(draws).Q.T.reshape(-1, *x.shape[1:]):
            rise = (weights * (run(ctx.node, x + step * direction) - y)).reshape(len(x), -1).sum(1)
            gradient += per_sample(rise, x) / step * direction
        return None, gradient
