"""Holds split constants, in each norm, and bounds on derivatives against exact secants and exact regions."""

import math
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import torch

import certgsvd
from certgsvd.core.jacobians.check import has_secants
from certgsvd.search.jacobians.budget import WORK
from certgsvd.search.witness import pairs
from tests.campaign import exact, slopes

# Enough for a few rounds of splitting.
LITTLE_WORK = 2e9
MOST_DERIVATIVES, EXACT_ENDS = 400, 3


def fits(s):
    domain = s.case.domain.fitted(s.case.spec.shape)
    small = s.graph.input.size * s.graph.output.size <= MOST_DERIVATIVES
    return s.units is not None and small and has_secants(s.graph, domain)


@mock.patch.dict(WORK, fast=LITTLE_WORK)
@mock.patch.object(pairs, "ROUNDS", (pairs.Round(1e8, 2, 4, 8),))
def constant(s):
    case, norm = s.case, s.case.pick(1, 2, math.inf)
    found = certgsvd.lipschitz(s.network, domain=case.domain, norm=norm, gap=0.001, effort="fast")
    s.verify(found)
    if norm == 2:
        slopes.hold_witness(case, found.witness)
        return slopes.bounded("split constant", found.exact_upper.value)
    hold_constant(case, norm, Fraction(found.exact_upper.value), found.witness)
    return []


def hold_constant(case, norm, upper, witness):
    def length(vector):
        return abs(vector).sum() if norm == 1 else abs(vector).max()

    def slope(first, second):
        return length(case.spec.exactly(first) - case.spec.exactly(second)) / length(first - second)

    expect = partial(case.expect, f"constant in L{norm}")
    points = case.points(slopes.POINTS)
    matrices = slopes.jacobians(case.spec, points)
    best = int(torch.linalg.matrix_norm(matrices, norm).argmax())
    sizes = matrices[best].abs()
    along = sizes.sum(0) == sizes.sum(0).max() if norm == 1 else matrices[best, sizes.sum(1).argmax()].sign()
    if pair := _short_pair(case, points[best], along):
        expect("steepest secant of a dense Jacobian", lambda: slope(*pair) <= upper)
    if witness.slope:
        ends = [exact.fractions(point.flatten()) for point in witness.pair]
        expect(
            "exact value", lambda: all(map(case.contains, ends)) and witness.slope <= slope(*ends) <= upper
        )
    if case.spec.family == "planar":
        sums = (abs(region.affine[:, :2]).sum(0 if norm == 1 else 1).max() for region in case.regions)
        expect("activation patterns", partial(all, [total <= upper for total in sums]))


@mock.patch.dict(WORK, fast=LITTLE_WORK)
def derivatives(s):
    case = s.case
    found = certgsvd.jacobian(s.network, domain=case.domain, effort="fast")
    s.verify(found)
    hold_derivatives(case, found.low.numpy(), found.high.numpy())
    output, column, highest = *map(int, case.rng.integers(found.low.shape)), case.pick(True, False)
    sign, attained = (1, found.attained_high) if highest else (-1, found.attained_low)
    if math.isfinite(value := float(attained[output, column])):
        pair = [exact.fractions(point.flatten()) for point in found.witness(output, column, highest)]

        def reached():
            return all(map(case.contains, pair)) and sign * _slopes(case, *pair)[output] >= sign * value

        case.expect("attained derivative", "exact value", reached)
    return []


def hold_derivatives(case, low, high):
    def inside(column, values):
        return all(
            a <= value <= b
            for a, value, b in zip(low[:, column].tolist(), values, high[:, column].tolist(), strict=True)
        )

    points = case.points(slopes.POINTS)
    matrices = slopes.jacobians(case.spec, points).numpy()
    room = np.minimum(matrices - low, high - matrices).min(1)
    for place in room.argsort(None)[:EXACT_ENDS]:
        row, column = np.unravel_index(place, room.shape)
        if pair := _short_pair(case, points[row], torch.eye(room.shape[1])[column]):
            holds = partial(lambda j, ends: inside(j, _slopes(case, *ends)), column, pair)
            case.expect("derivative", "steepest secant of a dense Jacobian", holds)
    if case.spec.family == "planar":
        within = [inside(j, region.affine[:, j]) for region in case.regions for j in (0, 1)]
        case.expect("derivative", "activation patterns", partial(all, within))


def _short_pair(case, point, along):
    first = exact.fractions(point)
    second = first + exact.fractions(along.double() * point.abs().max()) * slopes.STEP
    return (
        (first, second) if any(first != second) and case.contains(first) and case.contains(second) else None
    )


def _slopes(case, first, second):
    return (case.spec.exactly(second) - case.spec.exactly(first)) / (second - first).sum()
