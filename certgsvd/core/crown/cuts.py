"""A half-space that holds the inputs of interest: it clips a box, and raises bounds (lemma `cuts`).

This follows Clip-and-Verify (Zhou et al., 2025).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph.activations import Interval
from certgsvd.core.rigor.rounding import TINY, down, up

# An input along which a cut varies by less than this share has no say in the cut's multiplier.
NEGLIGIBLE = 2.0**-30

InputBound = Callable[[Tensor, Rows, Part], Tensor]


@dataclass(frozen=True, eq=False)
class Cut:
    """normal·x ≤ level, for flat inputs x: (B, inputs) and (B,). All numbers are finite."""

    normal: Tensor
    level: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Cut":
        return Cut(self.normal[rows], self.level[rows])

    def room(self, points: Tensor, sizes: Tensor, rounding: float) -> Tensor:
        """At least level − normal·points, and `rounding` of its terms more, if |points| ≤ sizes: (B,)."""
        pad = rounding * (self.level.abs() + (self.normal.abs() * sizes).sum(1)) + TINY
        return self.level - (self.normal * points).sum(1) + pad

    def clip(self, low: Tensor, high: Tensor, rounding: float) -> Interval:
        """A box that holds the part of a box (B, inputs) within the cut. If there is none, ends may cross."""
        corner = torch.where(self.normal > 0, low, high)
        reach = up(self.room(corner, corner.abs(), rounding)[:, None] / self.normal.abs())
        reach = torch.where(reach.isfinite(), reach, torch.inf)
        return (
            torch.where(self.normal < 0, low.fmax(down(high - reach)), low),
            torch.where(self.normal > 0, high.fmin(up(low + reach)), high),
        )

    def within(self, on_region: InputBound, box: Interval, reference: Tensor, rounding: float) -> InputBound:
        """Lower bounds on a·(x − reference) where the cut holds in the region, which the `box` holds."""
        low, high, reference = (end.flatten(1) for end in (*box, reference))
        room = self.room(reference, 2 * (reference.abs() + torch.maximum(-low, high)), rounding)
        spread = (high - low) / 2
        steps = (self.normal * spread).abs()
        counts = steps > NEGLIGIBLE * steps.amax(1, keepdim=True)
        leading = counts.any(0).nonzero()[:, 0]
        # An input that counts only for another sample gets no weight, and a kink at 0.
        steps, normal = steps.where(counts, 0)[:, leading], self.normal.where(counts, torch.inf)[:, leading]
        inside = self.level - (self.normal * (low + spread)).sum(1)
        useful = (inside < steps.sum(1)) & room.isfinite()
        room = room.where(useful, 0)

        def bound(a: Tensor, rows: Rows, part: Part) -> Tensor:
            if part is not None:
                # The cut reaches every input. Leaving it out here would make a bound depend on the chunks.
                size = low.shape[1]
                pieces = a.split(max(a[0].numel() // size, 1), 1)
                return torch.cat([bound(rows.widened(p, part, None, size), rows, None) for p in pieces], 1)
            own = rows.samples
            kinks = (a if len(leading) == a.shape[2] else a[..., leading]) / -normal[own, None]
            weight = _multiplier(kinks, steps[own, None], inside[own, None]) * useful[own, None]
            moved = torch.addcmul(a, weight[..., None], self.normal[own, None])
            return on_region(moved, rows, None) - weight * room[own, None]

        return bound if len(leading) and useful.any() else on_region


def _multiplier(kinks: Tensor, steps: Tensor, inside: Tensor) -> Tensor:
    """The λ ≥ 0 at which −Σ steps·|λ − kinks| − λ·inside is largest: a weighted median. Any is sound."""
    kinks, order = kinks.nan_to_num(0, 0, 0).sort(2)
    passed = steps.expand_as(order).gather(2, order).cumsum(2)
    rising = passed[..., :-1] < (passed[..., -1:] - inside[..., None]) / 2
    return kinks.gather(2, rising.sum(2, keepdim=True))[..., 0].relu()
