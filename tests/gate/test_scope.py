"""A verdict says what it is about, and holds neither for the domain's size nor for a baseline's weakness."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd import testing
from certgsvd.storage.certificates import write_certificate
from tests.gate.linear import HEAD, LABELS, SAMPLES, requiring
from tests.nets import mlp, random_layers
from tests.reporting.reports import edited

DOUBLING = mlp([2 * torch.eye(2)])
VNNLIB = "".join(f"(declare-const X_{i} Real)(assert (>= X_{i} -1))(assert (<= X_{i} 5))" for i in (0, 1))


@pytest.mark.parametrize(
    ("requirement", "status"),
    [
        ("min_radius = 1000", 2),
        ("min_radius = 0.0021", 2),
        ("min_certified = 1, eps = 1000", 2),
        ("min_mean_radius = 1000", 2),
        ("min_radius = 0.002", 0),
    ],
)
def test_no_radius_past_the_domain_can_be_required(gate, folder, requirement, status):
    np.save(folder / "center.npy", SAMPLES[0])
    found, (result,) = gate(requiring(requirement) + 'limit = 1\ncenter = "center.npy"\nwithin = 0.001')
    assert found == status and "a ball of radius 0.001" in result["message"]


@pytest.mark.parametrize(("norm", "diameter"), [("inf", 0.2), (2, 0.2828)])
def test_a_box_is_as_wide_as_its_norm_makes_it(norm, diameter):
    box = {"domain": certgsvd.Domain([0.7, 0.1], [0.9, 0.3]), "norm": norm}
    testing.assert_certified(DOUBLING, [[0.8, 0.2]], [0], eps=diameter, **box)
    with pytest.raises(certgsvd.InputError, match="across"):
        testing.assert_certified(DOUBLING, [[0.8, 0.2]], [0], eps=diameter * 1.001, **box)


def test_one_radius_past_the_domain_does_not_carry_the_mean():
    """The class is 0 on the whole box, which is 1 across, and three labels of four are 1."""
    data, box = ([[3.5, 0.5]] * 4, [0, 1, 1, 1]), {"domain": certgsvd.Domain([3, 0], [4, 1]), "norm": "inf"}
    testing.assert_mean_radius(DOUBLING, *data, at_least=0.25, **box)
    with pytest.raises(AssertionError, match=r"refuted.*up to the domain's diameter, 1\."):
        testing.assert_mean_radius(DOUBLING, *data, at_least=0.26, **box)


def test_every_format_gives_the_scope_and_the_assumptions(gate, run, folder, monkeypatch):
    (folder / "p.vnnlib").write_text(VNNLIB)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(folder / "page.md"))
    text = (
        requiring("min_radius = 0.1", "max_lipschitz = 1") + 'limit = 2\nvnnlib = "p.vnnlib"\noutput_name = 0'
    )
    _, results = gate(text + "\nmean = 0.25", "--junit", folder / "out.xml")
    assert [(r["domain"], r["arithmetic"], r["labelled"]) for r in results] == [
        ("the box [-1.0, 5.0]", "float32", True),
        ("the box [-1.0, 5.0]", None, None),
    ]
    cases = [case[0].text for case in ElementTree.parse(folder / "out.xml").iter("testcase")]
    page = (folder / "page.md").read_text(encoding="utf-8").replace("\\", "")
    assert results[0]["assumptions"]
    for said in (*cases, page, run("check", folder).stdout):
        parts = "the box [-1.0, 5.0]", "output constraints were ignored", "limit of 2", "mean [0.25]"
        assert all(part in said for part in (*parts, *results[0]["assumptions"])), said


def test_a_baseline_aimed_at_one_eps_serves_only_that(folder):
    path, data = folder / "aimed.cert", (SAMPLES, LABELS)
    for only in (False, True):
        certgsvd.radius(DOUBLING, *data, eps=0.1, eps_only=only, effort="fast").save(path)
        testing.assert_no_regression(DOUBLING, path, *data, eps=0.1)
        for other in ({}, {"eps": 0.05}, {"eps": 0.2}):
            with pytest.raises(certgsvd.InputError, match=r"made to decide eps 0\.1"):
                testing.assert_no_regression(DOUBLING, path, *data, **other)


def test_a_baseline_without_labels_serves_no_requirement_with_them(folder):
    path, x, y = folder / "bare.cert", SAMPLES[:3], LABELS[:3]
    certgsvd.radius(DOUBLING, x, effort="fast").save(path)
    testing.assert_no_regression(DOUBLING, path, x, ignore_labels=True)
    with pytest.raises(certgsvd.InputError, match="made without labels"):
        testing.assert_no_regression(DOUBLING, path, x, y)


def test_a_loose_certificate_of_the_gate_is_no_baseline(folder):
    network, x, path = mlp(*random_layers(3, 16, 16, 16, 3)), torch.randn(4, 3), folder / "own.cert"
    testing.assert_lipschitz(network, 1e9).evidence.save(path)
    with pytest.raises(certgsvd.InputError, match="certgsvd lipschitz -o"):
        testing.assert_no_regression(network, path)
    testing.assert_mean_radius(network, x, at_least=1e-9, ignore_labels=True).evidence.save(path)
    with pytest.raises(certgsvd.InputError, match="certgsvd radius -o"):
        testing.assert_no_regression(network, path, x, ignore_labels=True)


def test_a_baseline_that_records_no_rule_serves_a_plain_classifier(folder):
    path, network = folder / "old.cert", mlp([torch.tensor([[1.0, -1.0]])])
    data, unknown = (SAMPLES, 1 - LABELS), dict.fromkeys(("rule", "labelled", "eps_only"))
    write_certificate(path, edited(certgsvd.radius(network, *data, effort="fast").certificate(), unknown))
    testing.assert_no_regression(network, path, *data)
    with pytest.raises(certgsvd.InputError, match="another decision rule"):
        testing.assert_no_regression(network, path, *data, threshold=0.5)


def test_a_normalisation_is_the_same_however_it_is_spelt(gate, folder):
    network = certgsvd.load(folder / "net.onnx", mean=[0.5, 0.5], std=[1.0])
    certgsvd.lipschitz(network, effort="fast").save(folder / "bound.cert")
    assert gate(requiring('lipschitz_baseline = "bound.cert", tolerance = 0.01') + "mean = 0.5")[0] == 0


def test_no_certificate_of_an_earlier_run_passes_for_this_ones(gate, folder):
    evidence, other = folder / "evidence", requiring("max_lipschitz = 3", head=HEAD.replace("s.net", "s.b"))
    gate(requiring(*["max_lipschitz = 3"] * 3) + other, "--certificates", evidence)
    (evidence / "1-net-mine.cert").write_text("mine")
    _, (failed, _) = gate(requiring("max_lipschitz = nan", "max_lipschitz = 3"), "--certificates", evidence)
    assert "earlier run: 1-net-1.cert, 1-net-3.cert." in failed["notes"][0]
    assert len(list(evidence.iterdir())) == 5
    gate(other + requiring("max_lipschitz = 3"), "--certificates", evidence)
    assert {path.name for path in evidence.iterdir()} == {"1-b-1.cert", "2-net-1.cert", "1-net-mine.cert"}
