"""Each route alone, against exact distances and against the worst executions."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import certgsvd
from certgsvd.core.ellipsoids.anchored import anchored_slopes
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import rule_for
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, CROWN, FORM, ROUTES
from certgsvd.core.rigor.ball import Ball
from certgsvd.search.radii import search
from certgsvd.search.radii.proofs import RadiusProof
from tests.crown.zoo import ZOO
from tests.nets import build, mlp, random_layers
from tests.radii.single_routes import best_radii, proved_at, proved_by, query_of
from tests.random_graphs import randn

CASES = [
    (route, norm) for route in ROUTES for norm in (2, math.inf) if norm == 2 or route not in (ANCHORED, FORM)
]
each_route = pytest.mark.parametrize(("route", "norm"), CASES)


def dual(vectors, norm):
    return vectors.norm(2 if norm == 2 else 1, dim=-1)


def steepest(vectors, norm):
    """The unit steps along which those linear functions rise most."""
    return F.normalize(vectors, dim=-1) if norm == 2 else vectors.sign()


def linear_distances(weight, bias, x, norm):
    logits = x @ weight.T + bias
    top, labels = logits.max(1)
    distances = (top[:, None] - logits) / dual(weight[labels][:, None] - weight, norm)
    return labels, distances.nan_to_num(math.inf).amin(1)


def planar_distance(weights, biases, x, label, norm):
    """The nearest point of a polygon is a corner, or the nearest point of a side's line."""
    network, candidates = mlp(weights, biases), []
    for pattern in itertools.product(*(itertools.product((0.0, 1.0), repeat=len(b)) for b in biases[:-1])):
        rows, lines = torch.eye(3, dtype=torch.float64)[:2], []
        for weight, bias, active in zip(weights, biases, [*pattern, None], strict=True):
            rows = weight @ rows + F.pad(bias[:, None], (2, 0))
            lines.append(rows if active else rows[label] - rows)
            rows = rows * rows.new_tensor(active)[:, None] if active else rows
        lines = torch.cat(lines)
        normals, corners = lines[:, :2], torch.linalg.cross(lines[:, None], lines[None]).flatten(0, 1)
        steps = ((normals @ x + lines[:, 2]) / dual(normals, norm))[:, None] * steepest(normals, norm)
        candidates += [x - steps, corners[:, :2] / corners[:, 2:]]
    points = torch.cat(candidates)
    points = points[points.isfinite().all(1)]
    logits = network(points)
    lost = (logits >= logits[:, label, None] - 1e-12).sum(1) > 1
    return min((points[lost] - x).norm(norm, dim=1).tolist(), default=math.inf)


def planar_case(norm, count):
    """A small ReLU net whose classes all meet near the origin, samples, labels and exact distances."""
    weights, biases = random_layers(2, 3, 2, 3)
    weights[1], biases[1] = weights[1] + torch.eye(2, 3), biases[1].abs()
    biases[-1] -= mlp(weights, biases)(torch.zeros(1, 2))[0]
    network, x = mlp(weights, biases), randn(count, 2)
    labels = network(x).argmax(1)
    exact = [planar_distance(weights, biases, *case, norm) for case in zip(x, labels, strict=True)]
    assert max(exact) < math.inf
    return network, x, labels, x.new_tensor(exact)


def worst_margins(query, x, labels, radii, steps=4):
    """Each margin after a descent within the radius, with every node erring as it may in float32."""
    graph, specs = query.graph, query.classifier.margins(labels)
    x, radii = (part.repeat_interleave(specs.shape[1], 0) for part in (x, radii))
    errors, points = [x.new_zeros(len(x), *node.shape) for node in graph.nodes], x
    for _ in range(steps):
        errors = [error.requires_grad_() for error in errors]
        values = [points + errors[0]]
        for node in graph.nodes[1:]:
            exact = rule_for(node, VALUE_RULES)(node, *(values[source] for source in node.inputs))
            values.append(exact + errors[node.index])
        margins = (values[-1].flatten(1) * specs.flatten(0, 1)).sum(1)
        slopes = torch.autograd.grad(margins.sum(), errors)
        step = radii[:, None] * (1 - 1e-12) * steepest(slopes[0].flatten(1), query.norm)
        points, seen = x - step.view_as(x), {i: (v.detach(), v.detach()) for i, v in enumerate(values)}
        # The allowance was taken at the step before, so a hundredth of it is left unused.
        errors = [
            -0.99 * slopes[n.index].sign() * execution_error(graph, n, seen, "float32") for n in graph.nodes
        ]
    return margins.view(len(labels), -1).amin(1)


