"""Sectors around the Jacobian, for nodes that mix their entries (lemma `centred-sector`).

Such a node becomes Δout = J₀·Δin + w. Linear nodes spell out J₀, the middle of an enclosure of the Jacobian
on the input's box. A sector with no centre holds w, and its radius tends to 0 with the box.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Builder, Sector, scaling
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.graph import Node
from certgsvd.core.lipschitz.products import spectral_norms
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, inflate, norm_up, up

# A product by a constant matrix holds all its terms at once.
MOST_TERMS = 2**18

Inputs = Sequence[Node[Any]]


def _softmax(builder: Builder, node: Node[ops.Softmax], boxes: Sequence[Ball], inputs: Inputs) -> Node[Any]:
    """J = diag(s) − s·sᵀ for the softmax s, and I − 1·sᵀ for its logarithm."""
    shares = _value(replace(node, op=replace(node.op, log=False)), boxes[0])
    own = Ball.exact(torch.ones_like(shares.mid)) if node.op.log else shares
    return _diagonal_less_outer(builder, node, inputs[0], node.op.axis, own, own, shares)


def _normalize(
    builder: Builder, node: Node[ops.Normalize], boxes: Sequence[Ball], inputs: Inputs
) -> Node[Any]:
    """After any mean is subtracted, J = g·I − (g²·x/n)·(g·x)ᵀ with g = 1/√(mean(x²) + eps)."""
    (box,), (x,), axis = boxes, inputs, len(node.shape) - 1
    if node.op.centered:
        box, share = box - box.row_mean(), scaling(box.mid.new_full((1,) * len(node.shape), -1.0))
        share = replace(share, divisor=share.divisor * node.shape[-1])
        mean = builder.add(node.name, share, [_totals(builder, x, axis, node.shape[-1])], node.shape)
        x = builder.add(node.name, ops.Add(), [x, mean], node.shape)
    squares = (box * box).row_mean() + Ball.exact(box.mid.new_full((), node.op.eps))
    gain = _reciprocal(down(squares.low.sqrt()), up(squares.high.sqrt()))
    count = box.mid.new_full((), node.shape[-1])
    value = box * gain
    return _diagonal_less_outer(
        builder, node, x, axis, gain, value * (gain * _reciprocal(count, count)), value
    )


def _length(builder: Builder, node: Node[ops.Length], boxes: Sequence[Ball], inputs: Inputs) -> Node[Any]:
    """J = xᵀ/length."""
    (box,), (x,), length = boxes, inputs, _value(node, boxes[0])
    slopes = box * _reciprocal(length.low, length.high)
    central = _totals(builder, _scaled(builder, x, slopes.mid), len(node.shape) - 1, 1)
    return _with_remainder(builder, node, central, x, str(node.index), norm_up(slopes.rad)[..., None])


def _matmul(builder: Builder, node: Node[ops.MatMul], boxes: Sequence[Ball], inputs: Inputs) -> Node[Any]:
    """Δ(AB) = ΔA·B₀ + A₀·ΔB + ΔA·(B − B₀) + (A′ − A₀)·ΔB."""
    *leading, rows, columns = node.shape
    shape = (*leading, rows, inputs[0].shape[-1], columns)
    if math.prod(shape) > MOST_TERMS:
        raise ProofFailure(f"layer '{node.name}' is too large to centre")
    terms = []
    for x, other, axis, across in zip(inputs, reversed(boxes), (-1, -3), (-3, -1), strict=True):
        index = torch.arange(x.size, device=builder.device).view(x.shape).unsqueeze(axis).expand(shape)
        copied = builder.add(node.name, ops.Gather(index), [x], shape)
        # Each side is summed by itself, so that no term stays live while the other factor is awaited.
        summed = _totals(builder, _scaled(builder, copied, other.mid.unsqueeze(across)), len(shape) - 2, 1)
        terms.append(builder.add(node.name, ops.Reshape(), [summed], node.shape))
    total = builder.add(node.name, ops.Add(), terms, node.shape)
    for side, groups in enumerate([(*leading, rows, 1), (*leading, 1, columns)]):
        radius = spectral_norms(boxes[1 - side].rad)[..., None, None].expand(groups)
        total = _with_remainder(builder, node, total, inputs[side], f"{node.index}.{side}", radius)
    return total


def _diagonal_less_outer(
    builder: Builder, node: Node[Any], x: Node[Any], axis: int, diagonal: Ball, left: Ball, right: Ball
) -> Node[Any]:
    """For a Jacobian diag(a) − u·vᵀ on each line along the axis, with a, u and v in those balls."""

    def norms(values: Tensor) -> Tensor:
        return norm_up(values.movedim(axis, -1)).unsqueeze(axis)

    products = _totals(builder, _scaled(builder, x, right.mid), axis, node.shape[axis])
    parts = [_scaled(builder, x, diagonal.mid), _scaled(builder, products, -left.mid)]
    outer = norms(left.rad) * norms(right.magnitude) + norms(left.mid) * norms(right.rad)
    radius = inflate(diagonal.rad.amax(axis, keepdim=True) + outer, 3)
    central = builder.add(node.name, ops.Add(), parts, node.shape)
    return _with_remainder(builder, node, central, x, str(node.index), radius)


def _with_remainder(
    builder: Builder, node: Node[Any], central: Node[Any], x: Node[Any], key: str, radius: Tensor
) -> Node[Any]:
    """`radius` has the shape of the groups."""
    remainder = builder.add(node.name, Sector(key, tuple(radius.shape), None, radius), [x], node.shape)
    return builder.add(node.name, ops.Add(), [central, remainder], node.shape)


def _scaled(builder: Builder, x: Node[Any], factors: Tensor) -> Node[Any]:
    return builder.add(x.name, scaling(factors), [x], x.shape)


def _totals(builder: Builder, x: Node[Any], axis: int, copies: int) -> Node[Any]:
    """The sum along the axis, so many times over."""
    for size in dict.fromkeys((1, copies)):
        ones = torch.ones(size, x.shape[axis], dtype=torch.float64, device=builder.device)
        x = builder.add(
            x.name, ops.Dense(ones, None, axis), [x], (*x.shape[:axis], size, *x.shape[axis + 1 :])
        )
    return x


def _value(node: Node[Any], box: Ball) -> Ball:
    return ENCLOSURE_RULES[type(node.op)](node, box.rearranged(lambda t: t[None])).rearranged(lambda t: t[0])


def _reciprocal(low: Tensor, high: Tensor) -> Ball:
    """Not finite unless the interval is positive."""
    return Ball.between(down(1 / high), up(1 / low).where(low > 0, math.inf))


CENTRED_RULES: dict[type, Callable[..., Node[Any]]] = {
    ops.Softmax: _softmax,
    ops.Normalize: _normalize,
    ops.Length: _length,
    ops.MatMul: _matmul,
}
