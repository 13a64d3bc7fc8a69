import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch

import certgsvd
from certgsvd import Domain, InputError
from certgsvd.blackbox import detector
from certgsvd.blackbox.detector import Roc
from tests.decomposition.test_estimation import Spy
from tests.nets import mlp, random_layers


def exact_distances(weight, x):
    """For a linear classifier, the distance to the nearest other class."""
    scores = x @ weight.T
    gaps = (scores.amax(1, keepdim=True) - scores) / (weight[scores.argmax(1), None] - weight).norm(dim=2)
    return gaps.nan_to_num(math.inf).amin(1)


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize("squash", [lambda z: z, lambda z: z.softmax(1)])
def test_a_linear_classifier_loses_its_class_at_the_exact_distance(guided, squash):
    weight, x = torch.randn(5, 30).double(), torch.randn(8, 30).double()
    attacks = certgsvd.guided_attack(lambda x: squash(x @ weight.T), x, guided=guided)
    ratio = attacks.distance / exact_distances(weight, x)
    assert (ratio >= 1).all() and (ratio < 1.02).all()
    assert torch.equal((attacks.counterexamples @ weight.T).argmax(1), attacks.new_class)


def test_in_a_box_it_matches_a_solver():
    normal, x = np.random.default_rng(0).normal(size=12), np.array([0.0, 1, 0.1] * 4)
    level = normal @ x + 1
    nearest = scipy.optimize.minimize(
        lambda z: ((z - x) ** 2).sum(),
        x,
        bounds=[(0, 1)] * 12,
        constraints={"type": "ineq", "fun": lambda z: normal @ z - level},
    )
    attacks = certgsvd.guided_attack(lambda z: z @ normal - level, x[None], domain=Domain(0, 1), threshold=0)
    assert float(attacks.distance) == pytest.approx(nearest.fun**0.5, rel=0.02)


def test_guidance_saves_most_queries_where_the_rank_is_low():
    network, x = mlp(*random_layers(600, 6, 4)), 3 * torch.randn(24, 600)
    guided, unguided = (certgsvd.guided_attack(network, x, guided=choice) for choice in (True, False))
    assert guided.success_rate == 1 and guided.row_space.rank <= 6
    assert guided.mean_queries < unguided.mean_queries / 3
    assert guided.median_distance < 1.1 * unguided.median_distance
    assert (network(guided.counterexamples).argmax(1) != guided.label).all()


@pytest.mark.parametrize("budget", [50, 90, 400])
def test_every_query_is_counted_in_the_box_and_without_gradients(budget):
    network = mlp(*random_layers(60, 20, 4))

    def function(x):
        assert not x.requires_grad and x.dtype == torch.float32
        return network(30 * x)

    spy, x = Spy(function), (0.3 * torch.randn(10, 60)).clamp(-0.099, 0.299)
    attacks = certgsvd.guided_attack(spy, x, queries=budget, domain=Domain(-0.1, 0.3))
    asked = torch.cat(spy.batches).double()
    assert len(asked) == attacks.queries.sum() and attacks.queries.max() <= budget
    assert asked.min() >= -0.1 and asked.max() <= 0.3
    assert len(attacks.found) >= 5
    assert (function(attacks.counterexamples).argmax(1) != attacks.label)[attacks.found].all()


def test_a_model_that_rounds_its_input_is_still_attacked():
    weight, x = torch.randn(3, 40), torch.randn(8, 40)
    attacks = certgsvd.guided_attack(lambda x: (8 * x).round() @ weight.T, x)
    assert attacks.median_distance < 1.25 * exact_distances(weight, x).quantile(0.5)


def test_failures_and_misclassified_samples_are_no_successes(tmp_path):
    def stubborn(x):
        return torch.stack([x[:, 0].tanh() + 2, x[:, 1].sqrt().tanh() - 2], 1)

    attacks = certgsvd.guided_attack(stubborn, torch.rand(2, 3), [0, 1])
    assert attacks.status == ["unknown", "misclassified"]
    assert attacks.distance.tolist() == [math.inf, 0] and attacks.success_rate == 0
    attacks.save_counterexamples(tmp_path / "none.npz")
    assert np.load(tmp_path / "none.npz")["x"].shape == (0, 3)


def test_one_output_between_0_and_1_needs_a_threshold():
    def probability(x):
        return x.sum(1).sigmoid()

    with pytest.raises(InputError, match=r"--threshold 0\.5"):
        certgsvd.guided_attack(probability, torch.ones(1, 4))
    attacks = certgsvd.guided_attack(probability, torch.ones(1, 4), threshold=0.5)
    assert 2 <= float(attacks.distance) < 2.04


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": 3}, "at least 50"),
        ({"domain": Domain(2, 3)}, "lies outside"),
        ({"domain": Domain(center=torch.zeros(3), within=9)}, "not a ball"),
        ({"y": [0, 7], "task": "classify"}, "label 7"),
        ({"threshold": 0.5}, "one output"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        certgsvd.guided_attack(torch.sin, torch.rand(2, 3), **options)


def test_auc_is_the_mann_whitney_statistic_with_ties():
    clean, perturbed = torch.randint(6, (40,)).double(), torch.randint(2, 8, (25,)).double()
    expected = scipy.stats.mannwhitneyu(perturbed, clean).statistic / (40 * 25)
    assert Roc(clean, perturbed).auc == pytest.approx(expected)


def test_the_detector_flags_inputs_that_leave_the_clean_directions():
    x = torch.cat([torch.randn(40, 1), 0.01 * torch.randn(40, 2)], 1)
    moved = x + torch.tensor([0.0, 0.5, 0.0])
    assert certgsvd.detection(lambda x: x[:, :2], x, moved, range(40)).lift.auc > 0.9


def test_no_detector_knows_the_original_that_it_scores_even_as_a_copy(monkeypatch):
    scored = []

    class Watched(detector.Detector):
        def __init__(self, svd, clean):
            super().__init__(svd, clean)
            self.known = clean

        def score(self, x):
            scored.append(torch.cdist(x, self.known).amin(1))
            return super().score(x)

    monkeypatch.setattr(detector, "Detector", Watched)
    x = torch.randn(15, 6).repeat(2, 1)
    certgsvd.detection(torch.sin, x, x + 1e-3, range(30))
    assert len(torch.cat(scored)) == 60 and torch.cat(scored).min() > 0.1