@each_route
def test_a_linear_classifier_gets_its_closed_form(route, norm):
    # An L∞ ball's L2 hull costs nothing only where all weights of a margin have one size.
    weight = randn(1, 6).sign() * randn(4, 1) if (route, norm) == (CONSTANTS, math.inf) else randn(4, 6)
    bias, x = randn(4), randn(3, 6)
    labels, exact = linear_distances(weight, bias, x, norm)
    query = query_of(mlp([weight], [bias]), norm)
    assert (proved_at(query, route, x, labels, 0.995 * exact) >= 0.99 * exact).all()
    for share in (1, 1.001, 1.3):
        assert (proved_at(query, route, x, labels, share * exact) < exact).all()


@each_route
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_no_radius_reaches_the_exact_distance(route, norm, arithmetic):
    torch.manual_seed(arithmetic == "float32")
    network, x, labels, exact = planar_case(norm, 3)
    radii = best_radii(query_of(network, norm, arithmetic), route, x, labels, 1.3 * exact, 4)
    assert (radii < exact).all() and (radii > 0).any()


@each_route
def test_a_planted_needle_is_not_missed(route, norm):
    """The class changes only within 1e-6 of x = 0.3, which no sampling finds."""
    weights = [torch.ones(3, 1).double(), torch.tensor([[-2e6, 4e6, -2e6]]).double()]
    network = mlp(weights, [-0.3 + 1e-6 * torch.arange(-1.0, 2).double(), torch.ones(1)])
    x, labels = torch.zeros(1, 1).double(), torch.ones(1).long()
    assert network(x + 0.3) < 0 < network(x + 0.31)
    assert 0 < best_radii(query_of(network, norm, arithmetic="real"), route, x, labels, 1.1, 5) < 0.3


@each_route
def test_cancelling_weights_hide_nothing(route, norm):
    """f(x) = 1.05 − x, where CROWN with no rounding control finds the constant 1.05."""
    weights = [torch.tensor([[1.0], [1e4], [1e4]]), torch.tensor([[-1.0, 1e4, -1e4]])]
    network = mlp(weights, [torch.zeros(3), torch.tensor([1.05])])
    x, labels = torch.ones(3, 1).double(), torch.ones(3).long()
    radii = x.new_tensor([0.5, 0.05, 0.04])
    # A float32 sum can lose the whole margin, even at the sample itself.
    assert not proved_at(query_of(network, norm), route, x, labels, radii).any()
    exactly = proved_at(query_of(network, norm, arithmetic="real"), route, x, labels, radii)
    assert (exactly < 0.05).all() and (exactly[2] == 0.04 or route in (CONSTANTS, FORM, ANCHORED))


@each_route
def test_float32_runs_keep_the_class_where_rounding_matters(route, norm):
    """A stable ReLU far from the origin, where the boundary is blurred by a twentieth of the distance."""
    weight = randn(1, 4).sign().float()
    x = 3000 + torch.rand(1, 4).double()
    weights, biases = [weight, torch.ones(1, 1)], [torch.tensor([2e4]), torch.zeros(1)]
    biases[1] = (1 - mlp(weights, biases)(x)[0]).float()
    network, labels = mlp(weights, biases), torch.ones(1).long()
    exact, query = network(x)[:, 0] / dual(weight.double(), norm), query_of(network, norm)
    radius = best_radii(query, route, x, labels, exact, 7)
    points = x - radius * steepest(weight + 1e-3 * randn(4000, 4), norm)
    outputs = F.linear(F.linear(points.float(), weight, biases[0]).relu(), weights[1], biases[1])
    assert radius > 0.85 * exact and (outputs > 0).all() and worst_margins(query, x, labels, radius) > 0
    assert worst_margins(query, x, labels, 0.99 * exact) < 0


