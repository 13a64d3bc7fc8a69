"""Which routes a run keeps, and what it does without the attack."""

import math

import pytest
import torch

import certgsvd
from certgsvd.analyses.radius import analysis
from certgsvd.core.radii.routes import ANCHORED, CROWN, FORM, OPTIMISED
from certgsvd.reporting import documents
from certgsvd.runs import job, pilot
from certgsvd.search.radii import prospects
from tests.nets import mlp, random_layers
from tests.random_graphs import randn


def orthogonal_net():
    """Its constant is small for its margins, as after training for L2."""
    weights = [torch.linalg.qr(randn(48, 48)).Q[:rows] for rows in (48, 48, 3)]
    return mlp(weights, [torch.zeros(48), torch.zeros(48), torch.tensor([2.0, 0, 0])])


def mostly_dead_net():
    """Steep neurons that are off near the samples spoil the global constant alone."""
    weights, biases = random_layers(4, 12, 3)
    weights[0][6:] *= 30
    biases[0][6:] = -300
    return mlp(weights, biases)


def routes_kept(network, x, monkeypatch, **options):
    kept = []

    def noted(*arguments):
        kept.append(pilot.with_routes(*arguments))
        return kept[0]

    monkeypatch.setattr(analysis, "with_routes", noted)
    return certgsvd.radius(network, x, **options), set(kept[0].routes)


def test_costly_routes_are_skipped_where_the_form_meets_the_attack(monkeypatch):
    found, routes = routes_kept(orthogonal_net(), randn(4, 48) / 4, monkeypatch)
    assert FORM in routes and not routes & {OPTIMISED, ANCHORED}
    assert set(found.method) == {FORM} and (found.radius > 0.7 * found.attack_radius).all()


def test_local_routes_are_kept_where_the_global_constant_is_loose(monkeypatch):
    found, routes = routes_kept(mostly_dead_net(), randn(3, 4) / 4, monkeypatch)
    assert routes >= {CROWN, OPTIMISED, ANCHORED}
    assert (found.radius > 0.7 * found.attack_radius).all()


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_costly_crown_is_kept_only_if_a_trial_comes_near(effort, monkeypatch):
    monkeypatch.setattr(prospects, "refinement_cost", lambda graph: math.inf)
    options = {"effort": effort, "attack": False, "eps": 1e-9, "eps_only": True}
    network, x = mostly_dead_net(), randn(3, 4) / 4
    assert CROWN in routes_kept(network, x, monkeypatch, **options)[1]
    monkeypatch.setattr(prospects, "estimated_margins", lambda _, specs, slopes: specs.sum(2) - 1e6)
    assert CROWN not in routes_kept(network, x, monkeypatch, **options)[1]


def test_one_tied_sample_does_not_keep_a_costly_crown(monkeypatch):
    monkeypatch.setattr(prospects, "refinement_cost", lambda graph: math.inf)
    x = torch.cat([torch.zeros(1, 4).double(), randn(2, 4)])
    found, routes = routes_kept(mlp([randn(2, 4)]), x, monkeypatch, effort="fast", attack=False)
    assert CROWN not in routes and found.radius[0] == 0 and found.radius[1:].all()


def test_a_long_run_keeps_the_routes_that_won_on_its_first_samples(monkeypatch):
    monkeypatch.setattr(pilot, "MANY", 3)
    found, routes = routes_kept(mostly_dead_net(), randn(3, 4) / 4, monkeypatch)
    assert FORM not in routes and routes >= set(found.method) and found.radius.all()


@pytest.mark.parametrize("options", [{}, {"eps": 5.0, "eps_only": True}])
def test_without_the_attack_nothing_is_said_to_be_unbroken(options, monkeypatch, tmp_path):
    monkeypatch.setattr(job, "attack", None)
    network = orthogonal_net()
    found = certgsvd.radius(network, randn(2, 48) / 4, attack=False, **options)
    assert found.radius.all() and (found.attack_radius == math.inf).all()
    assert documents.of_radii(found).get("unbroken_share") is None
    found.save(tmp_path / "c")
    assert certgsvd.verify(tmp_path / "c", network).document.notes == [analysis.NO_ATTACK]
