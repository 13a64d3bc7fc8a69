"""Whole searches against exact constants, and the check of their trees."""

import json
import math
from dataclasses import replace
from fractions import Fraction
from unittest import mock

import pytest
import torch

import certgsvd
from certgsvd.analyses.lipschitz.analysis import STOPPED_EARLY
from certgsvd.core.crown.refinement import stored
from certgsvd.core.errors import ProofFailure
from certgsvd.core.jacobians.check import Measure, check_jacobian
from certgsvd.core.trees.subproblems import Duals
from certgsvd.core.trees.tree import BELOW, REST
from certgsvd.search.jacobians import budget, norms
from certgsvd.search.witness import pairs
from tests.campaign import exact
from tests.jacobians.test_bounds import jacobians_at, largest
from tests.nets import build, mlp, random_layers

BOX = certgsvd.Domain(-1, 1)


@pytest.fixture(autouse=True)
def short_ascent(monkeypatch):
    """So the pieces must supply the witness."""
    monkeypatch.setattr(pairs, "ROUNDS", (pairs.Round(1e6, 1, 1, 1),) * 3)


def planar(kind="relu"):
    network = mlp(*random_layers(2, 7, 7, 3), kind)
    return network, jacobians_at(network, torch.cartesian_prod(*[torch.linspace(-1, 1, 121).double()] * 2))


@pytest.mark.parametrize(("kind", "norm"), [("relu", 1), ("relu", 2), ("relu", math.inf), ("tanh", 2)])
def test_the_bracket_closes_on_the_steepest_of_a_fine_grid(kind, norm):
    network, matrices = planar(kind)
    found, truth = certgsvd.lipschitz(network, domain=BOX, norm=norm, gap=1e-3), largest(matrices, norm)
    assert truth <= found.upper <= 1.001 * found.lower and found.leaves > 1 and not found.notes
    rise, run = (ends.diff(dim=0).norm(norm) for ends in (network(found.witness.pair), found.witness.pair))
    assert rise / run == pytest.approx(found.lower, rel=1e-5) and found.lower < 1.001 * truth
    certgsvd.verify(found.certificate(), network)


def test_derivatives_close_on_those_of_a_fine_grid():
    network, matrices = planar("sigmoid")
    found = certgsvd.jacobian(network, domain=BOX)
    for sign, proved, attained in ((1, found.high, found.attained_high), (-1, found.low, found.attained_low)):
        truth = (sign * matrices).amax(0)
        assert (truth <= sign * proved).all() and (sign * attained <= truth + 1e-5).all()
        assert (sign * (proved - attained) <= 0.0101 * matrices.abs().amax((0, 2))[:, None]).all()
    pair = found.witness(2, 1, highest=False)
    slope = network(pair).diff(dim=0)[0, 2] / pair.diff(dim=0)[0, 1]
    assert pair[0, 1] < pair[1, 1] and slope == pytest.approx(float(found.attained_low[2, 1]), abs=1e-6)


def test_a_quotient_s_pieces_shrink_along_every_input():
    network = certgsvd.trace(torch.nn.RMSNorm(2, 1e-9, elementwise_affine=False), torch.ones(1, 2))
    found = certgsvd.jacobian(network, domain=certgsvd.Domain(1, 2), gap=0.05)
    assert not found.notes and found.leaves < 2000
    assert 4 * 2**0.5 / 5**1.5 <= found.high[0, 0] < 0.6


def gated():
    """The second layer's two neurons are never on together, so the constant is 2 and not 3."""
    weights = [[[1.0]], [[1.0], [-1.0]], [[2.0, -1.0]]]
    biases = [torch.tensor(bias).double() for bias in ([0.0], [-2.0, 1.0], [0.0])]
    return mlp([torch.tensor(weight).double() for weight in weights], biases)


def test_on_all_inputs_an_impossible_pattern_is_ruled_out():
    found = certgsvd.lipschitz(gated(), gap=1e-4)
    assert 2 * (1 - 1e-4) <= found.lower <= 2 <= found.upper <= 2.0002
    certgsvd.verify(found.certificate(), gated())


def test_a_limit_ends_the_search_once_it_is_decided():
    network, matrices = planar()
    truth, whole = float(largest(matrices, 2)), certgsvd.lipschitz(network, domain=BOX, gap=0.001)
    easy, tight, false = (certgsvd.lipschitz(network, domain=BOX, limit=truth * s) for s in (9, 1.0001, 0.9))
    assert easy.leaves == 0 < whole.leaves and easy.notes == (STOPPED_EARLY,)
    assert (tight.verdict(1.0001 * truth), false.verdict(0.9 * truth)) == ("proved", "refuted")


def test_a_model_that_splitting_cannot_help_is_not_split():
    wide = mlp(*random_layers(40, 40, 40, 2))
    with mock.patch.object(norms, "Splitting", side_effect=AssertionError):
        for domain in (BOX, certgsvd.Domain()):
            assert certgsvd.lipschitz(wide, domain=domain, effort="fast").leaves == 0
            measure = norms.worth_splitting(
                wide.graph, domain.fitted((40,)), {}, 2, budget.Budget("balanced", None, False)
            )
            assert measure is None


