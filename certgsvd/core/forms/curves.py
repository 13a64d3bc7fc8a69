"""What an activation's curve can cost beside its anchor, piece by piece (lemma `form-curve`).

Write w(p) = φ(p) − c·p, whose secant slopes lie in [−r, r]. For an anchor p*, let Δ = p − p* and
E = w(p) − w(p*). The cost is the least, over the range of p, of

    a·(E − r·τ·Δ) + W·(r²Δ² − E²),    W ≥ 0,

in which the second part is never negative.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from certgsvd.core.forms.form import WIDEST, Term
from certgsvd.core.graph import activations
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.ops import Activation
from certgsvd.core.rigor.rounding import TINY, gamma

# A smooth curve is cut into so many pieces on each side of the anchor, whose lengths grow geometrically.
PIECES = 8
# W is cut to this many times |a|, since it multiplies rounding errors too.
STIFFEST = 2.0**20


def least_cost(
    op: Activation, term: Term, a: Tensor, tau: Tensor, weight: Tensor, anchor: Tensor, box: Interval
) -> Tensor:
    """A lower bound, at most 0, for each entry. `weight` is W, and the box holds p.

    A distance y along a piece, the cost is at least level − fall·y + bend·y²/4 for one of its extreme slopes.
    """
    weight, radius, center = weight.fmin(STIFFEST * a.abs()), term.radius, term.center
    low, high = box[0].minimum(anchor), box[1].maximum(anchor)
    base, tilt, least = activations.image(op, anchor, anchor), radius * tau, torch.zeros_like(a)
    span, steep = high - low, radius + center.abs()
    for start, ends in _pieces(op, anchor, low, high, a.abs() / weight / radius):
        at_start, step = activations.image(op, start, start), start - anchor
        rise = at_start[0] - base[0] - center * step
        doubt = (at_start[1] - at_start[0]) + (base[1] - base[0]) + gamma(64) * steep * span + TINY
        level = a * (rise - tilt * step) + weight * ((radius * step).square() - rise.square())
        level = level - doubt * (2 * a.abs() + weight * (8 * steep * span + 4 * doubt))
        pull = weight * radius.square() * step
        for side, end in ends:
            slopes = activations.slopes(op, *((start, end) if side > 0 else (end, start)))
            for slope in slopes:
                slope = (slope - center).maximum(-radius).minimum(radius)
                fall = (a * (slope - tilt) + 2 * (pull - weight * rise * slope)).mul_(-side).relu_()
                bend = (4 * weight * ((radius - slope) * (radius + slope))).abs_()  # never −0
                least = least.minimum(level - fall * (end - start).abs().fmin(fall / bend))
    return least.where(a != 0, 0).where(span < WIDEST, -torch.inf)


def _pieces(
    op: Activation, anchor: Tensor, low: Tensor, high: Tensor, first: Tensor
) -> Iterator[tuple[Tensor, list[tuple[int, Tensor]]]]:
    """Points, each with the directions and the ends of pieces that start there. They cover [low, high].

    Beside the anchor, a smooth curve's piece is about a quarter of `first` long.
    """
    if op.kind in ("relu", "leaky_relu"):
        yield low.relu().minimum(high), [(-1, low), (1, high)]
    elif op.kind == "clamp":
        floor, ceiling = (limit.maximum(low).minimum(high) for limit in op.parameters)
        yield floor, [(-1, low), (1, ceiling.maximum(floor))]
        yield ceiling.maximum(floor), [(1, high)]
    else:
        for side, end in ((-1, low), (1, high)):
            length = (end - anchor).abs()
            ratio = (first / 4 / length).nan_to_num(1).clamp(2.0**-24, 0.25) ** (1 / (PIECES - 1))
            inner = [anchor + side * length * ratio**power for power in range(PIECES - 1, 0, -1)]
            points = itertools.accumulate([anchor, *inner, end], torch.maximum if side > 0 else torch.minimum)
            for start, stop in itertools.pairwise(points):
                yield start, [(side, stop)]
