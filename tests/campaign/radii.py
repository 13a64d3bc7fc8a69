"""Puts samples beside a decision boundary, and looks for a change of class within their radii."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
import torch

from tests.campaign import exact, regions, slopes

FLOAT32_POINTS = 48
# Rounding a direction's length must not carry a point out of the ball.
INSIDE = 1 - Fraction(1, 2**48)


@dataclass(frozen=True)
class Claim:
    """The flat sample keeps its label within the radius. `runtimes` name the float32 runs that it covers."""

    name: str
    sample: torch.Tensor
    label: int
    radius: float
    norm: float
    runtimes: tuple[str, ...] = ()


def classes(outputs, threshold=0.0):
    return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > threshold).long()


@torch.no_grad()
def samples(case):
    """Flat float32 samples: at several distances from a boundary if there is one, and beside any spike."""
    spec, points = case.spec, case.points(16)
    found = classes(spec.estimate(points, spec.logits))
    start, end = points[-1], points[int((found != found[-1]).long().argmax())]
    inner = start
    for _ in range(6):
        line = inner + torch.linspace(0, 1, 33, dtype=torch.float64)[:, None] * (end - inner)
        crossed = int((classes(spec.estimate(line, spec.logits)) != found[-1]).long().argmax())
        inner, end = line[crossed - 1], line[crossed]
    shares = torch.tensor(10 ** case.rng.uniform([-7, -5, -3], [-5, -3, 0]))[:, None]
    chosen = torch.cat([inner + shares * (start - inner), points[-2:-1]])
    if spec.planted:
        place, width = spec.planted
        chosen[0] = case.projected(torch.tensor(place) + 3 * width * case.normal(1))[0]
    chosen = chosen.float().double()
    return chosen[[case.contains(exact.fractions(sample)) for sample in chosen]]


def linear_distances(case, x, norm):
    """How far each sample's boundary would be if the model were linear, within a sensible range."""
    matrices, distances = slopes.jacobians(case.spec, x, case.spec.logits), []
    logits = case.spec.estimate(x, case.spec.logits)
    for own, matrix, label in zip(logits, matrices, classes(logits).tolist(), strict=True):
        rows = torch.tensor(_margins(label, len(own)))
        distances.append((rows @ own / (rows @ matrix).norm(2 if norm == 2 else 1, dim=1)).min())
    return torch.stack(distances).nan_to_num(1).clamp(1e-12, 4)


def hold(case, claim):
    if claim.radius == 0:
        return
    expect = partial(case.expect, claim.name, detail=f"Radius {claim.radius!r} in norm {claim.norm}.")
    direction = _downhill(case, claim)
    step = exact.fractions(direction) * (Fraction(claim.radius) * (INSIDE if claim.norm == 2 else 1))
    point = exact.fractions(claim.sample) + step
    if case.low is not None:
        point = exact.clamp(point, exact.fractions(case.low), exact.fractions(case.high))
    expect("exact value at the ball's edge", partial(_keeps_class, case, claim, point))
    if case.spec.planted:
        expect("planted spike", partial(_keeps_class, case, claim, exact.fractions(case.spec.planted[0])))
    if case.spec.family == "planar" and case.center is None:
        expect("activation patterns", partial(_clear_of_regions, case, claim))
    for runtime in claim.runtimes:
        points = _float32_points(case, claim, direction)
        expect(f"float32 in {runtime}", partial(_float32_keeps_class, case, claim, runtime, points))


def hold_ranges(case, x, reach, norm, ends, runtimes):
    """Within its `reach` of each sample, the first outputs lie between the `ends`."""
    low, high = ends
    points = (x + 0.99 * reach[:, None] * _unit(case.normal(len(x)), norm)).float().double()
    points = torch.where((points - x).norm(norm, 1, keepdim=True) < 0.999 * reach[:, None], points, x)

    def in_float32(runtime):
        outputs = case.spec.in_float32(runtime, points)[:, : low.shape[1]]
        return (((low <= outputs) | (low == -math.inf)) & ((outputs <= high) | (high == math.inf))).all()

    def exactly(row):
        outputs = case.spec.exactly(exact.fractions(points[row]))
        return all(
            a <= y <= b for a, y, b in zip(low[row].tolist(), outputs, high[row].tolist(), strict=False)
        )

    for runtime in runtimes:
        case.expect("output range", f"float32 in {runtime}", partial(in_float32, runtime))
    for row in [len(x) - 1] if runtimes else range(len(x)):
        case.expect("output range", "exact value", partial(exactly, row))


