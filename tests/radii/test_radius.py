"""`certgsvd.radius`, with all routes together."""

import math

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd import Domain, InputError
from certgsvd.core.radii.routes import CONSTANTS, CROWN
from tests.nets import build, mlp, random_layers
from tests.radii.single_routes import proved_at, query_of
from tests.radii.test_radius_routes import linear_distances, planar_case
from tests.random_graphs import randn

each_norm = pytest.mark.parametrize("norm", [2, math.inf])


def fast(*arguments, **options):
    return certgsvd.radius(*arguments, **{"effort": "fast", "device": "cpu", **options})


def assert_brackets(radii, exact):
    assert ((0.99 * exact <= radii.radius) & (radii.radius < exact)).all()
    assert (radii.attack_radius >= exact).all()


@each_norm
@pytest.mark.parametrize("ending", ["logits", "softmax", "log-softmax"])
def test_a_linear_classifier_with_no_labels(ending, norm):
    weight, bias, x = 20 * randn(4, 5), randn(4), randn(4, 5)

    def body(builder, x):
        logits = builder.dense(x, weight, bias)
        return logits if ending == "logits" else builder.softmax(logits, 0, log=ending != "softmax")

    labels, exact = linear_distances(weight, bias, x, norm)
    radii = fast(build((5,), body), x, norm=norm)
    assert radii.label.tolist() == radii.predicted.tolist() == labels.tolist()
    assert_brackets(radii, exact)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_one_logit_classifies_by_its_sign(sigmoid):
    def body(builder, x):
        logit = builder.dense(x, torch.tensor([[3.0, 4.0]]), None)
        return builder.activation(logit, "sigmoid") if sigmoid else logit

    x = torch.tensor([[1.0, 0.5], [-2.0, -1.0], [1e-9, 0.0]])
    radii = fast(build((2,), body), x, [1, 0, 1])
    assert radii.radius[:2].tolist() == pytest.approx([1, 2], rel=0.01)
    # In float32, the sigmoid of the last logit is exactly one half.
    assert torch.sigmoid(3 * x[2, 0]) == 0.5 and (radii.radius[2] == 0) == sigmoid


@each_norm
def test_more_effort_gives_no_less_and_stays_below_the_exact_distance(norm):
    network, x, _, exact = planar_case(norm, 1)
    efforts = ("fast", "balanced") if norm == 2 else ("fast", "balanced", "thorough")
    runs = [fast(network, x, norm=norm, effort=effort) for effort in efforts]
    ladder = torch.stack([*(run.radius for run in runs), exact, runs[-1].attack_radius + 1e-9])
    assert (ladder[0] > 0).all() and (ladder.diff(dim=0) >= 0).all() and (ladder[-3] < exact).all()


def test_ties_and_wrong_labels_get_zero():
    radii = fast(mlp([torch.eye(2)]), [[1.0, 1.0], [1.0, 1.0], [1.0, 0.0]], [0, 1, 1], arithmetic="real")
    assert radii.radius.tolist() == [0, 0, 0] and radii.method == ["none"] * 3 and radii.mean_radius == 0
    assert radii.status(1e-300)[1:] == ["misclassified"] * 2 and radii.certified_accuracy(1e-300) == 0


@each_norm
@pytest.mark.parametrize("domain", [Domain(0.0, 2.0), Domain(center=[1.0, 1.0], within=1.0)])
def test_a_domain_keeps_the_boundary_out_of_reach(domain, norm):
    network, x = mlp([torch.tensor([[1.0, 0.0]])], [torch.tensor([0.5])]), [[1.0, 1.0]]
    radii = fast(network, x, norm=norm, domain=domain)
    assert radii.radius > 3 and radii.attack_radius == math.inf


def test_a_box_lengthens_the_way_to_the_boundary():
    """x₁ + x₂ = 0 is √2 away, but the box lets x₁ fall by only ¼."""
    radii = fast(mlp([torch.ones(1, 2)]), [[1.0, 1.0]], domain=Domain([0.75, -9], [9, 9]))
    assert_brackets(radii, math.hypot(0.25, 1.75))


@each_norm
def test_a_constant_model_is_robust_far_out(norm):
    network = mlp([torch.zeros(2, 3), torch.zeros(2, 2)], [torch.ones(2), torch.tensor([0.0, 1.0])])
    radii = fast(network, randn(1, 3), norm=norm)
    assert 1e6 < radii.radius < math.inf == radii.attack_radius
    certgsvd.verify(radii.certificate(), network)


