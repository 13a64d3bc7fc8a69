"""A bound is itself rounded. These compare it with its formula in exact arithmetic."""

import math
from fractions import Fraction

import mpmath
import torch

from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii import constants, counterexamples
from certgsvd.core.radii.classifier import Classifier
from tests.nets import build, mlp
from tests.radii.single_routes import query_of
from tests.rigor.worst_case import Erring


def test_a_cube_s_corner_is_within_its_euclidean_radius():
    assert Fraction(query_of(mlp([torch.ones(2, 3)]), math.inf).euclidean) ** 2 >= 3


def test_the_length_of_an_error_is_rounded_up():
    assert constants._length(torch.ones(1, 4, dtype=torch.float64)) >= 2


def test_a_threshold_s_logit_is_within_the_least_margin():
    graph = build((1,), lambda b, x: b.activation(x, "sigmoid")).graph
    classifier = Classifier.of(graph, DecisionRule(task="classify", threshold=0.3), Arithmetic.REAL)
    with mpmath.workprec(120):
        logit = mpmath.log(mpmath.mpf(0.3) / (1 - mpmath.mpf(0.3)))
        assert abs(float(classifier.graph.output.op.center) - logit) <= classifier.least_margin


def test_a_counterexample_s_distance_is_rounded_up():
    points = torch.ones(1, 4096, dtype=torch.float64)
    with Erring(-1):
        assert counterexamples._distance_up(points, 0 * points, 2) >= 64
