"""What searches and constructions need of a fitted domain. Only `Domain.contains` proves anything."""

import math
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain, as_sample
from certgsvd.core.graph.ops import Shape


def project(domain: Domain, points: Tensor) -> Tensor:
    """For a batch of points, nearby ones of the domain: drawn into its ball, then clamped to its box."""
    if domain.within is not None:
        gap = points - domain.center.to(points)
        shrink = (domain.within * (1 - 1e-6) / gap.flatten(1).norm(dim=1)).clamp(max=1)
        points = domain.center.to(points) + gap * per_sample(shrink, gap)
    return points if domain.low is None else points.clamp(domain.low.to(points), domain.high.to(points))


def representable(points: Tensor, domain: Domain) -> Tensor:
    """The points rounded to float32, into the box. An entry stays if no float32 in the box is next to it."""
    single = points.float()
    if domain.low is None:
        return single.double().where(single.isfinite(), points)
    inward = torch.where(single < domain.low, math.inf, -math.inf).to(single)
    single = single.where((single >= domain.low) & (single <= domain.high), single.nextafter(inward))
    return single.double().where((single >= domain.low) & (single <= domain.high), points)


def anchor_in(domain: Domain, given: Any, shape: Shape) -> Tensor:
    """A decomposition's x₀: the given sample, or else the domain's middle."""
    anchor = domain.middle(shape) if given is None else as_sample(given, shape, "the anchor")
    if not domain.contains(anchor[None]):
        raise InputError("the anchor lies outside the domain; move it, or widen the domain")
    return anchor


def free_axes(domain: Domain) -> Tensor | float:
    """0 along the axes that the domain pins, else 1."""
    return 1.0 if domain.free is None else domain.free.double()


def flat_box(domain: Domain, size: int) -> tuple[Tensor, Tensor]:
    """The ends of the domain's box, infinite if it has none."""
    if domain.low is None:
        endless = torch.full((size,), math.inf, dtype=torch.float64)
        return -endless, endless
    return domain.low.flatten(), domain.high.flatten()


def in_words(domain: Domain) -> str:
    """A fitted domain in a few words."""
    parts = [] if domain.within is None else [f"a ball of radius {domain.within}"]
    if domain.low is not None:
        lows, highs = domain.low.unique(), domain.high.unique()
        parts.append(f"the box [{float(lows)}, {float(highs)}]" if len(lows) == len(highs) == 1 else "a box")
    if domain.free is not None:
        parts[-1] += f" that pins {int((~domain.free).sum()):,} of {domain.free.numel():,} inputs"
    return " within ".join(parts) or "all inputs"


def diameter(domain: Domain, norm: float) -> float:
    """No two points of a fitted domain are farther apart."""
    across = math.inf if domain.within is None else 2 * domain.within
    if domain.low is not None:
        sides = (domain.high - domain.low).flatten().tolist()
        across = min(across, math.hypot(*sides) if norm == 2 else max(sides))
    # The ends were rounded when they were read, and 0.3 − 0.1 is to count as 0.2.
    return across * (1 + 1e-9)
