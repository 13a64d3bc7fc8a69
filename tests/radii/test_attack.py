import dataclasses
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.options import Effort
from certgsvd.search.attack import rounds as attack_module
from certgsvd.search.attack.record import confirmed
from certgsvd.search.folding import RowSpace
from tests.nets import build, classifier_of, mlp, random_layers

both_norms = pytest.mark.parametrize("norm", [2, math.inf])


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def in_float32(network):
    single = network.graph.to(dtype=torch.float32)
    return dataclasses.replace(network, original=lambda x: evaluate(single, x.float()))


def run(network, x, norm, domain=EVERYWHERE, labels=None, effort=Effort.FAST, indices=None):
    """An attack whose points are checked here, without the product's own check."""
    classifier, domain = classifier_of(network.graph), domain.fitted(network.input_shape)
    labels = classifier.predict(x) if labels is None else labels
    settings = {"norm": norm, "domain": domain, "effort": effort, "seed": 0}
    indices = range(len(x)) if indices is None else indices
    points, distances = attack_module.attack(network, classifier, x, labels, indices=indices, **settings)
    found = distances.isfinite()
    assert torch.equal(points[~found], x[~found])
    assert (classifier.predict_from_outputs(network.original(points)) != labels)[found].all()
    assert domain.contains(points)[found].all()
    assert ((points - x).flatten(1).norm(p=norm, dim=1) <= distances).all()
    return points, distances


def linear_distance(weight, bias, x, norm, low=-math.inf, high=math.inf):
    """The optimum lies on the clipped ray of steepest descent, along which the margin only falls."""
    logits = weight @ x + bias
    label = logits.argmax()
    rivals = torch.arange(len(weight)) != label
    descent, margins = (weight - weight[label])[rivals], (logits[label] - logits)[rivals]
    ray = descent if norm == 2 else descent.sign()
    near, far = torch.zeros_like(margins), torch.full_like(margins, 1e6)
    for _ in range(80):
        middle = (near + far) / 2
        offsets = (x + middle[:, None] * ray).clamp(low, high) - x
        crossed = (offsets * descent).sum(1) >= margins
        near, far = near.where(crossed, middle), middle.where(crossed, far)
    return offsets.norm(p=norm, dim=1).where(far < 1e6, math.inf).min()


@both_norms
@pytest.mark.parametrize("box", [(), (0.0, 1.0)])
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_a_linear_classifier_gets_its_closed_form_distance(norm, box, classes):
    (weight,), (bias,) = random_layers(30, classes)
    x = (1.4 * torch.rand(12, 30) - 0.2).clamp(0, 1).double()
    points, distances = run(in_float32(mlp([weight], [bias])), x, norm, Domain(*box))
    exact = torch.stack([linear_distance(weight, bias, sample, norm, *box) for sample in x])
    assert (exact <= distances).all()
    assert (distances <= 1.001 * exact).all()
    assert torch.equal(points.float().double(), points)


@both_norms
@pytest.mark.parametrize("scale", [1e-60, 1.0, 1e60])
def test_one_logit_of_any_size(norm, scale):
    network = mlp([scale * doubles([[3.0, -4.0]])])
    _, distances = run(network, doubles([[1.0, 0.0], [0.0, 2.0]]), norm)
    assert distances.tolist() == pytest.approx([3 / 5, 8 / 5] if norm == 2 else [3 / 7, 8 / 7], rel=1e-3)


@both_norms
def test_a_trailing_sigmoid_is_looked_through(norm):
    network = build((1,), lambda b, x: b.activation(b.dense(x, doubles([[500.0]]), None), "sigmoid"))
    assert run(network, doubles([[2.0], [-3.0]]), norm)[1].tolist() == pytest.approx([2, 3], rel=1e-3)


@both_norms
@pytest.mark.parametrize(("kind", "distance"), [("relu", 5.005), ("sigmoid", 5.0), ("tanh", 5.0055)])
def test_a_plateau_is_left(norm, kind, distance):
    weights = [doubles([[100.0, 0, 0]]), doubles([[1.0]])]
    network = mlp(weights, [doubles([-500.0]), doubles([-0.5])], kind)
    assert distance <= run(network, torch.zeros(1, 3).double(), norm)[1] * (1 + 1e-5) <= 1.002 * distance