def _margins(label, outputs):
    """Rows whose products with the logits are all positive where the label holds."""
    if outputs == 1:
        return np.array([[2.0 * label - 1]])
    return np.delete(np.eye(outputs)[label] - np.eye(outputs), label, 0)


def _covered(case, claim, point):
    gap, radius = point - exact.fractions(claim.sample), Fraction(claim.radius)
    near = exact.squared(gap) <= radius**2 if claim.norm == 2 else abs(gap).max() <= radius
    return near and case.contains(point)


def _keeps_class(case, claim, point):
    if not _covered(case, claim, point):
        return True
    logits = case.spec.exactly(point, case.spec.logits)
    return (exact.fractions(_margins(claim.label, len(logits))) @ logits).min() > 0


def _downhill(case, claim):
    """Among the steepest directions at and around the sample, the unit one that ends at the least margin."""
    spec, radius = case.spec, min(claim.radius, 1e30)
    starts = case.projected(claim.sample + radius * _unit(case.normal(4), claim.norm))
    matrices = slopes.jacobians(spec, torch.cat([claim.sample[None], starts]), spec.logits)
    rows = torch.tensor(_margins(claim.label, matrices.shape[1]))
    directions = _unit(torch.cat([-(rows @ matrices).flatten(0, 1), case.normal(8)]), claim.norm)
    with torch.no_grad():
        logits = spec.estimate(case.projected(claim.sample + radius * directions), spec.logits)
    return directions[(logits @ rows.T).amin(1).nan_to_num(math.inf).argmin()]


def _unit(vectors, norm):
    vectors = (vectors / vectors.abs().amax(1, keepdim=True)).nan_to_num(0)
    return vectors.sign() if norm != 2 else (vectors / vectors.norm(dim=1, keepdim=True)).nan_to_num(0)


def _float32_points(case, claim, direction):
    """Many neighbours of the worst point, each of which rounds differently."""
    spread = torch.logspace(-5, 0, FLOAT32_POINTS, dtype=torch.float64)[:, None]
    directions = direction + spread * case.normal(FLOAT32_POINTS)
    directions = _unit(directions, 2) if claim.norm == 2 else directions.clamp(-1, 1)
    points = case.projected(claim.sample + claim.radius * directions)
    rounded = points.float()
    outward = (rounded - claim.sample).abs() > (points - claim.sample).abs()
    rounded = torch.where(outward, rounded.nextafter(claim.sample.float()), rounded)
    return torch.cat([claim.sample[None], rounded.double()])


def _float32_keeps_class(case, claim, runtime, points):
    spec = case.spec
    outputs = spec.in_float32(runtime, points)
    threshold = 0.0 if spec.logits == len(spec.steps) else 0.5
    changed = (classes(outputs, threshold) != claim.label) | outputs.isnan().any(1)
    return not any(_covered(case, claim, exact.fractions(point)) for point in points[changed])


def _clear_of_regions(case, claim):
    sample, radius = exact.fractions(claim.sample), Fraction(claim.radius)
    sides = [
        np.array([-sign * (axis == 0), -sign * (axis == 1), radius + sign * sample[axis]], dtype=object)
        for axis in (0, 1)
        for sign in (1, -1)
    ]
    for region in case.regions:
        near = region.corners
        for side in sides:
            near = regions.clipped(near, side)
        for margin in (
            exact.fractions(_margins(claim.label, len(region.affine))) @ region.affine if near else ()
        ):
            lost = regions.clipped(near, -margin)
            if lost and (claim.norm != 2 or regions.squared_distance(lost, sample) <= radius**2):
                return False
    return True
