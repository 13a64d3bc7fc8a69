"""The gradients of the slope ‖J(x)·v‖, for a graph's Jacobian J, a point x and a direction v. Untrusted.

A forward pass carries each value with its tangent, the derivative along v, and autograd goes back through
both. A piecewise linear net's Jacobian has no gradient in x, so the way back treats every kink as if it
were blurred over `blur` times its layer's mean magnitude.

The smooth ops' tangents are closed forms, since torch.func.jvp is slower and imports the compiler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import custom, linear
from certgsvd.core.graph.activations import activate
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate, windows_of
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.graph.ops import LINEAR, PRODUCTS, Activation, Custom, Length, MaxPool, Normalize, Softmax
from certgsvd.core.options import DUAL_NORMS
from certgsvd.search.cost import pass_cost
from certgsvd.vectors import pulled_back, uphill

# A batch of values, and their tangents.
Dual = tuple[Tensor, Tensor]

# The relative step of the central difference that gives a user's layer its tangent.
STEP = 2.0**-20
# One batch of whole Jacobians takes about so many multiply-adds.
JACOBIAN_WORK = 2e8


@torch.enable_grad()
def gradients(
    graph: Graph,
    points: Tensor,
    directions: Tensor,
    blur: float,
    norm: float = 2,
    readouts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The blurred gradient of each ‖Jv‖ in x, and its exact gradient in v, in float64.

    With `readouts` (batch, outputs), the slope is each point's readout times Jv.
    """
    leaves = points.detach().requires_grad_(), directions.detach().requires_grad_()
    _, tangent = walk_to_output(graph, tangent_rules(blur), leaves)
    weights = (
        uphill(tangent.detach(), DUAL_NORMS[norm])[0]
        if readouts is None
        else readouts.to(tangent).view_as(tangent)
    )
    in_x, in_v = pulled_back(tangent, leaves, weights)
    return in_x.double(), in_v.double()


@torch.enable_grad()
def jacobians(graph: Graph, points: Tensor, free: Tensor) -> Tensor:
    """J at each point along the inputs with the flat indices `free`: (points, outputs, free)."""
    count, outputs = len(points), graph.output.size
    if len(free) < outputs:
        axes = F.one_hot(free, graph.input.size).to(points).repeat(count, 1)
        start = points.repeat_interleave(len(free), 0), axes.view(-1, *graph.input.shape)
        return walk_to_output(graph, tangent_rules(1.0), start)[1].detach().reshape(count, len(free), -1).mT
    x = points.repeat_interleave(outputs, 0).detach().requires_grad_()
    (found,) = pulled_back(evaluate(graph, x), [x], torch.eye(outputs).to(x).repeat(count, 1))
    return found.reshape(count, outputs, -1)[..., free]


def jacobians_at_once(graph: Graph, free: Tensor) -> int:
    return max(int(JACOBIAN_WORK / (3 * pass_cost(graph) * min(len(free), graph.output.size))), 4)


def tangent_rules(blur: float) -> dict[type, Callable[..., Dual]]:
    return {
        **dict.fromkeys(LINEAR, _linear),
        **dict.fromkeys(PRODUCTS, _product),
        Activation: partial(_activation, blur),
        MaxPool: partial(_max_pool, blur),
        Normalize: _normalize,
        Softmax: _softmax,
        Length: _length,
        Custom: _by_differences,
    }


def _linear(node: Node[Any], *inputs: Dual) -> Dual:
    values, tangents = zip(*inputs, strict=True)
    return linear.apply(node, *values), linear.forward(node, *tangents)


def _product(node: Node[Any], a: Dual, b: Dual) -> Dual:
    multiply = partial(VALUE_RULES[type(node.op)], node)
    return multiply(a[0], b[0]), multiply(a[1], b[0]) + multiply(a[0], b[1])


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


def _width(blur: float, x: Tensor) -> Tensor:
    magnitude = x.detach().reshape(len(x), -1).abs().mean(1)
    return blur * magnitude.clamp(min=torch.finfo(x.dtype).tiny ** 0.5)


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


def _by_differences(node: Node[Custom], dual: Dual) -> Dual:
    x, tangent = (part.double() for part in dual)
    size, length = (part.detach().reshape(len(x), -1).abs().amax(1) for part in (x, tangent))
    step = STEP * (size + STEP) / torch.where(length > 0, length, 1)
    move = per_sample(step, x) * tangent
    y, ahead, behind = custom.value(node, torch.cat([x, x + move, x - move])).chunk(3)
    return y.to(dual[0]), ((ahead - behind) / per_sample(2 * step, y)).to(dual[1])