def test_slow_progress_ends_a_search_unless_it_is_patient():
    def ends_at(width, patient=False, known=math.inf):
        own = budget.Budget("balanced", None, patient)
        shares = (2.0**power for power in range(-9, 1))
        return next(s for s in shares if own.ending(s * own.limits.work, width(s), known))

    assert ends_at(lambda share: 3.0) == 1 / 64 and ends_at(lambda share: 3.0, patient=True) == 1
    assert ends_at(lambda share: share**-0.5) == 1 > 8 * ends_at(lambda share: 20 - math.log(share), known=1)


def test_a_timeout_says_that_it_ran_out_and_keeps_what_is_proved():
    network, matrices = planar("tanh")
    found = certgsvd.lipschitz(network, domain=BOX, norm=1, gap=0, timeout=1e-3, effort="fast")
    assert largest(matrices, 1) <= found.upper and "time ran out" in found.notes[0]


@pytest.mark.parametrize(
    "options",
    [{"norm": 3}, {"norm": True}, {"gap": -1}, {"limit": math.nan}, {"gap": 0.1, "method": "blocks"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(certgsvd.InputError):
        certgsvd.lipschitz(gated(), **options)


@pytest.mark.parametrize("norm", [1, "inf"])
def test_a_witness_is_no_steeper_than_its_exact_slope(norm):
    weight = torch.rand(5, 5).double()
    found = certgsvd.lipschitz(mlp([weight]), norm=norm, effort="fast")
    truth = exact.fractions(weight).sum(0 if norm == 1 else 1).max()
    assert truth * (1 - Fraction(1, 10**9)) < found.lower <= truth <= found.upper < truth * 1.000001


def test_pinned_inputs_have_no_column():
    network = mlp([torch.tensor([[1.0, 100.0]]).double()])
    domain = certgsvd.Domain([-5, 0.1], [5, math.nextafter(0.1, 1)], pinned=[False, True])
    found = certgsvd.jacobian(network, domain=domain)
    assert found.low[0].tolist() == pytest.approx([1, -math.inf], rel=1e-5) and found.high[0, 1] == math.inf
    assert certgsvd.lipschitz(network, domain=domain, norm="inf").upper < 1.001
    with pytest.raises(certgsvd.InputError, match="pins input 1"):
        found.verdict(1)


def tree_of(nodes, **more):
    parent, kind, entry, value = zip(*nodes, strict=True)
    tree = {"parent": parent, "entry": entry, "region": [0], "transposed": [0], "segments": [0]}
    tree = {key: torch.tensor(part).int() for key, part in tree.items()}
    return tree | {"kind": torch.tensor(kind).byte(), "value": torch.tensor(value).double()} | more


def test_a_node_without_a_rest_is_bounded_whole():
    network = build((1,), lambda b, x: b.activation(x, "relu"))
    assert check_jacobian(network.graph, BOX, 2.0, tree_of([(0, REST, 0, 0.0), (1, BELOW, 1, -0.5)])) >= 1
    with pytest.raises(ProofFailure, match="gap"):
        check_jacobian(network.graph, BOX, 2.0, tree_of([(0, BELOW, 1, -0.5)]))


def test_no_multipliers_close_a_piece_of_all_inputs_that_is_not_empty():
    """Entry 0 is the input, entry 1 the first neuron, and 2 and 3 the others."""
    measure = Measure(gated().graph, certgsvd.Domain(), 2.0, False)
    roots = measure.roots(torch.zeros(1).long(), stored(measure.graph, None, 1, None))
    multipliers = torch.cartesian_prod(*[torch.tensor([-1.0, -0.9, 0, 1]).double()] * 4)
    whole = roots.whole()[torch.zeros(len(multipliers)).long()]

    def best(low):
        parts = replace(whole, low=torch.tensor(low).double().expand_as(whole.low))
        return roots.bound(parts, roots.state, Duals(torch.zeros(1), {}, multipliers))[0].max()

    assert best([1, 0, 0, -math.inf]) <= 0 and best([1, 0, -1.5, 0.4]) <= 0 < best([1, 0, 0, 0])


@pytest.mark.parametrize(
    "damage",
    [
        {"segments": torch.tensor([4]).int()},
        {"segments": torch.tensor([257]).int()},
        {"based": torch.tensor([2]).int(), "bases": torch.ones(1, 1, 1)},
        {"based": torch.tensor([1]).int(), "bases": torch.ones(1, 2, 2)},
        {"other": torch.ones(1)},
    ],
)
def test_a_damaged_tree_is_refused(damage):
    with pytest.raises(ProofFailure):
        check_jacobian(gated().graph, certgsvd.Domain(), 2.0, tree_of([(0, REST, 0, 0.0)]) | damage)


def test_a_pole_is_refused_even_where_the_output_is_bounded():
    network = build((1,), lambda b, x: b.activation(b.activation(x, "reciprocal"), "tanh"))
    with pytest.raises(certgsvd.UnsupportedModel):
        check_jacobian(network.graph, BOX, None, tree_of([(0, REST, 0, 0.0)]))


@pytest.mark.parametrize(("name", "norm"), [("sd_15_10", "1"), ("sd_30_30_30", "inf"), ("wine", "2")])
def test_published_constants_are_met(corpus, name, norm):
    case = json.loads((corpus / "exact" / "exact.json").read_text())[name]
    network, domain = certgsvd.load(corpus / "exact" / f"{name}.onnx"), certgsvd.Domain(*case["box"] or ())
    found, truth = certgsvd.lipschitz(network, domain=domain, norm=norm, gap=0.001), case["exact"][norm]
    assert 0.999 * truth <= found.lower <= 1.000001 * truth <= 1.000002 * found.upper <= 1.00101 * truth
