"""Ascent on the Jacobian's norm. Untrusted: it only proposes points and directions.

A piecewise linear net's Jacobian has no gradient in x. So each pass carries exact tangents
forward, and on the way back treats every kink as if it were blurred.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import custom, linear
from certgsvd.core.graph.activations import activate
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES, windows_of
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.graph.ops import LINEAR, PRODUCTS, Activation, Custom, Length, MaxPool, Normalize, Softmax
from certgsvd.domains import free_axes, project
from certgsvd.vectors import lengths, unit

# A batch of values, and their derivatives along the directions.
Dual = tuple[Tensor, Tensor]

# From the first step to the last: the blur over a layer's mean magnitude, and the move over the scale.
BLUR = (1.0, 0.1)
MOVE = (0.5, 0.02)
MOMENTUM = 0.7
# The relative residual at which a singular vector is good enough.
CONVERGED = 1e-5


@dataclass(frozen=True)
class Probes:
    """A batch of float64 points, each with a unit direction and the Jacobian's gain along it."""

    points: Tensor
    directions: Tensor
    gains: Tensor


def _width(blur: float, x: Tensor) -> Tensor:
    magnitude = x.detach().reshape(len(x), -1).abs().mean(1)
    return blur * magnitude.clamp(min=torch.finfo(x.dtype).tiny ** 0.5)


def _linear(node: Node[Any], *inputs: Dual) -> Dual:
    values, tangents = zip(*inputs, strict=True)
    return linear.apply(node, *values), linear.forward(node, *tangents)


def _activation(blur: float, node: Node[Activation], dual: Dual) -> Dual:
    x, tangent = dual
    at, width = x.detach(), per_sample(_width(blur, x), x)
    left, slope, right = _slopes_at(node.op, torch.stack([at - width, at, at + width]))
    return activate(node.op, x), tangent * slope.addcmul((right - left) / (2 * width), x - at)


def _slopes_at(op: Activation, points: Tensor) -> Tensor:
    if op.kind == "relu":
        # A call of autograd costs more than a narrow layer does.
        return (points > 0).to(points.dtype)
    return torch.autograd.grad(activate(op, points.requires_grad_()).sum(), points)[0]


def _max_pool(blur: float, node: Node[MaxPool], dual: Dual) -> Dual:
    # Reductions are far quicker along an outer axis than along the short last one.
    windows, tangents = (windows_of(node, part).movedim(-1, 1).contiguous() for part in dual)
    largest, chosen = windows.max(1, keepdim=True)
    shares = (windows / per_sample(_width(blur, dual[0]) / 2, windows)).softmax(1)
    blurred = ((shares - shares.detach()) * tangents.detach()).sum(1)
    return largest.squeeze(1), tangents.gather(1, chosen).squeeze(1) + blurred


def _normalize(node: Node[Normalize], dual: Dual) -> Dual:
    x, tangent = (part - part.mean(-1, keepdim=True) for part in dual) if node.op.centered else dual
    root = (x.square().mean(-1, keepdim=True) + node.op.eps).sqrt()
    value = x / root
    return value, (tangent - value * (value * tangent).mean(-1, keepdim=True)) / root


def _softmax(node: Node[Softmax], dual: Dual) -> Dual:
    x, tangent = dual
    value, axis = VALUE_RULES[Softmax](node, x), node.op.axis + 1
    relative = tangent - ((value.exp() if node.op.log else value) * tangent).sum(axis, keepdim=True)
    return value, relative if node.op.log else value * relative


def _length(node: Node[Length], dual: Dual) -> Dual:
    x, tangent = dual
    value = VALUE_RULES[Length](node, x)
    return value, (x / torch.where(value > 0, value, 1) * tangent).sum(-1, keepdim=True)


def _product(node: Node[Any], a: Dual, b: Dual) -> Dual:
    multiply = partial(VALUE_RULES[type(node.op)], node)
    return multiply(a[0], b[0]), multiply(a[1], b[0]) + multiply(a[0], b[1])


def _rules(blur: float) -> dict[type, Callable[..., Dual]]:
    return {
        **dict.fromkeys(LINEAR, _linear),
        Activation: partial(_activation, blur),
        MaxPool: partial(_max_pool, blur),
        Normalize: _normalize,
        Softmax: _softmax,
        Length: _length,
        Custom: custom.with_tangent,
        **dict.fromkeys(PRODUCTS, _product),
    }


@torch.enable_grad()
def gradients(graph: Graph, points: Tensor, directions: Tensor, blur: float) -> tuple[Tensor, Tensor]:
    """The blurred gradient of each ‖Jv‖ in x, and its exact gradient in v, in float64."""
    leaves = points.detach().requires_grad_(), directions.detach().requires_grad_()
    _, tangent = walk_to_output(graph, _rules(blur), leaves)
    in_x, in_v = torch.autograd.grad(tangent, leaves, unit(tangent.detach()), materialize_grads=True)
    return in_x.double(), in_v.double()


def ascend(
    graph: Graph,
    dtype: torch.dtype,
    domain: Domain,
    start: Probes,
    scales: Tensor,
    steps: int,
    report: Callable[[float], None],
) -> Probes:
    """The best probe on the path from each start. Directions follow by power iteration."""
    best, points, directions = start, start.points, start.directions
    velocity, free = torch.zeros_like(points), free_axes(domain)
    for step in range(steps):
        done = step / steps
        report(done)
        blur, move = (first * (last / first) ** done for first, last in (BLUR, MOVE))
        in_x, in_v = gradients(graph, points.to(dtype), directions.to(dtype), blur)
        # Jᵀu is a direction at least as steep as v, by its own length.
        in_v = in_v * free
        gains = lengths(in_v)
        directions = torch.where(per_sample(gains > 0, points), unit(in_v), directions)
        better = per_sample(gains > best.gains, points)
        best = Probes(
            torch.where(better, points, best.points),
            torch.where(better, directions, best.directions),
            gains.maximum(best.gains),
        )
        velocity = MOMENTUM * velocity + unit(in_x * free)
        points = project(domain, points + move * math.sqrt(graph.input.size) * scales * unit(velocity))
    return best


def aligned(graph: Graph, dtype: torch.dtype, domain: Domain, probe: Probes, steps: int) -> Probes:
    """One probe, turned to its Jacobian's top singular vector by at most so many Lanczos steps."""
    if steps < 2 or probe.gains == 0:
        return probe
    basis, images = probe.directions.reshape(1, -1), []
    for _ in range(steps):
        direction = basis[-1].view_as(probe.directions)
        _, in_v = gradients(graph, probe.points.to(dtype), direction.to(dtype), 1.0)
        # JᵀJv, over the squared gain so that it stays in range.
        pulled = (in_v * free_axes(domain) / probe.gains).flatten()
        images.append((pulled * (pulled @ basis[-1])).nan_to_num(0, 0, 0))
        values, vectors = torch.linalg.eigh(basis @ torch.stack(images).T, UPLO="U")
        best, fresh = vectors[:, -1] @ basis, images[-1]
        for _ in range(2):
            fresh = fresh - (basis @ fresh) @ basis
        if abs(vectors[-1, -1]) * fresh.norm() <= CONVERGED * values[-1]:
            break
        basis = torch.cat([basis, unit(fresh[None])])
    return Probes(probe.points, best.view_as(probe.directions), probe.gains * values[-1].clamp(min=0).sqrt())
