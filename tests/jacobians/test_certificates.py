"""Forgeries of both claims, and their ways through the command line, the gate and the report."""

import json
import math

import numpy as np
import onnx
import pytest
import torch

import certgsvd
from certgsvd import testing
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.jacobians.check import Measure
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.search.jacobians.entries import Slopes
from tests.frontends.onnx_models import make_model
from tests.gate.conftest import folder, gate, run  # noqa: F401
from tests.jacobians.test_splitting import BOX, gated, short_ascent  # noqa: F401
from tests.nets import mlp

# y₀ = relu(x₀ + x₁) + 2·relu(x₀ − x₁) never falls with x₀, and is flat in places. y₁ = −relu(x₀ + x₁).
FIRST, SECOND = np.float32([[1, 1], [1, -1]]), np.float32([[1, 2], [-1, 0]])
NETWORK = mlp([torch.tensor(FIRST).double(), torch.tensor(SECOND).double()])


@pytest.fixture
def model(folder):  # noqa: F811
    body = "h = MatMul(x, a) r = Relu(h) y = MatMul(r, b)"
    onnx.save(make_model(body, ("N", 2), a=FIRST.T.copy(), b=SECOND.T.copy()), folder / "net.onnx")
    return folder / "net.onnx"


def forged(certificate, tensors=(), **claim):
    kept = {
        key: part for key, part in (dict(certificate.tensors) | dict(tensors)).items() if part is not None
    }
    document = certificate.document
    return Certificate(document, kept).sealed(claim=document.claim.model_copy(update=claim))


def test_no_end_of_a_derivative_can_be_forged():
    certificate = certgsvd.jacobian(NETWORK, domain=BOX).certificate()
    own = certificate.tensors
    certgsvd.verify(
        forged(certificate, {"bounds": own["bounds"] + math.inf, "attained": own["attained"] - 1}), NETWORK
    )
    forgeries = [
        ("do not show", {"points": own["points"] * 1e3, "steps": own["steps"] * 1e3}),
        ("do not show", {"steps": 0 * own["steps"]}),
        ("do not show", {"steps": 1e9 * own["steps"]}),
        ("not there", {"starts": own["starts"] - 99}),
        ("not there", {"starts": own["starts"] + 99}),
        ("damaged", {"attained": math.nan * own["attained"]}),
        ("damaged", {"bounds": own["bounds"][:1]}),
        ("one tree", {key: None for key in own if key.startswith("trees/")}),
        ("no step uses", {"trees/1/region": own["trees/0/region"]}),
        ("no step uses", {"multipliers/2": torch.ones(2).double()}),
    ]
    for end in torch.eye(8).view(8, 2, 2, 2):
        forgeries += [("narrower", {"bounds": own["bounds"] - 1e-5 * end})]
        forgeries += [("do not show", {"attained": own["attained"] + 1e-5 * end})]
    for reason, tensors in forgeries:
        with pytest.raises(certgsvd.InvalidCertificate, match=reason):
            certgsvd.verify(forged(certificate, tensors), NETWORK)


def test_a_point_that_overflowed_is_not_stored():
    slopes = Slopes(Measure(NETWORK.graph, certgsvd.Domain(-1e308, 1e308).fitted((2,)), None, False), 0)
    slopes.seen.fill_(-math.inf)
    slopes.offer(torch.tensor([[math.nan, 1], [1, 0]]).double())
    slopes.offer(slopes.points[:0])
    assert slopes.points.tolist() == [[1, 0]]


def test_no_slope_is_shown_outside_its_bounds_on_a_box_too_narrow_to_measure_one():
    found = certgsvd.jacobian(NETWORK, domain=certgsvd.Domain([3, 1], [3 + 1e-12, 1 + 1e-12]), effort="fast")
    table = DerivativeTable.of(found)
    assert found.attained_low[0, 0] > 4 and table.gap < 1e-5 and table.advice() is None
    assert table.row(0, 0)[2:] == ("2.99999", "3", "3", "3.00001")
    said = table.worst(torch.arange(8).view(2, 2, 2) == 0)
    assert said.endswith("Its least value is at most 3.00001, and its greatest at least 2.99999.")


def test_a_gap_is_relative_to_a_slope_that_was_shown():
    """The least slope is at most 50, and the greatest at least 2."""
    ends = torch.tensor([[100.0, 100], [2, -50]]).view(2, 2, 1, 1)
    assert DerivativeTable(BOX, *ends).gap_text == "7500%"


def test_a_constant_holds_only_in_its_own_norm_and_with_its_tree():
    wide, tall = (certgsvd.lipschitz(NETWORK, norm=norm, effort="fast").certificate() for norm in ("inf", 1))
    split = certgsvd.lipschitz(gated(), norm=1).certificate()
    assert (
        "norm" not in certgsvd.lipschitz(NETWORK, effort="fast").certificate().document.claim.model_fields_set
    )
    without = {key: None for key in split.tensors if key.startswith("trees/")}
    for network, forgery in [
        (NETWORK, forged(wide, norm="2")),
        (NETWORK, forged(tall, upper="3.5")),
        (gated(), forged(split, without)),
        (gated(), forged(split, upper="1.999")),
    ]:
        with pytest.raises(certgsvd.InvalidCertificate, match="it claims a"):
            certgsvd.verify(forgery, network)


