"""Whatever the evidence says, the checking pass gives a true bound or a ProofFailure."""

import contextlib
import itertools
import math

import pytest
import torch

from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.gsvd import check_ellipsoid, check_gains
from certgsvd.core.lipschitz.chains import MOST_ENTRIES
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.rigor.norms import largest_eigenvalue
from certgsvd.core.rigor.scalar import ONE
from certgsvd.frontends import layers
from certgsvd.search.ellipsoids.planner import BUDGETS
from tests.crown.passes import ranges_on
from tests.lipschitz.ellipsoid_helpers import assert_holds, climbed, slopes_in, whole
from tests.nets import build, mlp, random_layers
from tests.random_graphs import random_convnet, random_graph


def one_entry(value):
    return lambda good: good.flatten().index_fill(0, torch.tensor(0), value).view_as(good)


DAMAGE = {
    "NaN": one_entry(math.nan),
    "infinite": one_entry(math.inf),
    "negative": one_entry(-1.0),
    "zero": one_entry(0.0),
    "subnormal": one_entry(5e-324),
    "too small": lambda good: good / 1e3,
    "another shape": lambda good: good[None],
    "float32": lambda good: good.float(),
    "a list": lambda good: good.tolist(),
    "missing": None,
}


def convnet(length):
    def body(builder, x):
        for depth in range(3):
            x, weight = builder.activation(x, "relu") if depth else x, torch.randn(2, 2, 3)
            x = layers.conv(builder, x, weight, None, stride=[1], dilation=[1], margins=[(1, 1)], groups=1)
        return x

    return build((1, 2, length), body).graph


@pytest.fixture(scope="module", params=["factor", "full", "frequency"])
def accepted(request):
    torch.manual_seed(0)
    inputs = {"factor": 2, "full": 6}.get(request.param)
    graph = mlp(*random_layers(inputs, 4, 4, 2)).graph if inputs else convnet(6)
    section = whole(graph, 0 if inputs else graph.output.index)
    return graph, Evidence((section,), climbed(relax(graph, section, {}))[1])


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_multipliers_are_refused(accepted, damage):
    graph, evidence = accepted
    assert check(graph, {}, evidence).upper.value > 0
    for key, good in evidence.multipliers.items():
        others = {name: value for name, value in evidence.multipliers.items() if name != key}
        damaged = others | {key: DAMAGE[damage](good)} if DAMAGE[damage] else others
        with pytest.raises(ProofFailure, match="at layer"):
            check(graph, {}, Evidence(evidence.sections, damaged))


@pytest.mark.parametrize(
    "sections",
    [
        [(0, 0, 0)],
        [(0, 0, 9)],
        [(-1, -1, 3)],
        [(3, 3, 1)],
        [(0, 3, 1)],
        [(0, 0, 3), (1, 1, 3)],
        [(0, 0, 1), (0, 0, 1)],
        [(0, 3, 3)],
        [(0.0, 0.0, 1.0)],
        [(0, None, 1)],
    ],
    ids=str,
)
def test_bad_sections_are_refused(sections):
    evidence = Evidence(tuple(Section(*ends) for ends in sections), {"2": torch.full((4,), 1e3).double()})
    with pytest.raises(ProofFailure, match=r"cuts|frequency form"):
        check(mlp(*random_layers(3, 4, 2)).graph, {}, evidence)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", [random_graph, lambda seed: random_convnet(seed)[0]], ids=["any", "conv"])
def test_every_section_is_refused_or_sound(make, seed):
    network = make(seed)
    graph, slopes, sound = network.graph, slopes_in(network, EVERYWHERE, 4), 0
    ranges = ranges_on(graph, EVERYWHERE)
    triples = list(itertools.combinations_with_replacement(range(len(graph.nodes)), 3))
    cuts = [ends for ends in triples if set(ends) <= set(graph.cuts) and ends[0] < ends[2]]
    for ends in [(0, 0, graph.output.index), *cuts[:: len(cuts) // 12 + 1], *triples[:: len(triples) // 3]]:
        multipliers = {}
        with contextlib.suppress(ProofFailure):
            if ends in cuts:
                multipliers = climbed(relax(graph, Section(*ends), ranges))[1]
            assert_holds(check(graph, ranges, Evidence((Section(*ends),), multipliers)).ellipsoid, *slopes)
            sound += 1
    assert sound


@pytest.mark.parametrize("largest", [1e100, 1e300, 1.7e308])
def test_huge_multipliers_give_a_larger_bound_or_a_refusal(accepted, largest):
    graph, evidence = accepted
    *_, key = evidence.multipliers
    huge = evidence.multipliers | {key: torch.full_like(evidence.multipliers[key], largest)}
    try:
        assert check(graph, {}, Evidence(evidence.sections, huge)).upper.log10 > 40
    except ProofFailure:
        assert largest > 1e300


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_eigenvalues_of_large_blocks_at_the_ends_of_the_range(scale):
    blocks = torch.linspace(0.5, 1, 200, dtype=torch.float64).diag()[None].cdouble() * scale
    assert scale <= largest_eigenvalue([blocks]) <= scale * 1.000001


def test_a_section_too_large_for_memory_is_refused_at_once():
    graph = build((10**6,), lambda b, x: b.activation(x, "relu")).graph
    with pytest.raises(ProofFailure, match="too large"):
        check(graph, {}, Evidence((whole(graph),)))


def test_the_checking_pass_accepts_all_that_the_planner_may_choose():
    assert max(budget.check.entries for budget in BUDGETS.values()) <= MOST_ENTRIES


@pytest.mark.parametrize("slack", [-3.0, 0.0, 1.0, 2.0, math.nan])
def test_factors_with_a_slack_outside_the_unit_interval_are_refused(slack):
    U, sigma = torch.eye(2, dtype=torch.float64), torch.full((2,), 1e3, dtype=torch.float64)
    with pytest.raises(ProofFailure, match="slack"):
        check_ellipsoid(OutputEllipsoid(2, ONE), U, sigma, slack)
    with pytest.raises(ProofFailure, match="slack"):
        check_gains(torch.ones(2, dtype=torch.float64), U, sigma, slack)
