"""Each route's allowances, against errors so large that no other slack hides their absence."""

import math

import pytest
import torch

import certgsvd
from certgsvd.core.crown import propagation
from certgsvd.core.ellipsoids.anchored import anchored_slopes
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.radii import anchored, constants
from certgsvd.core.radii.counterexamples import distances_to
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, CROWN
from certgsvd.core.rigor.ball import Ball
from certgsvd.search.radii.anchored import Relaxed
from certgsvd.search.radii.proofs import RadiusProof
from tests.nets import build, classifier_of, mlp
from tests.radii.single_routes import proofs_at, proved_at, proved_by, query_of
from tests.rigor.exact import floats
from tests.rigor.worst_case import lossy

each_route = pytest.mark.parametrize("route", [CONSTANTS, CROWN, ANCHORED])
ZERO, FIRST = floats([[0.0]]), torch.zeros(1, dtype=torch.int64)


def rising(b, x):
    """Every bound on it is reached: the second logit gains on the first as any entry of any node rises."""
    x = b.dense(x, torch.ones(4, 1) / 2, torch.full((4,), 0.5))
    x = b.add(x, b.activation(x, "leaky_relu", 1.0))
    x = b.dense(b.dense(x, torch.eye(4)), torch.ones(1, 4) / 4)
    return b.dense(x, floats([[-0.5], [0.5]]), floats([3.0, 0.0]))


@each_route
@pytest.mark.parametrize("erring", range(7))
def test_a_large_error_at_any_one_node_is_paid_in_full(route, erring, monkeypatch):
    def error_of(graph, node, ranges, arithmetic=None):
        low, high = ranges[node.inputs[0] if node.inputs else 0]
        size = torch.maximum(-low, high).amax(1, keepdim=True)
        return (0.2 * (node.index == erring) * (1 + size / 8)).expand(-1, node.size)

    for module in (anchored, constants, propagation):
        monkeypatch.setattr(module, "execution_error", error_of)
    query = query_of(build((1,), rising), 2)
    graph = query.graph

    def worst_margins(x):
        values = []
        for node in graph.nodes:
            value = VALUE_RULES[type(node.op)](node, *(values[i] for i in node.inputs)) if values else x
            signs = floats([-1.0, 1.0]) if node is graph.output else 1
            values.append(value + signs * error_of(graph, node, [(v, v) for v in values or [x]]))
        return -values[-1].diff()

    tried = floats([1.0, 1.6, 1.9, 2.2, 9.0])
    radii = proved_at(query, route, ZERO.expand(5, 1), FIRST.expand(5), tried)
    assert radii[0] > 0 and (radii <= tried).all() and (worst_margins(radii[:, None]) > 0).all()


@each_route
def test_a_margin_that_only_float64_s_rounding_makes_positive_proves_nothing(route):
    network = build((1,), lambda b, x: b.affine(lossy(b, x), scale=-1.0, shift=2.0**-55))
    x = floats([[1.0]])
    assert network(x) > 0
    assert not proved_at(query_of(network, 2, arithmetic="real"), route, x, FIRST + 1, floats([1e-9]))


@each_route
def test_logits_must_stay_apart_through_a_float32_sigmoid(route):
    network = build((1,), lambda b, x: b.activation(x, "sigmoid"))
    x = floats([[1e-9]])
    assert x.float().sigmoid() == 0.5
    assert proved_at(query_of(network, 2, arithmetic="real"), route, x, FIRST + 1, x[0] / 2)
    assert not proved_at(query_of(network, 2), route, x, FIRST + 1, x[0] / 2)


def test_a_softmax_over_each_row_stays_in_the_logits():
    """The largest logit is in the first row, and the largest share in the second."""
    classifier = classifier_of(build((2, 2), lambda b, x: b.softmax(x, -1)).graph)
    assert classifier.predict(floats([[[9.0, 9.0], [0.0, 1.0]]])) == 3


def test_an_ellipsoid_proves_no_radius_in_the_maximum_norm():
    query = query_of(mlp([torch.ones(1, 4)]), math.inf)
    with pytest.raises(ProofFailure, match="L2"):
        proved_by(
            query,
            torch.ones(1, 4).double(),
            FIRST + 1,
            [[RadiusProof(ANCHORED, 1.5, {"least_share": floats(0.75)})]],
        )


