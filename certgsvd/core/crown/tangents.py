"""Normalize, Softmax and Length as their tangent at the reference, plus a proved remainder.

The remainder depends on a few linear functions of the input, its projections. Back-substitution bounds
those far better than the input's box does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.relaxations import Substitution, padding
from certgsvd.core.crown.rows import Rows, dot
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph import ops
from certgsvd.core.graph.evaluate import masked
from certgsvd.core.graph.graph import Node, rule_for
from certgsvd.core.graph.ops import Shape
from certgsvd.core.rigor.rounding import LIBM_ERROR, TINY, divided, mean

# Covers exp, and the rounding of any argument at which it does not underflow.
EXP_ERROR = 64 * LIBM_ERROR

# A sum of squares below this may have lost its relative accuracy to underflow.
LEAST_SQUARE = 2.0**-400


@dataclass(frozen=True)
class Linear:
    """For each sample, a linear map from a node's input to `shape`.

    `adjoint(a, *tables)` is its transpose. `unsigned` is the map with each term's size in its place.
    """

    shape: Shape
    tables: tuple[Tensor, ...]
    adjoint: Callable[..., Tensor]
    unsigned: Callable[[Tensor], Tensor]

    def moved(self, a: Tensor, rows: Rows) -> Tensor:
        # Where a table is not finite, neither is `unsigned`, so nothing that it gives is used.
        tables = (table[rows.samples, None].nan_to_num(0.0, 0.0, 0.0) for table in self.tables)
        return self.adjoint(a.reshape(*a.shape[:2], *self.shape), *tables).flatten(2)


@dataclass(frozen=True)
class Tangent:
    """op(x) − value − slope(x − reference) lies in [−below, above], but for the rounding of each."""

    value: Tensor
    slope: Linear
    below: Tensor
    above: Tensor


def by_tangent(node: Node[Any], x: Enclosure, y: Enclosure, rounding: float, tunable: bool) -> Substitution:
    """Each side of each entry takes the tighter of the tangent and its box (lemma `tangents`)."""
    rounding += EXP_ERROR
    tangent = rule_for(node, TANGENT_RULES)(node, x, y.projected, rounding)
    allowance = tangent.slope.unsigned(x.allowance + rounding * x.size + TINY)
    pad = padding(allowance, tangent.value.abs() + tangent.below.abs() + tangent.above.abs(), y, rounding)
    level, box_pad = tangent.value - y.reference, rounding * y.size + TINY
    lower, upper = level - tangent.below - pad, level + tangent.above + pad
    floor, ceiling = y.low - y.reference - box_pad, y.high - y.reference + box_pad
    sloped = lower > floor, upper < ceiling
    tables = torch.where(sloped[0], lower, floor), torch.where(sloped[1], upper, ceiling), *sloped

    def substitute(a: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Any:
        lower, upper, sloped_below, sloped_above = rows.read(None, *tables)
        moved = tangent.slope.moved(a * torch.where(a > 0, sloped_below, sloped_above), rows)
        return (moved,), dot(a.relu(), lower) - dot((-a).relu(), upper)

    return substitute


def _reach(x: Enclosure, rounding: float) -> Tensor:
    """A bound on |value − reference|."""
    return torch.maximum(x.reference - x.low, x.high - x.reference) * (1 + rounding)


def _projection_reach(by_box: Tensor, projected: Tensor | None, blur: Tensor) -> Tensor:
    """How far the exact projections can fall, and how far they can rise: (2, B, *shape)."""
    best = by_box.expand(2, *by_box.shape) if projected is None else projected.fmin(by_box)
    return best.relu() + blur


def _inverse_root(square: Tensor) -> Tensor:
    """NaN where the sum of squares may have overflowed or underflowed."""
    return torch.where((square > LEAST_SQUARE) & square.isfinite(), square, math.nan).rsqrt()


def _common(op: ops.Normalize, x: Tensor) -> Tensor | float:
    """What centring takes away."""
    return mean(x) if op.centered else 0.0


def _gain_and_value(op: ops.Normalize, x: Enclosure) -> tuple[Tensor, Tensor]:
    centred = x.reference - _common(op, x.reference)
    gain = _inverse_root(mean(centred.square()) + op.eps)
    return gain, centred * gain


def projection_shape(node: Node[Any]) -> Shape:
    """Of one sample's projections: two for each row of a norm, and one for each entry of a softmax."""
    return (*node.shape[:-1], 2) if isinstance(node.op, ops.Normalize) else node.shape


def _normalize_projections(node: Node[ops.Normalize], x: Enclosure) -> Linear:
    """For each row: its relative growth along the reference, and its mean."""
    op, length = node.op, node.shape[-1]
    gain, value = _gain_and_value(op, x)
    along, weight = gain * value, gain * (value.abs() + TINY) + TINY
    weight = weight + _common(op, weight)
    return Linear(
        projection_shape(node),
        (divided(along - _common(op, along), length),),
        lambda a, along: a[..., :1] * along + divided(a[..., 1:], length),
        lambda sizes: torch.cat([mean(weight * (sizes + _common(op, sizes))), mean(sizes)], -1),
    )


