"""Balls that hold the graph's exact values, for a point or a box (lemma `ball-arithmetic`)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import activations, custom, linear
from certgsvd.core.graph.evaluate import VALUE_RULES, masked, windows_of
from certgsvd.core.graph.graph import Graph, Node, rule_for, walk_to_output
from certgsvd.core.graph.ops import (
    LINEAR,
    Activation,
    Custom,
    Length,
    MatMul,
    MaxPool,
    Multiply,
    Normalize,
    Softmax,
)
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import LIBM_ERROR, TINY, down, gamma, inflate, norm_down, norm_up, up


def _activation(node: Node[Activation], x: Ball) -> Ball:
    return Ball.between(*activations.image(node.op, x.low, x.high))


def _max_pool(node: Node[MaxPool], x: Ball) -> Ball:
    return Ball.between(windows_of(node, x.low).amax(-1), windows_of(node, x.high).amax(-1))


def _normalize(node: Node[Normalize], x: Ball) -> Ball:
    if node.op.centered:
        x = x - x.row_mean()
    spread = Ball.between(down(x.least_magnitude.square()), up(x.magnitude.square())).row_mean()
    smallest = down(down(spread.low.clamp(min=0) + node.op.eps).sqrt()).clamp(min=0)
    largest = up(up(spread.high + node.op.eps).sqrt())
    scaled = x * Ball.between(down(1 / largest), up(1 / smallest))
    limit = math.nextafter(math.sqrt(node.shape[-1]), math.inf)
    return Ball.between(scaled.low.clamp(min=-limit), scaled.high.clamp(max=limit))


def _softmax(node: Node[Softmax], x: Ball) -> Ball:
    axis = node.op.axis + 1
    ends = masked(node.op, torch.stack([x.low, x.high]))
    totals = ends.logsumexp(axis + 1, keepdim=True)
    error = (LIBM_ERROR + gamma(2 * node.shape[node.op.axis])) * (1 + totals.abs())
    low = down(ends[0] - up(totals[1] + error[1]))
    high = up(ends[1] - down(totals[0] - error[0])).clamp(max=0)
    if node.op.log:
        return Ball.between(low, high)
    return Ball.between(low.exp() * (1 - LIBM_ERROR) - TINY, high.exp() * (1 + LIBM_ERROR) + TINY)


def _length(node: Node[Length], x: Ball) -> Ball:
    root = x.mid.new_full((*x.mid.shape[:-1], 1), math.sqrt(node.op.eps))
    least, most = (
        torch.cat([x.least_magnitude, down(root).clamp(min=0)], -1),
        torch.cat([x.magnitude, up(root)], -1),
    )
    return Ball.between(norm_down(least)[..., None], norm_up(most)[..., None])


def _multiply(node: Node[Multiply], a: Ball, b: Ball) -> Ball:
    # The corners are up to half again as tight as a product of balls, which matters when gates are chained.
    corners = torch.stack([left * right for left in (a.low, a.high) for right in (b.low, b.high)])
    return Ball.between(down(corners.amin(0)), up(corners.amax(0)))


ENCLOSURE_RULES: dict[type, Callable[..., Ball]] = {
    **dict.fromkeys(LINEAR, partial(linear.enclose_forward, with_offset=True)),
    Activation: _activation,
    MaxPool: _max_pool,
    Normalize: _normalize,
    Softmax: _softmax,
    Length: _length,
    Multiply: _multiply,
    MatMul: lambda node, a, b: a @ b,
    Custom: custom.enclose,
}


def enclose_at(node: Node[Any], x: Tensor) -> tuple[Tensor, Tensor]:
    """A nonlinear node's value at the points x, as `evaluate` gives it, and a bound on each entry's error."""
    value, kind = rule_for(node, VALUE_RULES)(node, x), getattr(node.op, "kind", None)
    if isinstance(node.op, MaxPool) or kind == "relu":
        return value, x.new_zeros(len(x), 1)
    if kind == "leaky_relu":
        return value, value.abs().mul_(gamma(2)).add_(TINY)
    if isinstance(node.op, Length):
        return value, value * gamma(2 * x.shape[-1] + 8) + math.sqrt(TINY)
    ball = rule_for(node, ENCLOSURE_RULES)(node, Ball.exact(x))
    return value, inflate((value - ball.mid).abs() + ball.rad, 2)


def enclose(graph: Graph, x: Ball) -> Ball:
    """A ball (batch, outputs) that holds the exact f(x′) for every x′ in `x`, of (batch, *input shape)."""
    return walk_to_output(graph, ENCLOSURE_RULES, x).rearranged(lambda t: t.reshape(len(t), -1))