def test_only_the_constants_reach_through_a_deep_orthogonal_network():
    """Each layer is a rotation and |·|, so the margin is 1-Lipschitz, while ranges grow with depth."""

    def body(builder, x):
        for _ in range(24):
            x = builder.activation(
                builder.dense(x, torch.linalg.qr(randn(16, 16)).Q, None), "leaky_relu", -1.0
            )
        return builder.dense(x, torch.full((1, 16), 0.25), None)

    network, x = build((16,), body), randn(1, 16)
    radii, margin = fast(network, x, threshold=0), network(x)[:, 0]
    assert radii.method == [CONSTANTS] and 0.99 * margin <= radii.radius < radii.attack_radius
    assert proved_at(query_of(network, 2), CROWN, x, radii.label, margin / 10) == 0


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((1, 2), np.uint8), {}, "uint8"),
        ([[0.0, 2.0]], {"domain": Domain(0, 1)}, "sample 0 lies outside"),
        ([[0.0, math.nan]], {}, "NaN"),
        ([[0.0, 1.0]], {"y": [2]}, "label"),
        ([[0.0, 1.0]], {"y": [0, 1, 0]}, "label"),
        ([[0.0, 1.0]], {"norm": 1}, "--norm"),
        ([[0.0, 1.0]], {"eps": -1.0}, "--eps"),
        ([[0.0, 1.0]], {"eps_only": True}, "--eps"),
        (torch.zeros(0, 2), {}, "no samples"),
    ],
)
def test_refusals(x, options, message):
    with pytest.raises(InputError, match=message):
        fast(mlp([torch.eye(2)]), x, **options)


@each_norm
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(norm):
    network, x = mlp(*random_layers(6, 16, 16, 3)), randn(4, 6)
    runs = {device: certgsvd.radius(network, x, norm=norm, device=device) for device in ("cpu", "cuda")}
    assert runs["cuda"].radius.tolist() == pytest.approx(runs["cpu"].radius.tolist(), rel=0.05)
    certgsvd.verify(runs["cuda"].certificate(), network, device="cpu")
    certgsvd.verify(runs["cpu"].certificate(), network, device="cuda")


def test_slopes_are_optimised_after_a_dense_layer_on_an_inner_axis():
    def body(builder, x):
        hidden = builder.activation(builder.dense(x, torch.randn(3, 5), axis=0), "relu")
        return builder.dense(builder.reshape(hidden, (9,)), torch.randn(2, 9))

    network, x = build((5, 3), body), torch.randn(3, 5, 3)
    fast, balanced = (
        certgsvd.radius(network, x, norm="inf", effort=effort) for effort in ("fast", "balanced")
    )
    assert (fast.radius > 0).all() and (balanced.radius >= fast.radius * (1 - 1e-9)).all()


def test_the_result_keeps_its_samples_when_the_caller_reuses_the_tensor():
    network, x = mlp([torch.eye(2)]), torch.tensor([[1.0, 0.0]], dtype=torch.float64)
    radii = fast(network, x)
    x.zero_()
    assert radii.x.tolist() == [[1, 0]]
    certgsvd.verify(radii.certificate(), network)


@pytest.mark.parametrize("eps", [math.inf, math.nan])
def test_nothing_is_refuted_without_a_counterexample(eps):
    radii = fast(mlp([torch.eye(2)]), [[1.0, 0.0]], [0], domain=certgsvd.Domain([0.9, 0], [1, 0.1]))
    assert radii.status(eps) == ["unknown"] and radii.verdict(eps, 1) == "not proved"


@pytest.mark.parametrize("narrow", [np.float16, lambda number: torch.tensor(number).half()])
def test_a_limit_of_a_narrow_type_rounds_no_figure_into_a_pass(narrow):
    radii = fast(mlp([torch.eye(2)]), [[0.9999, 0.0]] * 2 + [[0.0, 1.0]], [0, 0, 0], norm="inf")
    assert radii.verdict(narrow(0.5), 0.5) != "proved"
    assert radii.verdict(0.25, narrow(0.625)) == "proved"
    most = fast(mlp([torch.eye(2)]), [[1.0, 0.0]] * 5 + [[0.0, 1.0]], [0] * 6)
    assert most.verdict(0.25, narrow(5 / 6)) == "refuted"  # It is rounded up, to 0.8335.
    assert certgsvd.lipschitz(mlp([1.0001 * torch.eye(2)]), effort="fast").verdict(narrow(1.0)) == "refuted"


def test_complex_samples_are_refused():
    with pytest.raises(InputError, match="complex"):
        fast(mlp([torch.eye(2)]), np.array([[1 + 1j, 0]]))