def test_the_anchored_sector_holds_every_secant_within_reach():
    query = query_of(mlp([torch.ones(1, 1)] * 2), 2, arithmetic="real")
    problem = Relaxed(query, floats([-1.0]), 2.0)
    sector = problem.sector(problem.relaxation.dense_stages[-1].sector.op, floats([1.0]))
    assert 0.5 <= sector.center + sector.radius <= 0.501


def test_samples_do_not_share_the_steepness_before_a_pool():
    def body(b, x):
        return b.max_over(b.activation(x, "relu"), torch.tensor([[0, 1]]), (1,))

    query = query_of(build((1, 1, 2), body), 2, arithmetic="real")
    dead, alive = (Relaxed(query, floats([[[x, x]]]), 0.5).first_matrix() for x in (-1.0, 1.0))
    assert dead.trace() < 1e-9 and alive.trace() >= 2


def test_a_class_that_the_last_softmax_masks_never_wins():
    network = build((3,), lambda b, x: b.softmax(x, 0, keep=torch.tensor([False, True, True])))
    radii = certgsvd.radius(network, floats([[5.0, 1.0, 0.0]] * 2), [0, 1], effort="fast")
    assert radii.predicted.tolist() == [1, 1] and radii.radius[0] == 0 < radii.radius[1] < math.sqrt(0.5)
    certgsvd.verify(radii.certificate(), network)


def test_a_sigmoid_of_several_logits_stays_in_the_logits():
    """Float32 rounds both outputs to 1."""
    query, x = query_of(build((2,), lambda b, x: b.activation(x, "sigmoid")), 2), floats([[30.0, 40.0]])
    assert x.float().sigmoid().diff() == 0 and not proved_at(query, CROWN, x, FIRST + 1, floats([0.1]))


def test_a_product_has_no_constants_that_hold_for_its_execution():
    network = build((1,), lambda b, x: b.multiply(*[b.activation(x, "tanh")] * 2))
    assert query_of(network, 2).constants is None


def test_the_balls_are_the_inner_nodes_constants():
    assert 3 <= query_of(mlp([floats([[3.0]])] * 2), 2).balls[1] <= 3.001


def test_a_margin_that_overflows_gives_no_radius():
    query = query_of(mlp([floats([[1e200]])] * 2), 2, arithmetic="real")
    assert proved_at(query, CONSTANTS, floats([[1.0]]), FIRST + 1, floats([2.0])) == 0


def test_a_leak_s_anchored_slopes_hold_its_secants():
    node = build((1,), lambda b, x: b.activation(x, "leaky_relu", -1.0)).graph.output
    least, most = anchored_slopes(node, Ball.exact(floats([1.0])), (floats([-3.0]), floats([1.0])))
    assert -0.501 < least <= -0.5 and most >= 1


def test_only_kinks_at_zero_have_anchored_slopes():
    node = build((1,), lambda b, x: b.activation(x, "tanh")).graph.output
    least, _ = anchored_slopes(node, Ball.exact(floats([1.0])), (floats([1.0]), floats([2.0])))
    assert least <= math.tanh(2) - math.tanh(1)


def test_one_sample_s_errors_stay_out_of_the_shared_matrix():
    query = query_of(mlp([floats([[1.0]])]), 2)
    proofs_at(query, ANCHORED, floats([[1e6]]), FIRST + 1, floats([1.0]))
    assert 1 <= query.shared["first matrix"] < 1 + 1e-6


def test_a_sector_s_reach_includes_the_errors_before_it(monkeypatch):
    monkeypatch.setattr(
        anchored, "execution_error", lambda graph, node, *_: floats([[0.75 * (node.index == 0)]])
    )
    problem = Relaxed(query_of(build((1,), lambda b, x: b.activation(x, "relu")), 2), ZERO[0], 1.0)
    problem.radii(floats([[1.0]]), floats([0.0]), lambda sector: [floats([99.0])])
    assert problem.reaches["1"] >= 2


def test_an_overflowed_logit_makes_no_counterexample():
    classifier, x = classifier_of(mlp([floats([[1e200]])] * 2).graph), floats([[-1.0]])
    assert distances_to(classifier, x, FIRST, -x, 2, EVERYWHERE) == math.inf
