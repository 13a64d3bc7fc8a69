"""What follows from a user's rule for a layer of their own (lemma `user-rule`)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Custom
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import inflate, norm_up

# The error allowed in float64, as a share of that allowed in float32. Their units differ by 2⁻²⁹.
FLOAT64_SHARE = 2.0**-24
# For differences that stand in for derivatives: their relative step, and how many make a gradient.
STEP = 2.0**-20
MOST_DIRECTIONS = 32


def value(node: Node[Custom], x: Tensor) -> Tensor:
    """The layer on a batch, always worked out in float64 on the CPU; NaN for a sample that is not finite."""
    finite = x.reshape(len(x), -1).isfinite().all(1)
    clean = torch.where(_per_sample(finite, x), x, 0).to("cpu", torch.float64)
    y = (run(node, clean) if node.op.differentiable else _Differenced.apply(node, clean)).to(x)
    return torch.where(_per_sample(finite, y), y, math.nan)


def run(node: Node[Custom], x: Tensor) -> Tensor:
    """The module's own result for a batch. It gets a copy, which it may overwrite."""
    forward, x = node.op.module.forward, x.clone(memory_format=torch.contiguous_format)
    try:
        y = forward(x[:, 0]) if node.op.batched else torch.stack([forward(sample.clone()) for sample in x])
        return y.reshape(len(x), *node.shape)
    except Exception as error:
        raise UnsupportedModel(
            node.name,
            f"it fails on an input of {x.dtype} ({type(error).__name__}: {str(error)[:200]}); "
            "a layer with a rule must take any input of its shape, in float64 too",
        ) from error


def error_scale(node: Node[Custom], x: Tensor, y: Tensor) -> Tensor:
    """For each sample, 1 + L·max|x| + max|y|: what the layer's rounding errors are relative to."""
    inner, outer = (part.reshape(len(x), -1).abs().amax(1) for part in (x, y))
    return inflate(1 + node.op.lipschitz * inner + outer, 3)


def enclose(node: Node[Custom], x: Ball) -> Ball:
    mid = value(node, x.mid)
    # Twice the share, since the rule speaks of the exact result and `mid` is the computed one.
    error = 2 * FLOAT64_SHARE * node.op.float32_error * error_scale(node, x.mid, mid)
    reach = inflate(node.op.lipschitz * norm_up(x.rad.reshape(len(mid), -1)) + error, 3)
    # The norm is in float64 even where a search runs in float32.
    return Ball(mid, _per_sample(reach.to(mid), mid).expand_as(mid).contiguous())


def execution_error(graph: Graph, node: Node[Custom], ranges: Mapping[int, Interval]) -> Tensor:
    x = Ball.between(*ranges[node.inputs[0]])
    y = enclose(node, x)
    scale = error_scale(node, x.magnitude, y.magnitude)
    # Past this, the square of an entry overflows float32.
    return _per_sample(torch.where(scale <= 2.0**60, node.op.float32_error * scale, math.inf), y.mid)


def with_tangent(node: Node[Custom], dual: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The value, and about its derivative along the tangent. For searches only."""
    x, tangent = (part.double() for part in dual)
    size, length = (part.detach().reshape(len(x), -1).abs().amax(1) for part in (x, tangent))
    step = STEP * (size + STEP) / torch.where(length > 0, length, 1)
    move = _per_sample(step, x) * tangent
    y, ahead, behind = value(node, torch.cat([x, x + move, x - move])).chunk(3)
    return y.to(dual[0]), ((ahead - behind) / _per_sample(2 * step, y)).to(dual[1])


class _Differenced(torch.autograd.Function):
    """Gives a layer that autograd cannot follow a gradient from differences, for the searches."""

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
        step = _per_sample(STEP * (x.reshape(len(x), -1).abs().amax(1) + STEP), x)
        gradient = torch.zeros_like(x)
        for direction in torch.linalg.qr(draws).Q.T.reshape(-1, *x.shape[1:]):
            rise = (weights * (run(ctx.node, x + step * direction) - y)).reshape(len(x), -1).sum(1)
            gradient += _per_sample(rise, x) / step * direction
        return None, gradient


def _per_sample(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.ndim - 1))
