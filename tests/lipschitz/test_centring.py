"""Sectors around the Jacobian: they hold on the whole box, and the bound converges as the box shrinks."""

import itertools
from fractions import Fraction

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import Domain, InvalidCertificate
from certgsvd.core.ellipsoids import centring
from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.ellipsoids.sectors import Builder
from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor.ball import Ball
from certgsvd.search.crown.domains import find_ranges
from certgsvd.search.ellipsoids.ascent import forward
from tests.lipschitz.ellipsoid_helpers import climbed, proved, whole
from tests.nets import build, jacobian, mlp
from tests.rigor.exact import floats

SHAPE = (2, 3)
KEEP = torch.tensor([[True, False, True], [True, True, True]])


LAYERS = {
    "softmax": lambda b, x: b.softmax(x, 1),
    "softmax of columns": lambda b, x: b.softmax(x, 0),
    "masked softmax": lambda b, x: b.softmax(x, 1, keep=KEEP),
    "log-softmax": lambda b, x: b.softmax(x, 1, log=True),
    "layer norm": lambda b, x: b.normalize(x, 1e-2, True),
    "rms norm": lambda b, x: b.normalize(x, 1e-2, False),
    "length": lambda b, x: b.length(x, 0.5),
    "matrix product": lambda b, x: b.matmul(x, b.reshape(x, (3, 2))),
}
CENTRE = floats([[1, -2, 0.5], [-0.5, 1.5, 3]])


def ranges_within(graph, reach):
    return find_ranges(graph, Domain(CENTRE - reach, CENTRE + reach).fitted(SHAPE))[0]


def norm_at(network, x):
    return float(torch.linalg.matrix_norm(jacobian(network, x), 2))


@pytest.mark.parametrize("reach", [1e-3, 0.2])
@pytest.mark.parametrize("name", LAYERS)
def test_every_jacobian_in_the_box_is_within_the_radii_of_the_centre(name, reach):
    """Each output moves from the linear part by at most the sum of its sectors' allowances."""
    network = build(SHAPE, LAYERS[name])
    graph, signs = network.graph, floats(list(itertools.product((-1, 1), repeat=6))).view(-1, *SHAPE)
    relaxed = relax(graph, whole(graph), ranges_within(graph, reach), {graph.output.index}).graph
    generator, allowed = torch.Generator().manual_seed(0), []
    steps = torch.randn(512, *SHAPE, generator=generator, dtype=torch.float64)

    def without_remainder(node, z):
        lengths = z.square().sum_to_size(len(z), *node.op.groups).sqrt()
        allowed.append((node.op.groups, node.op.radius * lengths))
        return z.new_zeros(len(z), *node.shape)

    central, worst = forward(relaxed, steps, without_remainder), 0.0
    for corner in CENTRE + reach * signs:
        rest = (steps.flatten(1) @ jacobian(network, corner).T).view_as(central) - central
        if len(allowed) == 1:
            ((groups, limit),) = allowed
            shares = rest.square().sum_to_size(len(rest), *groups).sqrt() / limit
        else:
            shares = rest.flatten(1).norm(dim=1) / sum(own.flatten(1).norm(dim=1) for _, own in allowed)
        worst = max(worst, float(shares.max()))
    assert 0.03 < worst <= 1


@pytest.mark.parametrize("name", LAYERS)
def test_the_bound_tends_to_the_jacobians_norm(name):
    network = build(SHAPE, LAYERS[name])
    ranges, exact = ranges_within(network.graph, 1e-6), norm_at(network, CENTRE)
    proof, notes = proved(network.graph, ranges)
    assert exact <= float(proof.upper) <= 1.005 * exact and not notes
    assert check(network.graph, ranges, proof.evidence).upper == proof.upper


def test_an_encoder_converges_and_its_certificate_rests_on_its_centres():
    torch.manual_seed(0)
    x = torch.randn(1, 3, 4)
    network = certgsvd.trace(nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True).eval(), x)
    bound = certgsvd.lipschitz(network, domain=Domain(center=x[0], within=1e-5), effort="fast")
    assert bound.lower <= bound.upper <= 1.01 * norm_at(network, x[0].double())
    stored = bound.certificate()
    certgsvd.verify(stored, network)
    for centred in ([], [*stored.document.centred, 1]):
        with pytest.raises(InvalidCertificate):
            certgsvd.verify(stored.sealed(centred=centred), network)


def test_a_length_that_may_be_zero_has_no_centre():
    graph = build(SHAPE, lambda b, x: b.length(x, 0.0)).graph
    ranges = ranges_within(graph, 4)
    with pytest.raises(ProofFailure):
        climbed(relax(graph, whole(graph), ranges, {1}))
    assert 1 <= float(proved(graph, ranges)[0].upper) < 1.001


def test_a_proof_without_ranges_takes_no_centres():
    """Radii build a quadratic form from its multipliers, with the plain sectors."""
    with pytest.raises(ProofFailure, match="bounded domain"):
        check(mlp([floats([[1.0]])]).graph, {}, Evidence(centred=frozenset({1})))


@pytest.mark.parametrize("radii", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.1, 0.2, 0.7), (1, 2**-60, 0)])
def test_each_part_of_a_jacobian_pays_for_its_whole_ball(radii):
    """With one entry, a − u·v reaches the radius at a corner."""
    builder, middles = Builder((1,), torch.device("cpu")), (5, 2, 3)
    balls = [Ball(floats([mid]), floats([rad])) for mid, rad in zip(middles, radii, strict=True)]
    centring._diagonal_less_outer(builder, builder.nodes[0], builder.nodes[0], 0, *balls)
    (radius,) = (float(node.op.radius) for node in builder.nodes[1:] if not node.is_linear)
    a, u, v = map(Fraction, radii)
    assert a + (2 + u) * (3 + v) - 6 <= radius <= (a + (2 + u) * (3 + v) - 6) * (1 + 1e-12)


def test_a_reciprocal_holds_the_exact_one():
    values = torch.linspace(1, 2, 50, dtype=torch.float64)
    ball = centring._reciprocal(values, values)
    for value, mid, rad in zip(values.tolist(), ball.mid.tolist(), ball.rad.tolist(), strict=True):
        assert abs(1 / Fraction(value) - Fraction(mid)) <= rad < 1e-15
