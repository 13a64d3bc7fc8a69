"""Holds proved output ranges against exact values and float32 runs, above all where they are attained."""

import math
from functools import partial
from unittest import mock

import torch

import certgsvd
from certgsvd.search.trees.engine import WORK
from tests.campaign import exact

# Enough for CROWN's bounds, the attack and a round or two of splitting.
LITTLE_WORK = 2e9
EXACT_POINTS = 6


def output_range(s):
    case, runtimes = s.case, s.case.pick((), s.runtimes)
    with mock.patch.dict(WORK, fast=LITTLE_WORK):
        options = {"effort": "fast", "arithmetic": "float32" if runtimes else "real"}
        found = certgsvd.output_range(s.network, domain=case.domain, **options)
    s.verify(found)
    attained = torch.stack([*found.lowest_at, *found.highest_at]).flatten(1)
    hold(case, found.low.tolist(), found.high.tolist(), attained, runtimes)
    return []


def hold(case, low, high, attained, runtimes=()):
    def inside(outputs):
        ends = zip(low, outputs, high, strict=True)
        return all((a == -math.inf or a <= y) and (b == math.inf or y <= b) for a, y, b in ends)

    def exactly(points):
        return all(inside(case.spec.exactly(point)) for point in points if case.contains(point))

    def executed(runtime):
        points = torch.cat([attained, case.points(16)]).float().double()
        points = points[[case.contains(exact.fractions(point)) for point in points]]
        return not len(points) or all(map(inside, case.spec.in_float32(runtime, points).tolist()))

    expect = partial(case.expect, "proved range")
    chosen = attained[case.rng.permutation(len(attained))[:EXACT_POINTS]]
    expect("exact value where it is attained", partial(exactly, list(map(exact.fractions, chosen))))
    if case.spec.planted:
        expect("planted spike", partial(exactly, [exact.fractions(case.spec.planted[0])]))
    if case.spec.family == "planar":
        corners = {tuple(corner): corner[:2] for region in case.regions for corner in region.corners}
        expect("activation patterns", partial(exactly, list(corners.values())))
    for runtime in runtimes:
        expect(f"float32 in {runtime}", partial(executed, runtime))