def test_the_commands_write_certificates_that_verify_and_are_reported(model, folder, run):  # noqa: F811
    paths = folder / "j.cert", folder / "l.cert"
    answer = json.loads(run("jacobian", model, "--box", -1, 1, "--json", "-o", paths[0]).stdout)
    assert np.allclose([answer["low"], answer["high"]], [[[0, -2], [-1, -1]], [[3, 1], [0, 0]]], atol=1e-5)
    assert answer["low"][0][0] == 0 and "3 of 4 cannot change sign" in run("verify", paths[0], model).stdout
    answer = json.loads(
        run("lipschitz", model, "--norm", "inf", "--gap", 0.001, "--json", "-o", paths[1]).stdout
    )
    assert (answer["norm"], answer["blocks"]) == ("inf", None) and 4 <= answer["upper"] < 4.004
    assert "L∞ Lipschitz" in run("verify", paths[1], model).stdout
    other = certgsvd.jacobian(gated())
    certgsvd.report([*paths, other], folder / "report.html")
    page = (folder / "report.html").read_text()
    assert page.count("<h3>Partial derivatives") == 3 and page.count("<img") == 2 and "increasing" in page


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ("--increasing 0 --outputs 0", 0, "Monotonicity: proved"),
        ("--decreasing 0,1 --outputs 1", 0, "Monotonicity: proved"),
        ("--increasing 0", 1, "No effort can prove it: the model itself falls short.\nMonotonicity: refuted"),
        ("--increasing 0 --decreasing 0", 2, "both"),
        ("--increasing 2", 2, "no input 2"),
        ("--outputs 0", 2, "goes with"),
    ],
)
def test_the_command_decides_monotonicity(model, run, options, status, said):  # noqa: F811
    result = run("jacobian", model, *options.split())
    assert result.exit_code == status and said in result.output


def test_an_undecided_sign_says_what_may_decide_it(folder, run, gate):  # noqa: F811
    body = "h = MatMul(x, a) r = Relu(h) y = MatMul(r, b)"
    twice = make_model(body, ("N", 1), a=np.float32([[1, 1]]), b=np.float32([[1], [-1]]))
    onnx.save(twice, folder / "twice.onnx")
    asked = "jacobian", folder / "twice.onnx", "--increasing", 0, "--effort", "fast"
    said = run(*asked, "-o", folder / "j.cert").stdout
    assert "A higher effort may decide it.\nMonotonicity: not proved" in said
    assert "A higher effort" in certgsvd.verify(folder / "j.cert", folder / "twice.onnx").document.notes[-1]
    timed = run(*asked, "--timeout", 1e-9, "--json")
    assert timed.exit_code == 1 and json.loads(timed.stdout)["advice"] == "A longer timeout may decide it."
    _, [result] = gate(
        '[models.m]\nmodel = "twice.onnx"\nrequire = [{ monotone = "increasing", timeout = 1e-9 }]'
    )
    assert result["message"].endswith("A longer timeout may decide it.")


def test_the_gate_decides_signs_and_other_norms(model, folder, gate):  # noqa: F811
    certgsvd.lipschitz(certgsvd.load(model), domain=BOX, norm=1).save(folder / "old.cert")
    wanted = {
        'monotone = "increasing", inputs = [0], outputs = [0]': "proved",
        'monotone = "decreasing", outputs = [1]': "proved",
        'monotone = "decreasing", inputs = [1]': "refuted",
        'monotone = "increasing", inputs = []': "error",
        'monotone = "increasing", outputs = [2]': "error",
        'max_lipschitz = 4.001, norm = "inf"': "proved",
        "max_lipschitz = 3.9, norm = 1": "refuted",
        "max_lipschitz = 3.9": "proved",
        'lipschitz_baseline = "old.cert", norm = 1': "proved",
        'lipschitz_baseline = "old.cert"': "error",
    }
    tables = ", ".join(f"{{ {table} }}" for table in wanted)
    _, results = gate(f'[models.m]\nmodel = "net.onnx"\nbox = [-1, 1]\nrequire = [{tables}]')
    assert [result["verdict"] for result in results] == list(wanted.values())
    assert "∂y0/∂x1" in results[2]["message"] and not any(result["own_fault"] for result in results)


def test_a_sign_that_is_neither_proved_nor_seen_is_not_passed():
    """relu(x) − relu(x) is constant, but its two kinks never part."""
    twice = mlp([torch.ones(2, 1).double(), torch.tensor([[1.0, -1.0]]).double()])
    with pytest.raises(AssertionError, match="not proved"):
        testing.assert_monotone(twice, effort="fast")
    testing.assert_monotone(gated(), "increasing")
