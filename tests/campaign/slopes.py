"""Holds claims about slopes against exact secants, which dense Jacobians aim, and against exact regions."""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import mpmath
import numpy as np
import torch

from tests.campaign import exact, regions

POINTS = 24
PAIRS = 30
# A secant this much shorter than its point's entries stays on one smooth piece.
STEP = Fraction(1, 2**70)
MOST_SECANTS = 3
MOST_OUTPUTS = 4


@dataclass(frozen=True)
class Claim:
    """‖readout·(f(x) − f(x′))‖² ≤ squared_limit·‖x − x′‖² on the domain. No readout is the identity."""

    name: str
    squared_limit: Fraction
    readout: np.ndarray | None = None

    def read(self, rises):
        return rises if self.readout is None else exact.matmul(self.readout, rises)


def bounded(name, limit, readout=None):
    """No claim for an infinite limit. A negative one or a NaN fails every check."""
    if limit == math.inf:
        return []
    return [Claim(name, Fraction(limit) ** 2 if limit >= 0 else Fraction(-1), readout)]


def constants(ellipsoid):
    """For the first few outputs, their constants and those of their differences."""
    rows = exact.fractions(np.eye(min(ellipsoid.size, MOST_OUTPUTS), ellipsoid.size))
    outputs, margins, claims = ellipsoid.output_constants(), ellipsoid.margin_constants(), []
    for i, row in enumerate(rows):
        claims += bounded("output constant", float(outputs[i]), row[None])
    for i, j in itertools.combinations(range(len(rows)), 2):
        claims += bounded("margin constant", float(margins[i, j]), (rows[i] - rows[j])[None])
    return claims


def decomposition(name, factors):
    readout = exact.fractions(factors.U.T) / exact.fractions(factors.sigma)[:, None]
    return [Claim(name, 1 - Fraction(factors.slack), readout)]


def hold(case, claims):
    for oracle, (first, second) in _pairs(case, claims):
        if case.contains(first) and case.contains(second):
            rise, run = Rise(case.spec, first, second), exact.squared(first - second)
            for claim in claims:
                case.expect(claim.name, oracle, partial(obeys, claim, rise, run))
    if case.spec.family == "planar":
        for claim in claims:
            case.expect(claim.name, "activation patterns", partial(_obeyed_in_regions, claim, case.regions))


class Rise:
    """f(first) − f(second), worked out once for each precision."""

    def __init__(self, spec, first, second):
        self.spec, self.ends, self.known = spec, (first, second), {}

    def __call__(self):
        bits = mpmath.mp.prec
        if bits not in self.known:
            self.known[bits] = self.spec.exactly(self.ends[0]) - self.spec.exactly(self.ends[1])
        return self.known[bits]


def obeys(claim, rise, run):
    return exact.squared(claim.read(rise())) <= claim.squared_limit * run


def _obeyed_in_regions(claim, found):
    return not any(regions.stretches_more(claim.read(r.affine[:, :2]), claim.squared_limit) for r in found)


def jacobians(spec, points, value=-1):
    """(points, outputs, inputs), with zeros for what float64 cannot hold."""
    with torch.no_grad():
        outputs = spec.estimate(points[:1], value).shape[1]
    copies = points.repeat_interleave(outputs, 0).requires_grad_()
    own = spec.estimate(copies, value).view(len(points), outputs, outputs).diagonal(dim1=1, dim2=2)
    return torch.autograd.grad(own.sum(), copies)[0].view(len(points), outputs, -1).nan_to_num(0, 0, 0)


def _pairs(case, claims):
    """A long secant, and short ones where the claims come closest to failing."""
    points = case.points(POINTS)
    free = 1 if case.low is None else (case.low < case.high).numpy()
    matrices, steepest = jacobians(case.spec, points).numpy() * free, []
    for claim in claims:
        read = matrices if claim.readout is None else claim.readout.astype(float) @ matrices
        read = np.nan_to_num(read, posinf=0, neginf=0)
        norms = np.linalg.norm(read, 2 if read.shape[1] > 1 else "fro", (1, 2))
        best = int(norms.argmax())
        closeness = Fraction(norms[best]) ** 2 / (claim.squared_limit or Fraction(1, 2**4000))
        steepest.append((closeness, best, read[best], claim.name))
    steepest.sort(key=lambda entry: entry[0], reverse=True)
    # Each kind of claim gets its secant before any gets a second.
    kinds = [entry[3] for entry in steepest]
    order = sorted(range(len(kinds)), key=lambda i: kinds.index(kinds[i]) != i)
    for _, best, matrix, _ in (steepest[i] for i in order[:MOST_SECANTS]):
        start, direction = exact.fractions(points[best]), np.linalg.svd(matrix, full_matrices=False)[2][0]
        step = exact.fractions(direction * free * float(points[best].abs().max())) * STEP
        yield "steepest secant of a dense Jacobian", (start, start + step)
    if steepest:
        other = exact.fractions(points[steepest[0][1] - 1])
        yield "long secant", (exact.fractions(points[steepest[0][1]]), other)


@torch.no_grad()
def rising_pair(case, least_rise):
    """The nearest of several pairs whose rise is that share of the outputs, or None for a flat model."""
    first, second = case.points(2 * PAIRS).chunk(2)
    second = first + (second - first) * torch.logspace(-14, 0, PAIRS, dtype=torch.float64)[:, None]
    ends = case.spec.estimate(torch.cat([first, second])).view(2, PAIRS, -1)
    rising = (ends[0] - ends[1]).abs().amax(1) > least_rise * ends.abs().amax((0, 2))
    return next(((first[row], second[row]) for row in range(PAIRS) if rising[row]), None)


def hold_witness(case, witness):
    first, second = (exact.fractions(point.flatten()) for point in (witness.first, witness.second))

    def holds():
        rise = exact.squared(case.spec.exactly(first) - case.spec.exactly(second))
        run, inside = exact.squared(first - second), case.contains(first) and case.contains(second)
        return not witness.slope or (inside and run > 0 and rise >= Fraction(witness.slope) ** 2 * run)

    case.expect("witness", "exact value", holds)