@both_norms
def test_no_counterexample_gives_inf(norm):
    x = doubles([[1.0, 0.5]])
    assert run(mlp([torch.zeros(2, 2).double()], [doubles([1.0, 0.0])]), x, norm)[1].isinf().all()
    for domain in (Domain(0.25, 2.0), Domain(center=x[0], within=0.9)):
        assert run(mlp([doubles([[1.0, 0.0]])]), x, norm, domain)[1].isinf().all()


@both_norms
def test_a_ball_bends_the_attack(norm):
    # The boundary x₀ = 0 cuts the ball between x₁ = ±0.6, so the nearest point is (0, 0.6).
    domain = Domain(center=doubles([0.8, 0.0]), within=1.0)
    _, distances = run(mlp([doubles([[1.0, 0.0]])]), doubles([[0.4, 0.9]]), norm, domain)
    exact = 0.5 if norm == 2 else 0.4
    assert exact <= distances <= 1.01 * exact


@both_norms
def test_points_are_float32_inside_a_box_whose_ends_are_not(norm):
    network = in_float32(mlp([doubles([[1.0, 1.0, 1.0]])], [doubles([-0.9])]))
    points, distances = run(network, doubles([[0.125, 0.625, 0.625]]), norm, Domain(0.1, 0.7))
    assert distances.isfinite().all()
    assert torch.equal(points.float().double(), points)


@both_norms
def test_a_misclassified_or_tied_sample_is_at_no_distance(norm):
    x = doubles([[1.0, 2.0], [1.0, 1.0]])
    _, distances = run(in_float32(mlp([torch.eye(2).double()])), x, norm, labels=torch.tensor([0, 0]))
    assert distances[0] == 0
    assert distances[1] < 1e-6


@both_norms
def test_a_curved_boundary_is_found_as_near_as_a_grid_finds_it(norm):
    network, x = mlp(*random_layers(2, 24, 24, 4), "tanh"), torch.randn(8, 2).double()
    axis = torch.linspace(-6, 6, 401).double()
    grid = torch.cartesian_prod(axis, axis)
    other = network(grid).argmax(1) != network(x).argmax(1)[:, None]
    nearest = torch.cdist(x, grid, p=norm).where(other, math.inf).amin(1)
    assert nearest.isfinite().all()
    assert (run(network, x, norm, effort=Effort.BALANCED)[1] <= 1.01 * nearest).all()


@both_norms
@pytest.mark.parametrize(
    ("x", "bias", "distance"), [(1e9, 0.5 - 1e9, 0.5), (1e-50, 0.0, 1e-50), (0, 1e6, 1e6)]
)
def test_a_float64_model_keeps_its_range_and_resolution(norm, x, bias, distance):
    found = run(mlp([doubles([[1.0]])], [doubles([bias])]), doubles([[x]]), norm)[1]
    assert distance <= found <= 1.001 * distance


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_inputs_that_the_first_layer_ignores_hide_no_counterexample(scale):
    rows = torch.linalg.qr(torch.randn(40, 3, dtype=torch.float64)).Q.T
    # The second class wins once the first coordinate passes 3, beyond a plateau that ends at 2.
    network = mlp([rows[:2] / scale, doubles([[0, 0], [1, 0]])], [doubles([-2, -2]), doubles([1, 0])])
    assert RowSpace.of(network.graph, math.inf).graph.input.size == 2
    points, distances = run(network, scale * rows[2:], 2)
    assert 3 <= distances / scale <= 3.003
    torch.testing.assert_close(points / scale, (rows[2] + 3 * rows[0])[None], atol=0.02, rtol=0)


