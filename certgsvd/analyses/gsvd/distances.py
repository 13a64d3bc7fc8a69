"""Distances between outputs, as proved distances between inputs (lemma `input-distance`)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.graph.graph import Graph
from certgsvd.core.gsvd import Factors, coordinates, least_distances
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.rigor.rounding import down, norm_up
from certgsvd.display import Displayed
from certgsvd.search.pullback import nearest_inputs

# The default tolerance, as a share of the largest entry of the target or of the anchor's output.
TOLERANCE = 1e-9
# About so many entries are worked on at a time.
ENTRIES = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class Distances(Displayed):
    """For each target y: how far from the anchor the nearest input is whose outputs are within `tolerance`.

    That distance is proved to lie between `lower` and `upper`, for the exact function and among the inputs
    of the domain's box, or all if it has none. `pullback` is an input that shows `upper`. Where none was
    found, `upper` is infinite and `pullback` is NaN.
    """

    lower: Tensor
    upper: Tensor
    pullback: Tensor
    tolerance: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Coordinates(Displayed):
    """The first p entries of each sample's lift: exactly, they lie within `error` of `values` (count, p)."""

    values: Tensor
    error: Tensor
    factors: Factors

    @standard_settings()
    def least_distances(self, others: "Coordinates | None" = None) -> Tensor:
        """Proved lower bounds (count, others) on the distances to those inputs, or to each other."""
        others = self if others is None else others
        if others.factors is not self.factors:
            raise InputError("these coordinates come from two GSVDs; take both from one")
        theirs, size = Ball(others.values, others.error), max(ENTRIES // others.values.numel(), 1)
        parts = zip(self.values[:, None].split(size), self.error[:, None].split(size), strict=True)
        return torch.cat([least_distances(Ball(*part) - theirs, self.factors.slack) for part in parts])


def coordinates_of(graph: Graph, domain: Domain, anchor: Tensor, factors: Factors, x: Tensor) -> Coordinates:
    """For inputs of the fitted domain. All is on the graph's device, and comes back on the CPU."""
    origin, size = enclose(graph, domain.enclosure(anchor[None])), _batch(graph, 1)
    parts = [coordinates(factors, enclose(graph, domain.enclosure(part)) - origin) for part in x.split(size)]
    if not all(part.is_finite() for part in parts):
        raise InputError("the model's rounding errors overflow at an input, so it has no proved coordinates")
    values, error = torch.cat([part.mid for part in parts]), torch.cat([part.rad for part in parts])
    return Coordinates(values.cpu(), error.cpu(), factors)


def distances_to(
    graph: Graph, domain: Domain, anchor: Tensor, factors: Factors, targets: Tensor, tolerance: float | None
) -> Distances:
    """For targets (count, outputs), with the arguments of `coordinates_of`."""
    origin, box = (
        enclose(graph, domain.enclosure(anchor[None])),
        Domain(domain.low, domain.high, pinned=domain.pinned),
    )
    allowed = TOLERANCE * targets.abs().maximum(origin.mid.abs()).amax(1, keepdim=True)
    allowed = allowed if tolerance is None else torch.full_like(allowed, tolerance)
    gaps = coordinates(factors, Ball(targets, allowed.expand_as(targets)) - origin)
    lower = least_distances(gaps, factors.slack)
    if domain.within is not None:
        # The factors say nothing of the inputs outside the ball.
        inward = _lengths_up(domain.enclosure(anchor[None]), domain.center)
        lower = lower.minimum(down(domain.within - inward).clamp(min=0))
    parts = zip(*(own.split(_batch(graph, graph.output.size)) for own in (targets, allowed)), strict=True)
    x = torch.cat([nearest_inputs(graph, box, anchor, *part) for part in parts]).view(-1, *anchor.shape)
    misses = enclose(graph, box.enclosure(x)) - Ball.exact(targets)
    reached = (misses.magnitude <= allowed).all(1) & box.contains(x)
    upper = _lengths_up(Ball.exact(x), anchor).where(reached, math.inf)
    x[~reached] = math.nan
    return Distances(lower.cpu(), upper.cpu(), x.cpu(), allowed[:, 0].cpu())


def _lengths_up(points: Ball, start: Tensor) -> Tensor:
    return norm_up((points - Ball.exact(start)).magnitude.flatten(1))


def _batch(graph: Graph, copies: int) -> int:
    return max(ENTRIES // (copies * max(node.size for node in graph.nodes)), 1)
