"""The sets of inputs that bounds are propagated from, one for each sample."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.rigor.rounding import down, up


@dataclass(frozen=True, eq=False)
class Region:
    """For each sample, the points of a fitted `domain` within `radii` (B,) of `centers` (B, *shape).

    With a `box`, whose ends are (B, *shape), only the points within it count. It need not hold the centre.
    `norm` is 2 or math.inf. All tensors are on the graph's device, in float64.
    """

    centers: Tensor
    radii: Tensor
    norm: float
    domain: Domain = EVERYWHERE
    box: Interval | None = None

    def __post_init__(self) -> None:
        if self.norm not in (2, math.inf):
            raise InputError(f"the norm must be 2 or inf, not {self.norm}")
        if self.radii.shape != self.centers.shape[:1] or not (self.radii >= 0).all():
            raise InputError("each sample needs one radius, which is 0 or more")
        if self.domain.is_bounded:
            low, high = (end.to(self.centers) for end in self.domain.hull())
            if not ((self.centers >= low) & (self.centers <= high)).all():
                raise InputError("a sample lies outside the domain: widen the domain, or rescale the sample")

    @staticmethod
    def of_domain(domain: Domain) -> Region:
        """A whole fitted, bounded domain as a batch of one."""
        if not domain.is_bounded:
            raise InputError("ranges need a bounded domain: give --box, --center and --within, or --vnnlib")
        box = Domain(domain.low, domain.high)
        if domain.within is not None:
            return Region(domain.center[None], domain.center.new_tensor([domain.within]), 2, box)
        return Region(domain.middle(domain.low.shape)[None], domain.low.new_tensor([math.inf]), math.inf, box)

    @staticmethod
    def of_boxes(low: Tensor, high: Tensor) -> Region:
        """One region for each box, from their ends (B, *shape)."""
        if low.shape != high.shape or not ((low <= high) & low.isfinite() & high.isfinite()).all():
            raise InputError("a box needs finite ends, and no lower end may lie above its upper end")
        centers = (low / 2 + high / 2).clamp(low, high)
        return Region(centers, low.new_full((len(low),), math.inf), math.inf, box=(low, high))

    @property
    def has_box(self) -> bool:
        return self.box is not None or self.domain.is_bounded

    def __len__(self) -> int:
        return len(self.centers)

    def __getitem__(self, samples: slice | Tensor) -> Region:
        box = self.box and (self.box[0][samples], self.box[1][samples])
        return replace(self, centers=self.centers[samples], radii=self.radii[samples], box=box)

    def hull(self) -> Interval:
        """The ends of a box around each sample's set."""
        radii = per_sample(self.radii, self.centers)
        low, high = down(self.centers - radii), up(self.centers + radii)
        if self.box is not None:
            low, high = low.maximum(self.box[0]), high.minimum(self.box[1])
        if not self.domain.is_bounded:
            return low, high
        floor, ceiling = (end.to(low) for end in self.domain.hull())
        return torch.maximum(low, floor), torch.minimum(high, ceiling)
