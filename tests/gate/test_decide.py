"""Verdicts and printed figures, a hair to either side of their limits."""

import math
import re
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch

import certgsvd
from certgsvd import testing
from certgsvd.gate.radii import Tally
from tests.gate.linear import LABELS, SAMPLES
from tests.nets import mlp
from tests.rigor.exact import floats

DOUBLING = mlp([2 * torch.eye(2)])
BELOW, ABOVE = math.nextafter(0.5, 0), math.nextafter(0.5, 1)


def tally_of(radii, attacks, least, eps=None, size=2):
    tally = Tally(size, eps, Fraction(least))
    tally.add(SimpleNamespace(radius=floats(radii), attack_radius=floats(attacks)))
    return tally


def test_a_share_a_hair_above_a_half_takes_both_of_two_samples():
    with pytest.raises(AssertionError, match="refuted"):
        testing.assert_certified(DOUBLING, SAMPLES[2:], LABELS[2:], eps=0.1, share=0.5000000001)


def test_the_printed_bracket_holds_a_mean_that_is_no_float():
    least, most = re.findall(r"at \w+ ([\d.]+)", str(tally_of([0.5, BELOW], [0.5, ABOVE], 1)))
    assert Decimal(least) < 0.5 < Decimal(most)


@pytest.mark.parametrize(
    ("radii", "attacks", "least", "eps", "verdict"),
    [
        ([0.5, 0.5], [1, 1], 0.5, None, "proved"),
        ([0.5, BELOW], [0.5, 0.5], 0.5, None, "not proved"),
        ([0, 0], [0.5, BELOW], 0.5, None, "refuted"),
        ([0.5], [0.5], 0.5, None, "not proved"),
        ([0.5, 0.5], [1, 1], 1, 0.5, "proved"),
        ([0.5, BELOW], [1, ABOVE], 1, 0.5, "not proved"),
        ([0.5, 0], [1, 0.5], 1, 0.5, "refuted"),
        ([0.5], [1], 1, 0.5, "not proved"),
    ],
)
def test_a_tally_is_exact_and_knows_nothing_of_unseen_samples(radii, attacks, least, eps, verdict):
    assert tally_of(radii, attacks, least, eps).verdict == verdict


def test_a_limit_between_the_witness_and_the_bound_is_open():
    bound = certgsvd.lipschitz(DOUBLING, effort="fast")
    assert bound.lower < 2 < bound.upper
    assert [bound.verdict(limit) for limit in (1.999, 2, bound.upper)] == ["refuted", "not proved", "proved"]
    assert bound.verdict(Fraction(bound.upper) - Fraction(1, 10**30)) == "not proved"


def test_a_share_that_no_float_holds_is_met_by_as_many_samples():
    radii = certgsvd.radius(DOUBLING, floats([[1, 0]] * 3), [0, 1, 1], effort="fast")
    assert [radii.verdict(0.25, Fraction(count, 3)) for count in (1, 2)] == ["proved", "refuted"]


def test_a_radius_a_hair_short_certifies_nothing():
    found = certgsvd.radius(DOUBLING, SAMPLES[:2], effort="fast")
    radii = replace(found, radius=floats([0.5, BELOW]), attack_radius=floats([1, ABOVE]))
    assert [radii.verdict(0.5, share) for share in (0.5, 1)] == ["proved", "not proved"]
    assert radii.mean_radius < 0.5
    assert replace(radii, radius=floats([0, 0])).certified_accuracy(0) == 0
    unchecked = replace(radii, engine=certgsvd.options.Engine.AUTO_LIRPA)
    assert unchecked.verdict(0.5, 0.5) == "not proved" and unchecked.certified_accuracy(0.5) == 0
