"""A short run of the campaign, and proof that its oracles notice a claim that is slightly false."""

import math
import re
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd.core.options import Arithmetic
from tests.campaign import radii, ranges, slopes, trees
from tests.campaign.__main__ import campaign, main
from tests.campaign.case import Case, Tally
from tests.campaign.draft import Draft
from tests.campaign.layers import pointwise, tensors
from tests.campaign.parts import Subject
from tests.campaign.spec import Spec
from tests.campaign.trial import run


def test_a_short_run_finds_nothing(capsys):
    status = main(["--graphs", "32", "--seed", "0"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert re.search(r" 32  import for onnxruntime\n +32  import for torch\n", output)


def test_every_part_finds_nothing():
    tally, _ = run(65, everything=True)
    assert tally.findings == []
    assert all(tally.counts["kind", kind] for kind in ("GSVD", "witness", "positive radius"))
    assert all(tally.counts["part", part] for part in ("lipschitz()", "gsvd()", "radius()"))


def test_a_seed_depends_on_nothing_before_it():
    def checks(global_seed):
        torch.manual_seed(global_seed)
        return {key: count for key, count in run(2)[0].counts.items() if key[0] != "seconds"}

    assert checks(0) == checks(1)


def slow_at_first(seed):
    time.sleep(0.2 * (seed == 0))
    found = [f"seed {seed}: planted"] if seed % 7 == 0 else []
    return Tally(Counter({("family", str(seed % 3)): 1}), found), list(found), 1.0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_output_does_not_depend_on_the_jobs(capsys):
    outputs = []
    for jobs in (1, 3):
        assert not campaign(range(60), jobs, slow_at_first)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "seed 49: planted\nthrough seed 49: 8 findings, 50 s\nseed 56: planted\n60 graphs" in outputs[1]


def hinge(offset=0.0):
    """relu(3x + 4y + offset) − offset − 5: its slope is 5, and its sign changes where 3x + 4y = 5."""
    d = Draft(np.random.default_rng(0), (2,), 17)
    hidden = pointwise.relu(d, tensors.linear(d, 0, [[3, 4]], [offset]))
    logits = tensors.linear(d, hidden, [[1]], [-offset - 5])
    return Case(0, Tally(), Spec("planar", (2,), d.steps, d.opset, "N", logits), d.rng)


def objectors(case):
    return {finding.split(", by ")[1].split(".")[0] for finding in case.tally.findings}


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (5.0, set()),
        (math.nextafter(5, 0), {"steepest secant of a dense Jacobian", "activation patterns"}),
    ],
)
def test_a_bound_one_ulp_too_small_is_noticed(limit, expected):
    case = hinge()
    slopes.hold(case, slopes.bounded("bound", limit))
    assert objectors(case) == expected


@pytest.mark.parametrize(("norm", "distance"), [(2, 9 / 5), (math.inf, 9 / 7)])
def test_a_radius_slightly_too_large_is_noticed(norm, distance):
    case = hinge()
    claim = radii.Claim("radius", torch.tensor([2.0, 2.0]).double(), 1, distance * (1 - 1e-12), norm)
    radii.hold(case, claim)
    assert objectors(case) == set()
    radii.hold(case, replace(claim, radius=distance * (1 + 1e-12)))
    assert objectors(case) == {"exact value at the ball's edge", "activation patterns"}


def test_a_range_slightly_too_narrow_is_noticed():
    case, attained = hinge(), torch.tensor([[1.0, 1.0]]).double()
    ranges.hold(case, [-5.0], [math.inf], attained)
    assert objectors(case) == set()
    ranges.hold(case, [math.nextafter(-5, 0)], [math.inf], attained)
    assert objectors(case) == {"activation patterns"}


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_a_radius_that_ignores_float32_is_noticed(runtime):
    case = hinge(offset=2.0**22)
    radii.hold(case, radii.Claim("radius", torch.tensor([2.0, 2.0]).double(), 1, 1.79, 2, (runtime,)))
    assert objectors(case) == {f"float32 in {runtime}"}


def test_a_proof_tree_that_ignores_float32_is_noticed(monkeypatch):
    def findings():
        case = hinge(offset=2.0**22)
        case.pick = lambda *options: options[0]  # float32, on a region of one point
        case.points = lambda count: torch.tensor([[0.3, 0.3]]).double()
        subject = Subject(case, certgsvd.trace(case.spec.module, torch.zeros(1, 2)), None)
        subject.runtimes = ("torch",)
        trees.planted(subject)
        return objectors(case)

    assert findings() == set()
    monkeypatch.setattr(trees, "Arithmetic", lambda name: Arithmetic.REAL)
    assert findings() == {"planted counterexample"}
