"""Constants that use a Euclidean ball: at the input, and at activations as in SDP-CROWN.

The second follows Chiu et al., "SDP-CROWN: Efficient Bound Propagation for Neural Network
Verification with Tightness of Semidefinite Programming" (ICML 2025), here with the box as well and
for any activation.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.lines import lines_of
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.relaxations import band_of
from certgsvd.core.crown.rows import Rows, dot
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.graph import Node
from certgsvd.core.rigor.rounding import TINY

# A parameter t in [−1, 1] scales the first guess of a ball's multiplier by 2^(OCTAVES·t).
OCTAVES = 5.0

# Where a curve is cut into pieces, as shares of the way from the reference to each end of its range.
CUTS = (0.3, 1.0)

Offset = Callable[[Tensor, Tensor, Rows, Part, Tensor | None], Tensor]


def _norm(a: Tensor, rounding: float) -> Tensor:
    """An upper bound on the Euclidean norm along the last axis."""
    return (a.square().sum(-1) * (1 + rounding) + max(TINY, torch.finfo(a.dtype).tiny)).sqrt()


def input_bound(region: Region, reference: Tensor, rounding: float) -> Callable[[Tensor, Rows, Part], Tensor]:
    """Lower bounds on a·(x − reference) over the region (lemma `input-bound`). They may overwrite a."""
    low, high = (end - reference for end in region.hull())
    reach = torch.maximum(-low, high) * (1 + rounding)
    middle, spread = (low + high) / 2, (high - low) / 2 + rounding * reach

    def on_box(a: Tensor, rows: Rows, part: Part) -> Tensor:
        # Autograd may have saved a for the other side of a sum.
        return -dot(a.abs() if torch.is_grad_enabled() else a.abs_(), *rows.read(part, reach))

    def on_ball(a: Tensor, rows: Rows, part: Part) -> Tensor:
        return -region.radii[rows.samples, None] * _norm(a, rounding)

    def on_both(a: Tensor, rows: Rows, part: Part) -> Tensor:
        # Split a into a part for the ball and a part for the box. Any split is sound.
        radii = region.radii[rows.samples, None]
        floor, ceiling, offset, gap = rows.read(part, -high, -low, middle, spread)
        with torch.no_grad():
            step, spherical = radii / _norm(a, rounding), a
            for _ in range(3):
                spherical = (a * step[..., None]).clamp(floor, ceiling) / step[..., None]
                step = radii / _norm(spherical, rounding)
            spherical = spherical.nan_to_num(0.0, 0.0, 0.0)
            free = (spherical - a).abs() <= 2.0**-16 * a.abs()
        spherical = torch.where(free, a, spherical)
        rest = a - spherical
        split = dot(rest, offset) - dot(rest.abs(), gap) - radii * _norm(spherical, rounding)
        return torch.fmax(split, on_ball(a, rows, part))

    if region.norm == math.inf:
        return on_box
    return on_both if region.has_box else on_ball


def drift_of(
    node: Node[Any], known: Mapping[int, Enclosure], drifts: list[Tensor], rounding: float
) -> Tensor:
    """A bound on |executed − exact| at any point, plus |exact − reference| at the centre (lemma `drift`)."""
    y = known[node.index]
    if node.is_linear:
        drift = linear.forward(linear.absolute(node), *(drifts[i] for i in node.inputs)) + y.allowance
    elif isinstance(node.op, ops.Activation):
        x = known[node.inputs[0]]
        least, most = activations.slopes(node.op, x.low.minimum(x.reference), x.high.maximum(x.reference))
        below, above = activations.image(node.op, x.reference, x.reference)
        own = torch.maximum(y.reference - below, above - y.reference) + y.error
        drift = torch.maximum(-least, most) * drifts[node.inputs[0]] + own
    else:
        drift = 2 * (y.high.maximum(y.reference) - y.low.minimum(y.reference)) if node.inputs else y.error
    return drift.detach() * (1 + rounding) + TINY


def ball_radii(region: Region, lipschitz: Tensor, drift: Tensor, rounding: float) -> Tensor:
    """For each sample, how far from its reference a node with that Lipschitz constant can be."""
    radii = (lipschitz.to(drift) * region.radii + _norm(drift.flatten(1), rounding)) * (1 + rounding)
    usable = lipschitz.to(drift) >= 0
    if region.domain.within is not None:
        usable = usable & region.domain.contains(region.centers.double())
    return torch.where(usable, radii, math.inf)


def ball_offset(
    node: Node[ops.Activation], x: Enclosure, y: Enclosure, radii: Tensor, rounding: float
) -> Offset | None:
    """A second constant for an activation's substitution, where ‖input − reference‖ ≤ radii.

    It is −∞ for the samples whose box is no larger than the ball, and None if that is all of them
    (lemma `ball-offset`).
    """
    low, high = x.low.minimum(x.reference), x.high.maximum(x.reference)
    least, most = (end.detach() for end in activations.slopes(node.op, low, high))
    reach = torch.maximum(x.reference - low, high - x.reference).detach()
    useful = radii < _norm((reach * (most > least)).flatten(1), rounding)
    if not useful.any():
        return None
    radii = torch.where(useful, radii, 1.0)
    # What a·(φ − g·z) can fall by for each unit that z moves, were the line through the reference.
    bend = (most - least) / 4
    pieces = []
    for start, stop in itertools.pairwise(_cuts(node.op, low, x.reference, high)):
        pad = rounding * (start.abs() + stop.abs() + x.reference.abs()).detach()
        band = band_of(lines_of(node.op, start, stop), x, y, rounding)
        pieces.append((start - x.reference - pad, stop - x.reference + pad, *band.tables))
    charge = x.allowance * (1 + rounding) + rounding * x.size
    squares = radii.square() + rounding * (radii.square() + reach.flatten(1).square().sum(1)) + TINY

    def offset(a: Tensor, moved: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Tensor:
        size, (bends, charges) = a.abs(), rows.read(part, bend, charge)
        weight = _norm(a.detach() * bends, rounding) / radii[rows.samples, None].detach()
        weight = (weight if tuning is None else weight * torch.exp2(OCTAVES * tuning[..., 0])).clamp(
            2.0**-100, 2.0**100
        )
        lowest, half = None, weight[..., None] / 2
        for piece in pieces:
            start, stop, slope, slope_gap, level, level_gap = rows.read(part, *piece)
            rate = a * slope - size * slope_gap - moved
            at = (rate / (-2 * half)).detach().clamp(start, stop)
            value = a * level - size * level_gap + at * (rate + half * at)
            lowest = value if lowest is None else lowest.minimum(value)
        assert lowest is not None
        total = lowest.sum(2) - weight / 2 * squares[rows.samples, None] - dot(moved.abs(), charges)
        return torch.where(useful[rows.samples, None] & total.isfinite(), total, -math.inf)

    return offset


def _cuts(op: ops.Activation, low: Tensor, reference: Tensor, high: Tensor) -> list[Tensor]:
    """Ascending points from low to high, between which the curve is straight or nearly so."""
    if op.kind in ("relu", "leaky_relu"):
        return [low, high.minimum(low.relu()), high]
    left = [(reference + share * (low - reference)).maximum(low) for share in CUTS[:-1]]
    right = [(reference + share * (high - reference)).minimum(high) for share in CUTS[:-1]]
    return [low, *reversed(left), reference, *right, high]