def _normalize(node: Node[ops.Normalize], x: Enclosure, projected: Tensor | None, rounding: float) -> Tangent:
    """Lemma `normalize-tangent`."""
    op, projections, reach = node.op, _normalize_projections(node, x), _reach(x, rounding)
    gain, value = _gain_and_value(op, x)
    size, blur = value.abs() + TINY, rounding * (x.size + _common(op, x.size)) + TINY
    by_box = torch.cat([(projections.tables[0].abs() * reach).sum(-1, keepdim=True), mean(reach)], -1)
    growth, shift = _projection_reach(by_box, projected, projections.unsigned(blur) + TINY).split(1, -1)
    fall, rise = growth
    moves = gain * (reach + blur + (shift.amax(0) if op.centered else 0.0))
    square = torch.add(*(mean((gain * part).square() + TINY).sqrt() for part in (reach, blur))).square()
    # The gain changes by a factor between 1 − shrink and 1 + swell.
    swell, shrink = fall / (1 - fall).relu(), 1 - (1 + 2 * rise + square).rsqrt() + rounding
    most, least = torch.maximum(fall * swell, rise.square() / (1 + rise)), (square / 2).minimum(fall + shrink)
    across = moves * swell.maximum(shrink) + TINY * (most + least)
    below = torch.where(value > 0, least, most) * size + across
    above = torch.where(value > 0, most, least) * size + across

    def adjoint(a: Tensor, gain: Tensor, value: Tensor) -> Tensor:
        a = a * gain
        a = a - value * mean(a * value)
        return a - _common(op, a)

    def unsigned(sizes: Tensor) -> Tensor:
        sizes = gain * (sizes + _common(op, sizes))
        return sizes + size * mean(size * sizes)

    return Tangent(value, Linear(node.shape, (gain, value), adjoint, unsigned), below, above)


def _shares(node: Node[ops.Softmax], x: Enclosure) -> tuple[int, Tensor, Tensor]:
    """The axis, counted from the end, and the softmax of the reference and its logarithm."""
    axis, logits = node.op.axis - len(node.shape), masked(node.op, x.reference)
    logits = logits - logits.amax(axis, keepdim=True)
    total = logits.exp().sum(axis, keepdim=True)
    return axis, logits.exp() / total, logits - total.log()


def _softmax_projections(node: Node[ops.Softmax], x: Enclosure) -> Linear:
    """Each entry less the mean of its row, weighted by the softmax of the reference."""
    axis, shares, _ = _shares(node, x)
    return Linear(
        node.shape,
        (shares,),
        lambda a, shares: a - shares * a.sum(axis, keepdim=True),
        lambda sizes: sizes + ((shares + TINY) * sizes).sum(axis, keepdim=True),
    )


def _excess(t: Tensor, rounding: float) -> Tensor:
    """An upper bound on eᵗ − 1 − t."""
    return t.exp() * (1 + rounding) - 1 - t + rounding * (1 + t.abs())


def _softmax(node: Node[ops.Softmax], x: Enclosure, projected: Tensor | None, rounding: float) -> Tangent:
    """Lemma `softmax-tangent`."""
    (axis, shares, logs), projections, reach = (
        _shares(node, x),
        _softmax_projections(node, x),
        _reach(x, rounding),
    )
    weights = shares + TINY if node.op.keep is None else (shares + TINY) * node.op.keep
    by_box = projections.unsigned(reach) - 2 * shares * reach
    fall, rise = _projection_reach(by_box, projected, projections.unsigned(rounding * x.size + TINY))
    excess = weights * _excess(-fall, rounding).maximum(_excess(rise, rounding))
    # Under a mask of −10⁹ the share underflows, and the excess overflows.
    highest = (logs * (1 - rounding) + rise + rounding * (2 + rise)).exp()
    excess = excess.fmin(highest + weights * fall + TINY)
    bend = excess.sum(axis, keepdim=True).log1p()
    bend = bend.fmin((weights * _excess(reach, rounding)).sum(axis, keepdim=True))
    if node.op.log:
        return Tangent(logs, projections, (bend + rounding).expand_as(logs), torch.full_like(logs, rounding))
    slope = Linear(
        node.shape,
        (shares,),
        lambda a, shares: projections.adjoint(a * shares, shares),
        lambda sizes: weights * projections.unsigned(sizes),
    )
    return Tangent(shares, slope, weights * bend, excess)


def _length(node: Node[ops.Length], x: Enclosure, projected: Tensor | None, rounding: float) -> Tangent:
    """Lemma `length-tangent`."""
    square = x.reference.square().sum(-1, keepdim=True) + node.op.eps
    inverse = _inverse_root(square)
    unit, value = x.reference * inverse, square * inverse
    slope = Linear(
        node.shape, (unit,), torch.mul, lambda sizes: ((unit.abs() + TINY) * sizes).sum(-1, keepdim=True)
    )
    moved = _reach(x, rounding).square().sum(-1, keepdim=True) + TINY
    return Tangent(value, slope, torch.zeros_like(value), moved * inverse / 2)


TANGENT_RULES: dict[type, Callable[..., Tangent]] = {
    ops.Normalize: _normalize,
    ops.Softmax: _softmax,
    ops.Length: _length,
}

PROJECTION_RULES: dict[type, Callable[[Node[Any], Enclosure], Linear]] = {
    ops.Normalize: _normalize_projections,
    ops.Softmax: _softmax_projections,
}