SMALL = ["relu", "leaky_relu", "gelu", "tanh", "pooled", "rearranged", "layer norm", "rms norm"]


@pytest.mark.parametrize(
    ("route", "name"),
    [
        *((CONSTANTS, name) for name in [*SMALL, "residual", "3d"]),
        *((ANCHORED, name) for name in [*SMALL, "shared factors", "lstm"]),
    ],
)
def test_each_kind_of_layer_withstands_a_descent(route, name):
    network = build(*ZOO[name])
    query, x = query_of(network, 2), torch.rand(1, *network.input_shape).double()
    labels = query.classifier.predict(x)
    radius = proved_at(
        dataclasses.replace(query, classifier=dataclasses.replace(query.classifier, arithmetic="real")),
        route,
        x,
        labels,
        x.new_ones(1),
    )
    radius = best_radii(query, route, x, labels, 2 * radius, 2)
    assert radius > 0 and worst_margins(query, x, labels, radius) > 0


@each_route
def test_a_tie_gets_nothing(route, norm):
    network = mlp([torch.eye(2), torch.tensor([[1.0, 0], [0, 1], [-1, -1]])])
    x, labels = torch.ones(2, 2).double(), torch.arange(2)
    query = query_of(network, norm, arithmetic="real")
    assert not proved_at(query, route, x, labels, x.new_tensor([1e-300, 1e-3])).any()


@pytest.mark.parametrize("route", ROUTES)
def test_float32_overflow_proves_nothing(route):
    network = mlp([torch.tensor([[1e30]]), torch.tensor([[1e30]])])
    x, labels = torch.ones(1, 1).double(), torch.ones(1).long()
    try:
        assert not proved_at(query_of(network, 2), route, x, labels, x[0] / 8).any()
    except ProofFailure as failure:
        assert {ANCHORED: "overflow", FORM: "too extreme"}[route] in str(failure)


def test_each_rival_may_take_its_own_proof():
    network = mlp([torch.tensor([[0.0], [1.0], [-0.25]])], [torch.tensor([1.0, 0, 0])])
    x, labels = torch.zeros(1, 1).double(), torch.zeros(1).long()
    query = query_of(network, 2, domain=Domain(-9.0, 0.5))
    near, far = RadiusProof(CONSTANTS, 2.0), RadiusProof(CROWN, 3.0)
    assert 0.99 < proved_by(query, x, labels, [[near]]) < 1
    assert proved_by(query, x, labels, [[near, far] * 100]) == 3
    assert proved_by(query, x, labels, [[RadiusProof(CROWN, 4.0)]]) == 0


@pytest.mark.parametrize("leak", [None, 0.125, -0.5, 2.0])
def test_anchored_slopes_are_the_extreme_secants(leak):
    arguments = ("relu",) if leak is None else ("leaky_relu", leak)
    network = build((64,), lambda builder, x: builder.activation(x, *arguments))
    # Powers of two make each rise exact.
    anchor = torch.randint(-8, 9, (64,)).double() / 4
    steps = torch.stack([-(2.0 ** torch.randint(-2, 3, (64,))), 2.0 ** torch.randint(-2, 3, (64,))]).double()
    secants = (network(anchor + steps) - network(anchor[None])) / steps
    least, most = anchored_slopes(network.graph.output, Ball.exact(anchor), tuple(anchor + steps))
    gaps = torch.stack([secants.amin(0) - least, most - secants.amax(0)])
    assert (gaps >= 0).all() and (gaps < 1e-12).all()


def test_a_near_miss_of_plain_crown_is_saved_by_its_slopes(monkeypatch):
    network, x = mlp(*random_layers(6, 24, 24, 3)), randn(8, 6)

    def radii(x, **options):
        return certgsvd.radius(network, x, norm="inf", effort="fast", **options)

    plain = radii(x).radius
    saved = [radii(x[i, None], eps=1.003 * float(plain[i])) for i in range(len(x))]
    assert sum(result.radius >= result.eps for result in saved) >= 6
    for result in saved:
        certgsvd.verify(result.certificate(), network)
    monkeypatch.setattr(search, "NEAR_MISS", 0)
    assert not any(radii(x[i, None], eps=result.eps).radius >= result.eps for i, result in enumerate(saved))
