"""Radii within which no output moves by more than a tolerance."""

import json
import math
from fractions import Fraction

import pytest
import torch

import certgsvd
from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.counterexamples import distances_to
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, CROWN, FORM, OPTIMISED
from certgsvd.runs.journal import Journal
from tests.forgeries import with_field, write_forgery
from tests.linear_programs import regression_radius
from tests.nets import build, mlp, random_layers
from tests.radii.single_routes import best_radii, query_of
from tests.random_graphs import randn

# Near X, the outputs are 3·x₀ + 4·x₁ + 100 and x₀ − 50.
LINEAR = mlp(
    [torch.eye(2).double(), torch.tensor([[3.0, 4.0], [1.0, 0.0]]).double()],
    [torch.zeros(2).double(), torch.tensor([100.0, -50.0]).double()],
)
X = torch.tensor([[2.0, 3.0], [5.0, 1.5]]).double()


def radius(network=LINEAR, x=X, tolerance=0.5, effort="fast", **options):
    return certgsvd.radius(network, x, task="regression", tolerance=tolerance, effort=effort, **options)


def regressor(network, tolerance, arithmetic="real"):
    rule = DecisionRule(task="regression", threshold=None, tolerance=tolerance)
    return Classifier.of(network.graph, rule, arithmetic)


@pytest.mark.parametrize("route", [CONSTANTS, FORM, CROWN, OPTIMISED, ANCHORED])
def test_each_route_comes_close_to_a_linear_model_s_radius(route):
    query = Query(regressor(LINEAR, 0.5), 2, EVERYWHERE, query_of(LINEAR, 2, method="ellipsoid").constants)
    radii = best_radii(query, route, X, LINEAR(X), 0.15, steps=6)
    assert (radii > (0.05 if route == ANCHORED else 0.09)).all() and (radii < 0.1).all()


@pytest.mark.parametrize(("norm", "exact"), [(2, 0.5 / 5), ("inf", 0.5 / 7)])
def test_the_bracket_closes_on_a_linear_model(norm, exact):
    found = radius(norm=norm)
    assert (found.radius > 0.99 * exact).all() and (found.radius < exact).all()
    assert (found.attack_radius > exact).all() and (found.attack_radius < 1.01 * exact).all()
    assert torch.equal(found.label, LINEAR(X)) and found.correct.all()


@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_may_neither_rise_nor_fall(sign):
    network = mlp([torch.ones(1, 1).double(), sign * torch.ones(1, 1).double()])
    found = radius(network, -torch.ones(1, 1), norm="inf")
    assert 1.48 < found.radius < 1.5 < found.attack_radius < 1.52


def test_the_bracket_holds_the_radius_of_the_activation_patterns():
    layers, x = random_layers(2, 4, 2), randn(2, 2)
    found = radius(mlp(*layers), x, 0.3, "balanced", norm="inf", arithmetic="real")
    for row in range(2):
        exact = regression_radius(*layers, x[row].numpy(), found.label[row].numpy(), 0.3)
        assert 0.85 * exact < found.radius[row] < exact < found.attack_radius[row] < 1.02 * exact


def test_a_trailing_softmax_is_part_of_the_outputs():
    found = radius(build((2,), lambda b, x: b.softmax(x, 0)), torch.zeros(1, 2), 0.1, norm="inf")
    assert 0.15 < found.radius < math.log(0.6 / 0.4) / 2 < found.attack_radius < 0.21


def test_the_attack_finds_the_steepest_of_many_outputs():
    weight = torch.ones(300, 2).double()
    weight[217] = -10
    found = radius(mlp([weight]), X[:1], 1.0, norm="inf")
    assert 0.0495 < found.radius < 0.05 < found.attack_radius < 0.0505


def test_rounding_can_use_up_the_tolerance():
    assert not radius(tolerance=1e-6).radius.any()
    assert (radius(tolerance=1e-6, arithmetic="real").radius > 1.9e-7).all()


def test_the_least_margins_cover_every_reference_that_verifies():
    labels, tolerance = randn(1024, 2) * 10 ** (4 * randn(1024, 1)), 0.3
    rule = regressor(LINEAR, tolerance)
    ends, doubts = torch.cat([labels, -labels], 1), rule._doubt(labels).repeat(1, 2)
    for row in zip(*(t.flatten().tolist() for t in (rule.least_margins(labels), ends, doubts)), strict=True):
        least, end, doubt = map(Fraction, row)
        assert least >= end + doubt - Fraction(tolerance)
    assert rule.may_predict(labels + doubts[:, :2] / 4, labels).all()
    assert not rule.may_predict(labels + doubts[:, :2] * torch.tensor([0, 1]), labels).any()


def test_a_counterexample_must_pass_the_tolerance():
    points = X + torch.tensor([[0, 0.1249], [0, 0.1251]])
    distances = distances_to(regressor(LINEAR, 0.5), X, LINEAR(X), points, 2, EVERYWHERE)
    assert distances.isfinite().tolist() == [False, True]


def test_the_certificate_verifies_and_no_forgery_does(tmp_path):
    certificate = radius().certificate()
    fields, tensors = json.loads(certificate.document.model_dump_json()), dict(certificate.tensors)
    certgsvd.verify(write_forgery(tmp_path / "true.cert", fields, tensors), LINEAR)

    def with_outputs(outputs):
        changed = with_field(fields, ("claim", "samples", 0, "label"), outputs)
        return with_field(changed, ("claim", "samples", 0, "predicted"), outputs)

    forgeries = [
        ("larger radius", with_field(fields, ("claim", "rule", "tolerance"), 0.49)),
        ("no counterexample", with_field(fields, ("claim", "rule", "tolerance"), 0.51)),
        ("go together", with_field(fields, ("claim", "rule", "tolerance"), None)),
        ("go together", with_field(fields, ("claim", "rule", "threshold"), 1.0)),
        ("go together", with_field(fields, ("claim", "rule", "task"), "classify")),
        ("takes no labels", with_field(fields, ("claim", "labelled"), True)),
        ("not predicted", with_outputs([118.0, -48.1])),
        ("model lacks", with_outputs([118.0])),
        ("model lacks", with_outputs([1, 0])),
    ]
    for reason, forged in forgeries:
        with pytest.raises(certgsvd.InvalidCertificate, match=reason):
            certgsvd.verify(write_forgery(tmp_path / "forged.cert", forged, tensors), LINEAR)


def test_a_journal_resumes_only_with_the_same_tolerance(tmp_path):
    first, journal = radius(journal=tmp_path), Journal(tmp_path)
    again = radius(journal=journal)
    assert journal.resumed == 2 and torch.equal(again.label, first.label)
    radius(journal=journal, tolerance=0.4)
    assert journal.resumed == 0


def test_the_report_states_the_tolerance(tmp_path):
    certgsvd.report(radius(), tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text().replace("\\", "")
    assert "no output may move by more than 0.5" in text and "118, -48" in text and "Accuracy" not in text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tolerance": None}, "needs --tolerance"),
        *(({"tolerance": bad}, "positive number") for bad in (0, -1, math.nan, math.inf)),
        *(({"tolerance": bad}, "must be a number") for bad in (True, "1")),
        ({"threshold": 0}, "drop --threshold"),
        ({"y": [0, 1]}, "give no labels"),
        ({"task": None}, "add --task regression"),
        ({"x": 5e307 * torch.ones(1, 2).double()}, "not finite"),
    ],
)
def test_an_unclear_question_is_refused(options, reason):
    with pytest.raises(certgsvd.InputError, match=reason):
        certgsvd.radius(LINEAR, **{"x": X, "task": "regression", "tolerance": 1} | options)