def test_a_row_space_keeps_the_model_s_values_and_the_lengths_of_offsets():
    graph, x = mlp(*random_layers(30, 6, 5, 3)).graph, torch.randn(4, 30, dtype=torch.float64)
    space, steps = RowSpace.of(graph, math.inf), torch.randn(4, 6, dtype=torch.float64)
    moved = evaluate(space.graph, space.coordinates(x) + steps)
    torch.testing.assert_close(moved, evaluate(graph, x + space.offsets(steps)))
    torch.testing.assert_close(space.offsets(steps).norm(dim=1), steps.norm(dim=1))
    assert RowSpace.of(graph, 100).graph is graph


def test_more_effort_is_never_worse():
    network, x = mlp(*random_layers(10, 32, 32, 5)), torch.randn(6, 10).double()
    fast, balanced, thorough = (run(network, x, 2, effort=effort)[1] for effort in Effort)
    assert fast.isfinite().all()
    assert (fast >= balanced).all()
    assert (balanced >= thorough).all()


def test_a_sample_keeps_its_random_start_in_any_batch(monkeypatch):
    # At the origin of ‖x‖₁ only the random start chooses among the equally near faces.
    identity = torch.eye(8).double()
    weights = [torch.cat([identity, -identity]), torch.ones(1, 16).double()]
    network, x = mlp(weights, [torch.zeros(16).double(), doubles([-1.0])]), torch.zeros(3, 8).double()
    together = run(network, x, 2, indices=[5, 6, 7])[0].sign()
    assert len(together.unique(dim=0)) == 3
    monkeypatch.setitem(attack_module.CHUNK_ENTRIES, "cpu", 1)
    assert torch.equal(run(network, x[:2], 2, indices=[7, 5])[0].sign(), together[[2, 0]])


def check(network, points, norm=2, domain=EVERYWHERE):
    x, labels = doubles([[1.0, 0.1]]).expand(len(points), 2), torch.zeros(len(points), dtype=torch.long)
    return confirmed(network, classifier_of(network.graph), x, labels, points, norm, domain.fitted((2,)))


@both_norms
def test_a_confirmed_distance_is_rounded_up(norm):
    points = torch.rand(50, 2).double() / 3 + doubles([-1.0, 1.0])
    distances = check(mlp([torch.eye(2).double()]), points, norm)
    for (first, second), distance in zip(points.tolist(), distances.tolist(), strict=True):
        squares = (Fraction(first) - 1) ** 2, (Fraction(second) - Fraction(0.1)) ** 2
        exact = sum(squares) if norm == 2 else max(squares)
        assert exact <= Fraction(distance) ** 2 <= exact * (1 + 1e-12)


def test_only_a_change_of_class_inside_the_domain_is_confirmed():
    points = doubles([[0.0, 1.0], [1.0, 0.5], [0.0, 3.0], [0.0, math.nan], [0.0, math.inf]])
    distances = check(mlp([torch.eye(2).double()]), points, domain=Domain(0, 2))
    assert distances.isfinite().tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("point", "outputs"), [([0, 1], [1, 0]), ([1, 0], [0, 1]), ([0, 1], [0, math.nan]), ([0, 1], [1, 1])]
)
def test_the_original_and_the_graph_must_both_change_class(point, outputs):
    network = dataclasses.replace(mlp([torch.eye(2).double()]), original=lambda x: doubles([outputs]))
    assert check(network, doubles([point])).isinf().all()


@both_norms
@pytest.mark.parametrize("name", ["mnist_256x2", "mnist_sigmoid_6x200"])
def test_trained_models_are_attacked_on_every_sample(corpus, name, norm):
    network, data = certgsvd.load(corpus / f"{name}.onnx"), np.load(corpus / "mnist.npz")
    x = doubles(data["x"][:20]).reshape(20, *network.input_shape)
    points, distances = run(network, x, norm, Domain(0, 1))
    # Any image of another class is a counterexample, and a poor one.
    classes = network(x).argmax(1)
    to_other_images = torch.cdist(x.flatten(1), x.flatten(1), p=norm)
    assert (distances < to_other_images.where(classes != classes[:, None], math.inf).amin(1) / 2).all()
    assert torch.equal(points.float().double(), points)
