"""Turns an attack's offsets into points that the model can take, and keeps the nearest that count."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.network import Network
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.counterexamples import distances_to, replay_batches
from certgsvd.core.rigor.rounding import FLOAT32_UNIT, UNIT
from certgsvd.domains import project, representable

BISECTIONS = 18
# How far past the boundary to replay, over the distance. The first allows for another runtime's rounding.
OVERSHOOTS = (2e-4, 6e-4, 3e-3, 2e-2, 0.2, 1.0, 8.0, 1e2, 1e4)


@torch.no_grad()
def confirmed(
    network: Network,
    classifier: Classifier,
    x: Tensor,
    labels: Tensor,
    points: Tensor,
    norm: float,
    domain: Domain,
) -> Tensor:
    """`distances_to`, but inf unless the original model also gives the point a class other than its label."""
    distances = distances_to(classifier, x, labels, points, norm, domain)
    for rows in replay_batches(classifier, distances.isfinite()):
        outputs = network.original(points[rows].to("cpu", torch.float64)).to(x.device)
        changed = ~outputs.isnan().any(1) & ~classifier.keeps_at_outputs(outputs, labels[rows])
        distances[rows] = distances[rows].where(changed, math.inf)
    return distances


@dataclass(frozen=True, eq=False)
class Record:
    """The samples, and the nearest confirmed counterexamples so far, which offers update in place."""

    network: Network
    classifier: Classifier
    x: Tensor
    labels: Tensor
    norm: float
    domain: Domain
    points: Tensor
    distances: Tensor

    @cached_property
    def unit(self) -> float:
        """How far, relatively, a point moves when it is rounded to float32: 0 for a float64 model."""
        return 0.0 if self.network.original(self.x[:1].cpu()).dtype == torch.float64 else FLOAT32_UNIT

    @cached_property
    def inner(self) -> Domain:
        """The domain with its ball shrunk, so that rounding leaves a point inside."""
        if self.domain.within is None:
            return self.domain
        within = self.domain.within
        rounding = 2 * self.unit * (float(self.domain.center.norm()) + within)
        return dataclasses.replace(self.domain, within=max(within - rounding, within / 2))

    def offer(self, rows: Tensor, points: Tensor) -> Tensor:
        """Keep the points that are nearer counterexamples, and say which are counterexamples at all."""
        points = representable(points, self.domain) if self.unit else points
        x, labels = self.x[rows], self.labels[rows]
        found = confirmed(self.network, self.classifier, x, labels, points, self.norm, self.domain)
        nearer = found < self.distances[rows]
        self.points[rows[nearer]], self.distances[rows[nearer]] = points[nearer], found[nearer]
        return found.isfinite()

    def offer_near_boundary(self, rows: Tensor, offsets: Tensor) -> None:
        """Bisect for the boundary in float64, then offer points ever further past it until one counts."""
        if not len(rows):
            return
        x, labels, axes = self.x[rows], self.labels[rows], tuple(range(1, offsets.ndim))
        share = offsets.new_ones(len(rows), *[1] * len(axes))
        for halving in range(1, BISECTIONS + 1):
            middle = share - 2.0**-halving
            logits = evaluate(self.classifier.graph, project(self.inner, x + middle * offsets))
            crossed = ~self.classifier.keeps(logits, labels)
            share = middle.where(crossed.view_as(share), share)
        # Next to a tie, the boundary is nearer than the model's precision can move.
        size = x.abs().amax(axes, keepdim=True)
        resolution = max(self.unit, UNIT) * size.where(size > 0, 1)
        offsets = offsets * share.maximum(resolution / offsets.abs().amax(axes, keepdim=True))
        for overshoot in OVERSHOOTS:
            pending = ~self.offer(rows, project(self.inner, self.x[rows] + (1 + overshoot) * offsets))
            rows, offsets = rows[pending], offsets[pending]
            if not len(rows):
                return
