"""How much a radius, and a gate's requirement, are split."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import certgsvd
from certgsvd import InputError, testing
from certgsvd.options import Effort
from certgsvd.search.radii.search import ROUNDS
from tests.nets import mlp

OPTIONS = {"norm": "inf", "arithmetic": "real"}


@pytest.fixture(scope="module")
def case():
    """A deep net of two inputs, a sample, and the distance to another class on a fine grid."""
    generator = torch.Generator().manual_seed(3)
    widths = 2, 12, 12, 12, 12, 2
    weights = [torch.randn(b, a, generator=generator) / a**0.5 for a, b in pairwise(widths)]
    network = mlp(weights, [0.1 * torch.randn(len(weight), generator=generator) for weight in weights])
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, 401, dtype=torch.float64)] * 2)
    classes = network(grid).argmax(1)
    inner = (grid.abs().amax(1) < 2).nonzero()[::400, 0].tolist()
    distances = [torch.cdist(grid[[at]], grid[classes != classes[at]], torch.inf).min() for at in inner]
    at = int(torch.stack(distances).argmax())
    return network, grid[[inner[at]]], classes[[inner[at]]], float(distances[at])


@pytest.fixture
def little_work(monkeypatch):
    monkeypatch.setitem(ROUNDS, Effort.BALANCED, replace(ROUNDS[Effort.BALANCED], splitting_work=1e7))


def test_splitting_closes_the_bracket_that_crown_leaves(case):
    network, x, y, distance = case
    plain, split = (certgsvd.radius(network, x, y, splitting=more, **OPTIONS) for more in (0, 3))
    assert plain.radius < 0.9 * distance and 0.95 * distance < split.radius < distance
    assert split.method == ["branch-and-bound"]
    certgsvd.verify(split.certificate(), network)


def test_a_timeout_lifts_the_limit_on_work(case, little_work):
    network, x, y, distance = case
    options = {"eps": 0.9 * distance, "eps_only": True, **OPTIONS}
    assert certgsvd.radius(network, x, y, **options).verdict(options["eps"], 1) == "not proved"
    assert certgsvd.radius(network, x, y, timeout=600, **options).verdict(options["eps"], 1) == "proved"


def test_a_gate_splits_until_its_requirement_is_decided(case, little_work):
    network, x, y, distance = case
    decision = testing.assert_certified(network, x, y, eps=0.9 * distance, effort="balanced", **OPTIONS)
    assert decision.evidence.method == ["branch-and-bound"]


@pytest.mark.parametrize(
    "options", [{"splitting": -1}, {"splitting": float("nan")}, {"splitting": "1"}, {"timeout": 0}]
)
def test_bad_amounts_are_refused(case, options):
    with pytest.raises(InputError, match=r"(splitting|timeout) must be"):
        certgsvd.radius(*case[:3], **options)
