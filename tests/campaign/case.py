"""One seed's model and domain, and the record of what was checked."""

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import mpmath
import numpy as np
import torch

import certgsvd
from tests.campaign import exact, regions
from tests.campaign.generate import generate
from tests.campaign.spec import Spec

# A failed check is repeated with the second precision, in case the oracle's own rounding failed it.
BITS, CONFIRMING_BITS = 256, 3072


@dataclass
class Tally:
    """`findings` are violations, crashes and refusals of what should be supported."""

    counts: Counter = field(default_factory=Counter)
    findings: list[str] = field(default_factory=list)

    def add(self, other):
        self.counts.update(other.counts)
        self.findings += other.findings


@dataclass
class Case:
    """The domain's parts are flat float64 tensors, or None."""

    seed: int
    tally: Tally
    spec: Spec
    rng: np.random.Generator
    low: torch.Tensor | None = None
    high: torch.Tensor | None = None
    center: torch.Tensor | None = None
    within: float | None = None

    @staticmethod
    def drawn(seed, tally):
        rng = np.random.default_rng(seed)
        spec = generate(rng)
        case = Case(seed, tally, spec, rng)
        if rng.random() < (0.1 if spec.family == "products" else 0.55):
            return case
        kind, reach = rng.choice(["box", "box", "ball", "both"]), 10 ** rng.choice([0.3, 0, -1, -3, -6])
        middle = torch.tensor(spec.planted[0]).double() if spec.planted else case.normal(1)[0] * rng.choice(2)
        if kind != "ball":
            case.low, case.high = middle - reach * case.normal(1)[0].abs(), middle + reach
        if kind == "ball" or (kind == "both" and spec.family != "planar"):
            case.center, case.within = middle, float(reach)
        return case

    def expect(self, claim, oracle, holds, detail=""):
        """Count one check. `holds` is called without arguments."""
        self.tally.counts["claim", claim] += 1
        self.tally.counts["oracle", oracle] += 1
        for bits in (BITS, CONFIRMING_BITS):
            with mpmath.workprec(bits):
                if holds():
                    return
        self.report("violation", f"{claim}, by {oracle}. {detail}")

    def report(self, kind, text):
        self.tally.counts["finding", kind] += 1
        self.tally.findings.append(f"seed {self.seed}: {kind}: {text}")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    @property
    def domain(self):
        return certgsvd.Domain(self.low, self.high, self.center, self.within)

    def normal(self, count):
        return torch.tensor(self.rng.standard_normal((count, math.prod(self.spec.shape))))

    def points(self, count):
        """Flat points strictly inside the domain, many of them near its edge."""
        if self.low is not None:
            points = self.low + (self.high - self.low) * (0.001 + 0.998 * (3 * self.normal(count)).sigmoid())
        elif self.center is not None:
            points = self.center + self.within * self.normal(count)
        else:
            points = self.normal(count) * torch.tensor(self.rng.choice([1, 1, 1, 5, 1e-2, 1e-9], (count, 1)))
        if self.spec.planted:
            place, width = self.spec.planted
            points[:2] = torch.tensor(place) + width / 16 * self.normal(2)
        return self.projected(points)

    def projected(self, points):
        if self.center is not None:
            gaps = points - self.center
            points = self.center + gaps * (0.999 * self.within / gaps.norm(dim=1, keepdim=True)).clamp(max=1)
        return points if self.low is None else points.clamp(self.low, self.high)

    def contains(self, point):
        """For a point of fractions."""
        if self.low is not None and not all(exact.clamp(point, *self._exact_box) == point):
            return False
        return self.center is None or (
            exact.squared(point - exact.fractions(self.center)) <= Fraction(self.within) ** 2
        )

    @cached_property
    def _exact_box(self):
        return exact.fractions(self.low), exact.fractions(self.high)

    @cached_property
    def regions(self):
        """For the planar family, the regions that meet the domain's interior."""
        ends = ([-regions.FAR] * 2, [regions.FAR] * 2) if self.low is None else self._exact_box
        found = regions.enumerate_regions(self.spec, regions.box(*ends))
        if self.center is None:
            return found
        center, limit = exact.fractions(self.center), Fraction(self.within) ** 2
        return [region for region in found if regions.squared_distance(region.corners, center) < limit]
