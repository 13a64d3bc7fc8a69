"""Linear bounds for the nonlinear nodes, and their substitution into rows (lemma `back-substitution`).

Each rule returns a function from coefficients a on the node to coefficients g on its input and a
constant, with a·(value − reference) ≥ g·(input − its reference) + |g|·(its allowance) + constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.lines import LEAN, Line, Lines, Tilt, lines_of
from certgsvd.core.crown.rows import Rows, dot
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph import ops
from certgsvd.core.graph.evaluate import windows_of
from certgsvd.core.graph.graph import Node
from certgsvd.core.rigor.rounding import TINY

# Takes a, its rows, its part, and the rows' parameters in [−1, 1] if the relaxation is tunable.
Substitution = Callable[[Tensor, Rows, Part, Tensor | None], tuple[tuple[Tensor, ...], Tensor]]


@dataclass(frozen=True)
class Band:
    """Two lines about the references, as their mean and half their difference, with every error in."""

    slope: Tensor
    slope_gap: Tensor
    offset: Tensor
    offset_gap: Tensor
    tilts: tuple[Tilt, ...]  # each holds its line's difference from that side's own

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.slope, self.slope_gap, self.offset, self.offset_gap


def band_of(lines: Lines, x: Enclosure, y: Enclosure, rounding: float) -> Band:
    def centred(line: Line) -> Line:
        return Line(line.slope, line.offset + line.slope * x.reference - y.reference)

    every = [lines.lower, lines.upper, *(tilt.line for tilt in lines.tilts)]
    steep = torch.stack([line.slope.detach() for line in every]).abs().amax(0) + TINY
    height = torch.stack([line.offset.detach() for line in every]).abs().amax(0)
    pad = padding(steep * x.allowance, steep * x.size + height, y, rounding)
    lower, upper, tilts = centred(lines.lower), centred(lines.upper), []
    for tilt in lines.tilts:
        own, other = lower if tilt.lower else upper, centred(tilt.line)
        tilts.append(tilt._replace(line=Line(other.slope - own.slope, other.offset - own.offset)))
    return Band(
        (upper.slope + lower.slope) / 2,
        (upper.slope - lower.slope) / 2,
        (upper.offset + lower.offset) / 2,
        (upper.offset - lower.offset) / 2 + pad,
        tuple(tilts),
    )


def padding(allowance: Tensor, size: Tensor, y: Enclosure, rounding: float) -> Tensor:
    """What each |a| pays: for its input's allowance, its own error, and rounding terms of that size."""
    return (allowance + y.error) * (1 + rounding) + rounding * (size + y.reference.detach().abs()) + TINY


def activation(
    node: Node[ops.Activation], x: Enclosure, y: Enclosure, rounding: float, tunable: bool
) -> Substitution:
    band = band_of(lines_of(node.op, x.low, x.high, tunable), x, y, rounding)

    def substitute(a: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Any:
        slope, slope_gap, offset, offset_gap = rows.read(part, *band.tables)
        size = a.abs()
        constant = dot(a, offset) - dot(size, offset_gap)
        moved = (a * slope).addcmul_(size, slope_gap, value=-1)
        if tuning is not None:
            for tilt in band.tilts:
                turn, lift = rows.read(part, *tilt.line)
                share = (a.relu() if tilt.lower else -(-a).relu()) * tilt.share(tuning)
                moved, constant = moved.addcmul_(share, turn), constant + dot(share, lift)
        return (moved,), constant

    return substitute


def max_pool(
    node: Node[ops.MaxPool], x: Enclosure, y: Enclosure, rounding: float, tunable: bool
) -> Substitution:
    """Below, the entry that is largest at the reference. Above, a chord in the entry that reaches highest."""
    count = x.low[0].numel()
    places = windows_of(node, torch.arange(count, device=x.low.device).view_as(x.low[:1])).flatten(1, -2)

    def at(table: Tensor, index: Tensor) -> Tensor:
        return table.flatten(1).gather(1, index)

    def best(scores: Tensor) -> Tensor:
        ramp = torch.linspace(0, 1, places.shape[2], dtype=torch.float32, device=scores.device)
        lean = LEAN * windows_of(node, x.size).amax(-1, keepdim=True) * ramp
        choice = (windows_of(node, scores) - lean).flatten(1, -2).argmax(2, keepdim=True)
        return places.expand(len(scores), -1, -1).gather(2, choice)[..., 0]

    below, above = best(x.reference.maximum(x.low).minimum(x.high)), best(x.high)
    others = windows_of(node, x.high).flatten(1, -2).masked_fill(places == above[..., None], -torch.inf)
    low, high = at(x.low, above), at(x.high, above)
    level = others.amax(2).maximum(low)
    slope = (high - level).relu() / torch.where(high > low, high - low, 1.0)
    top = torch.maximum(level - slope * low, high.maximum(level) - slope * high)
    reference = y.reference.flatten(1)
    lower, upper = at(x.reference, below) - reference, top + slope * at(x.reference, above) - reference
    allowance, size = (windows_of(node, table).amax(-1) for table in (x.allowance, x.size))
    pad = padding(allowance, 4 * size, y, rounding).flatten(1)
    tables = below, above, slope, lower - pad, upper + pad

    def substitute(a: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Any:
        below, above, slope, lower, upper = rows.read(part, *tables)
        positive, negative = a.relu(), -(-a).relu()
        moved = a.new_zeros(*a.shape[:2], count).scatter_add_(2, below.expand_as(a), positive)
        moved = moved.scatter_add_(2, above.expand_as(a), negative * slope)
        return (moved,), dot(positive, lower) + dot(negative, upper)

    return substitute
