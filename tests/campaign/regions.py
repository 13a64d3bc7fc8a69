"""Every activation pattern of a piecewise linear model of two inputs, as exact polygons."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tests.campaign import exact

# Stands in for the whole plane.
FAR = Fraction(2) ** 256


@dataclass(frozen=True)
class Region:
    """On the polygon, the model is `affine` @ (x, y, 1). Its corners are such triples, anticlockwise."""

    corners: list[np.ndarray]
    affine: np.ndarray


def box(low, high):
    (left, bottom), (right, top) = low, high
    return [np.array([*p, Fraction(1)]) for p in ((left, bottom), (right, bottom), (right, top), (left, top))]


def clipped(corners, line):
    """The part of a convex polygon where line @ (x, y, 1) ≥ 0."""
    heights, kept = [line @ corner for corner in corners], []
    for i, (corner, height) in enumerate(zip(corners, heights, strict=True)):
        if height * heights[i - 1] < 0:
            kept.append(corner + (corners[i - 1] - corner) * (height / (height - heights[i - 1])))
        if height >= 0:
            kept.append(corner)
    return kept


def enumerate_regions(spec, corners):
    """After any normalisation: dense layers, and activations that are linear on each side of 0."""
    steps, affine = list(zip(spec.steps, spec.exact_weights, strict=True)), exact.fractions(np.eye(2, 3))
    if spec.statistics:
        images = steps.pop(0)[0].exact(affine.T)
        affine = np.stack([*(images[:2] - images[2]), images[2]], 1)
    regions = [Region(corners, affine)]
    for step, weights in steps:
        if len(weights) == 2:
            regions = [Region(r.corners, exact.matmul(weights[0], r.affine)) for r in regions]
            for region in regions:
                region.affine[:, 2] += weights[1]
            continue
        ones = exact.fractions(np.ones((1, len(regions[0].affine))))
        for unit, slope in enumerate(-step.exact(-ones, *weights)[0]):
            regions = [part for region in regions for part in _split(region, unit, slope)]
    return regions


def _split(region, unit, slope):
    line, bent = region.affine[unit], region.affine.copy()
    bent[unit] = line * slope
    heights = [line @ corner for corner in region.corners]
    if min(heights) >= 0:
        return [region]
    if max(heights) <= 0:
        return [Region(region.corners, bent)]
    return [
        Region(clipped(region.corners, line), region.affine),
        Region(clipped(region.corners, -line), bent),
    ]


def squared_distance(corners, point):
    """From a point (x, y) to a convex polygon, which may be a segment or a point."""
    ends = [corner[:2] - point for corner in corners]
    edges = list(zip(ends, ends[1:] + ends[:1], strict=True))
    turns = [a[0] * b[1] - a[1] * b[0] for a, b in edges]
    if min(turns) >= 0 and max(turns) > 0:
        return Fraction(0)
    shares = [min(max(a @ (a - b) / (exact.squared(a - b) or 1), 0), 1) for a, b in edges]
    return min(exact.squared(a + (b - a) * share) for (a, b), share in zip(edges, shares, strict=True))


def stretches_more(jacobian, squared_limit):
    """Whether a matrix of two columns has a larger squared norm."""
    (a, b), (_, c) = exact.matmul(jacobian.T, jacobian)
    return max(a, c) > squared_limit or (squared_limit - a) * (squared_limit - c) < b * b
