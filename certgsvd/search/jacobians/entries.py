"""Brackets each partial derivative: by splitting from outside, and by the derivatives seen from inside.

Each tensor here is flat over the ends of `core.claims.jacobians`.
"""

import math

import torch
from torch import Tensor

from certgsvd.core.claims.jacobians import enclosed_ends
from certgsvd.core.jacobians.check import Measure, check_jacobian
from certgsvd.core.options import Progress
from certgsvd.core.trees.tree import Tree
from certgsvd.domains import project
from certgsvd.search.jacobians.budget import Budget, Ending
from certgsvd.search.jacobians.splitting import TASK, Splitting
from certgsvd.search.witness.derivatives import jacobians, jacobians_at_once

# The lengths of the pairs that are tried, over the domain's width or the input's size.
STEPS = (2.0**-13, 2.0**-20, 2.0**-27, 2.0**-6)
# A slope is as good as its derivative within this share. It is stated this many radii short, and a bound
# this share of its bracket's size wide, so that other machines prove them too.
CLOSE, RADII, SLACK = 1e-6, 4, 2.0**-21
# Nor is a second pair tried for less than this share of what its bound leaves open.
OF_BRACKET = 0.05
MOST_SAMPLES = 1024


class Slopes:
    """For each end, the greatest derivative `seen`, and the number of its input among `points`."""

    def __init__(self, measure: Measure, seed: int) -> None:
        graph, domain = measure.graph, measure.domain
        self.measure, self.middle = measure, domain.middle(graph.input.shape).to(graph.device)
        self.seen = self.middle.new_full((2 * graph.output.size * len(measure.free),), -math.inf)
        self.points, self.starts = self.middle[None], torch.zeros_like(self.seen, dtype=torch.int64)
        shape = min(jacobians_at_once(graph, measure.free), MOST_SAMPLES), *graph.input.shape
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        low, high = domain.hull() if domain.is_bounded else (self.middle - 3, self.middle + 3)
        noise[0] = 0
        self.offer(self.middle + noise.to(graph.device) * (high / 2 - low / 2))

    def offer(self, points: Tensor) -> None:
        graph, free = self.measure.graph, self.measure.free
        points = points[: jacobians_at_once(graph, free)].view(-1, *graph.input.shape)
        points = project(self.measure.domain, points)
        # A piece's point overflows in a huge box, and a kink's gradient is finite even at a NaN.
        if not len(points := points[self.measure.domain.contains(points)]):
            return
        found = jacobians(graph, points, free).flatten(1)
        best, rows = torch.cat([found, -found], 1).nan_to_num(-math.inf, -math.inf).max(0)
        starts = (rows + len(self.points)).where(best > self.seen, self.starts)
        used, self.starts = starts.unique(return_inverse=True)
        self.points, self.seen = torch.cat([self.points, points])[used], self.seen.maximum(best)

    def proved(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """For each end, a slope that it is proved to reach, or −∞, and the step of its pair."""
        graph, domain, free = self.measure.graph, self.measure.domain, self.measure.free
        every = torch.arange(len(self.seen), device=graph.device)
        inputs = free[every % len(free)]
        at = self.points.flatten(1)[self.starts, inputs]
        low, high = domain.hull() if domain.is_bounded else (None, None)
        widths = at.abs() + 1 if low is None or high is None else (high - low).flatten()[inputs]
        inward = widths.where(at <= self.middle.flatten()[inputs], -widths)
        attained, steps = torch.full_like(self.seen, -math.inf), torch.zeros_like(self.seen)
        close = CLOSE * self.scales + OF_BRACKET * (bounds - self.seen).nan_to_num(0, 0, 0).relu()
        for share in STEPS:
            if not len(ends := every[~(attained >= self.seen - close)]):
                break
            tried = share * inward[ends]
            ball = enclosed_ends(graph, domain, self.points, ends, self.starts[ends], tried)
            slopes = (ball.mid - RADII * ball.rad).nan_to_num(-math.inf, -math.inf, -math.inf)
            steps[ends] = tried.where(slopes > attained[ends], steps[ends])
            attained[ends] = attained[ends].maximum(slopes)
        return attained, steps

    @property
    def scales(self) -> Tensor:
        """The largest derivative seen of each end's output, in size."""
        sizes = self.seen.view(2, -1, len(self.measure.free)).nan_to_num(0, 0, 0).abs()
        return sizes.amax((0, 2), keepdim=True).expand_as(sizes).flatten().clamp(min=1e-100)


@torch.no_grad()
def bracket_entries(
    slopes: Slopes, gap: float, wanted: Tensor | None, budget: Budget, progress: Progress
) -> tuple[Tensor, Tree, Ending]:
    """The bounds, their tree, and why it ends. With the mask `wanted`, it only decides if those are ≤ 0."""
    measure = slopes.measure

    def enough() -> Tensor:
        if wanted is not None:
            return torch.zeros_like(slopes.seen).where(wanted, math.inf)
        near = slopes.seen + gap * slopes.scales
        # While no derivative of the other sign is seen, the sign is worth proving.
        return near.where(slopes.seen > 0, near.clamp(max=0))

    splitting = Splitting(measure, budget.limits, enough(), slopes.scales)
    checked = torch.zeros_like(slopes.seen)
    while True:
        slopes.offer(splitting.take_points())
        splitting.enough, splitting.units = enough(), slopes.scales
        excess = ((splitting.bounds - splitting.enough) / splitting.units).nan_to_num(0, 1e100).relu()
        ending = Ending.REACHED if not excess.any() else None if splitting.going else Ending.STUCK
        if wanted is not None and (wanted & (slopes.seen > 2 * checked)).any():
            checked = slopes.seen.relu()
            ending = Ending.REACHED if (wanted & (slopes.proved(slopes.seen)[0] > 0)).any() else ending
        if ending := ending or budget.ending(splitting.work, float(excess.log1p().sum())):
            break
        progress(TASK, budget.share(splitting.work))
        splitting.step()
    tree = splitting.tree()
    bounds = check_jacobian(measure.graph, measure.domain, None, tree, progress)
    if wanted is None and (bounds <= slopes.seen + gap * slopes.scales).all():
        ending = Ending.REACHED
    sizes = bounds.view(2, -1).abs().nan_to_num(0, 0).sum(0).repeat(2)
    wider = bounds + SLACK * sizes
    return wider.where(bounds > 0, wider.clamp(max=0)), tree, ending
