"""The secant matrices on a box, as an affine function of their place in it (lemma `taylor-model`).

A system lets each factor vary by itself, and so loses in proportion to the box's width. Here the factors vary
together, and the loss goes with the square of the width. Let ξ ∈ [−1, 1]ⁿ be the place of the n free inputs
in their box. A *model* of a quantity is a ball with an axis for the coefficients of (1, ξ). It says that the
quantity is within the sum of the radii of mid·(1, ξ). A node has the models (B, 1 + n, 1 + n, size): first
of its value, and then of its secant along each free input.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, gamma, inflate, up
from certgsvd.core.trees.subproblems import ranged_nodes

TAYLOR_OPS = (*ops.LINEAR, ops.Activation, ops.Multiply)


def taylor_model(graph: Graph, free: Tensor, low: Tensor, high: Tensor, segments: int) -> Ball:
    """The model (B, 1 + n, outputs, n) of the secant matrices, for the ranges (B, entries) of subproblems.

    The slopes of an activation are bounded on so many `segments` of each range.
    """
    size, count, places = graph.input.size, len(free), ranged_nodes(graph)
    box, axes = Ball.between(low[:, :size], high[:, :size]), F.one_hot(free, size).to(low)
    mid, rad = low.new_zeros(2, len(low), 1 + count, 1 + count, size)
    mid[:, 0, 0], mid[:, 0, 1:], mid[:, 1:, 0] = box.mid, axes * box.rad[:, None], axes
    rad[:, 0, 0] = box.rad.index_fill(1, free, 0)

    def activation(node: Node[ops.Activation], x: Ball) -> Ball:
        own = places[node.inputs[0]]
        return _activation(node, x, low[:, own], high[:, own], segments)

    rules: dict[type, Callable[..., Ball]] = dict.fromkeys(ops.LINEAR, _linear)
    rules |= {ops.Activation: activation, ops.Multiply: _multiply}
    return walk_to_output(graph, rules, Ball(mid, rad)).rearranged(lambda t: t[:, 1:].permute(0, 2, 3, 1))


def _linear(node: Node[Any], *inputs: Ball) -> Ball:
    def through(pick: Callable[[Tensor], Tensor], with_offset: bool) -> Ball:
        balls = (
            Ball(pick(x.mid).reshape(-1, *shape), pick(x.rad).reshape(-1, *shape))
            for x, shape in zip(inputs, node.input_shapes, strict=True)
        )
        return linear.enclose_forward(node, *balls, with_offset=with_offset)

    leading = inputs[0].mid.shape[:3]
    y = through(lambda t: t, False).rearranged(lambda t: t.reshape(*leading, -1).clone())
    value = through(lambda t: t[:, 0, 0], True).rearranged(lambda t: t.reshape(len(t), -1))
    y.mid[:, 0, 0], y.rad[:, 0, 0] = value.mid, value.rad
    return y


def _multiply(node: Node[ops.Multiply], a: Ball, b: Ball) -> Ball:
    (a_value, a_secants), (b_value, b_secants) = _apart(a, 1), _apart(b, 1)
    return _joined(_times(a_value, b_value), _times(a_value, b_secants) + _times(b_value, a_secants), 1)


def _activation(node: Node[ops.Activation], x: Ball, low: Tensor, high: Tensor, segments: int) -> Ball:
    """At t from its range's middle, the slope lies in level + bend·t. The curve is the integral of that."""

    def on(rule: Callable[..., activations.Interval], first: Tensor, last: Tensor) -> list[Tensor]:
        ends = rule(node.op, *(end.reshape(-1, *node.shape) for end in (first, last)))
        return [end.reshape(first.shape) for end in ends]

    low, high = low[:, None, None], high[:, None, None]
    inner = torch.linspace(0, 1, segments + 1, dtype=low.dtype, device=low.device)[1:-1].view(-1, 1, 1, 1, 1)
    grid = torch.cat([low[None], (low + inner * (high - low)).minimum(high), high[None]])
    middle = (low / 2 + high / 2).clamp(low, high)
    reach = up(torch.maximum(high - middle, middle - low))
    least, most = on(activations.slopes, grid[:-1], grid[1:])
    bend = ((least[-1] + most[-1] - least[0] - most[0]) / (high - grid[1]) / 2).nan_to_num(0, 0, 0)
    line = bend * (grid - middle)
    below, above = (least - line[:-1].maximum(line[1:])).amin(0), (most - line[:-1].minimum(line[1:])).amax(0)
    level = _widened(Ball.between(down(below), up(above)), inflate(gamma(4) * (bend.abs() * reach), 2))
    value, secants = _apart(x, 1)
    t, bent = (
        _plus(value, Ball.exact(-middle)),
        Ball.exact(bend) * Ball.between(0 * reach, up(reach.square())),
    )
    rest = Ball.between(*on(activations.image, middle, middle)) + bent * Ball.exact(torch.full_like(low, 0.5))
    value = _plus(t * Ball.exact(level.mid), _widened(rest, up(level.rad * reach)))
    return _joined(value, _times(_plus(t * Ball.exact(bend), level), secants), 1)


def _widened(ball: Ball, more: Tensor) -> Ball:
    return Ball(ball.mid, up(ball.rad + more))


def _times(a: Ball, b: Ball) -> Ball:
    """The product of two models, with its terms of second order in the radius."""
    (a_first, a_rest, a_reach), (b_first, b_rest, b_reach) = _split(a), _split(b)
    rest = Ball.exact(a_first.mid) * b_rest + Ball.exact(b_first.mid) * a_rest
    second = inflate(a_reach * (b_reach + b_first.rad) + b_reach * a_first.rad, 3)
    return _joined(_widened(a_first * b_first, second), rest, 2)


def _split(model: Ball) -> tuple[Ball, Ball, Tensor]:
    """The constant with all of the radius, the exact coefficients of ξ, and the sum of their magnitudes."""
    terms, rest = model.mid.shape[2], model.mid[:, :, 1:]
    radius, reach = (inflate(part.sum(2, keepdim=True), terms) for part in (model.rad, rest.abs()))
    return Ball(model.mid[:, :, :1], radius), Ball.exact(rest), reach


def _plus(model: Ball, constant: Ball) -> Ball:
    first, rest = _apart(model, 2)
    return _joined(first + constant, rest, 2)


def _apart(ball: Ball, axis: int) -> tuple[Ball, Ball]:
    """The first place along the axis, and the others."""
    mids, rads = ball.mid.tensor_split([1], axis), ball.rad.tensor_split([1], axis)
    return Ball(mids[0], rads[0]), Ball(mids[1], rads[1])


def _joined(first: Ball, second: Ball, axis: int) -> Ball:
    return Ball(torch.cat([first.mid, second.mid], axis), torch.cat([first.rad, second.rad], axis))
