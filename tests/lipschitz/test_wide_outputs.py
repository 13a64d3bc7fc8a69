"""Outputs that are far wider than the layer before them."""

from fractions import Fraction

import pytest
import torch

import certgsvd
from certgsvd.core.ellipsoids import dense
from certgsvd.core.ellipsoids.check import check
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.scalar import ONE
from tests.nets import mlp, random_layers


def test_a_wide_output_stays_a_factor_of_the_same_ellipsoid(monkeypatch):
    network = mlp(*random_layers(5, 7, 6, dense.WIDE_OUTPUT))
    proof = certgsvd.lipschitz(network, effort="fast").proof
    monkeypatch.setattr(dense, "WIDE_OUTPUT", 10**6)
    square = check(network.graph, {}, proof.evidence).ellipsoid
    assert proof.ellipsoid.generators.mid.shape[1] == 6 and square.generators.mid.shape[1] == 512
    assert torch.allclose(proof.ellipsoid.margin_constants(), square.margin_constants(), rtol=1e-6)
    assert float(proof.upper) == pytest.approx(float(square.radius), rel=1e-7)
    assert (proof.ellipsoid.generators.rad >= 2**-53 * proof.ellipsoid.generators.mid.abs()).all()


def test_rows_of_margins_hold_for_every_matrix_of_the_ball():
    mid, labels = torch.randn(9, 1, dtype=torch.float64), torch.tensor([4, 0, 4, 8])
    for rad in (0.0, 0.01):
        rows = OutputEllipsoid(9, ONE, Ball(mid, torch.full_like(mid, rad))).margin_rows(labels)
        for label, row in zip(labels, rows.tolist(), strict=True):
            for rival, found in enumerate(row):
                exact = abs(Fraction(float(mid[label])) - Fraction(float(mid[rival]))) + 2 * Fraction(rad)
                assert exact <= found <= exact + 1e-12


def test_margins_of_a_plain_ball_are_the_root_of_two():
    (found,) = OutputEllipsoid(3, ONE).margin_rows(torch.tensor([1]))[0].unique().tolist()
    assert 2 <= Fraction(found) ** 2 <= 2 + 1e-12
