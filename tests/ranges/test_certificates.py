"""A range's certificate, its forgeries, and its ways through the command line, the gate and the report."""

import json
import math

import pytest
import torch

import certgsvd
from certgsvd import testing
from certgsvd.core.claims.ranges import LIMITS
from tests.forgeries import with_field, write_forgery
from tests.gate.conftest import folder, gate, run  # noqa: F401
from tests.nets import mlp

# The outputs are |x| − relu(x − ½), which lies in [0, 1] on the box, and 3 less twice that.
NETWORK = mlp(
    [torch.tensor([[1.0], [-1.0], [1.0]]).double(), torch.tensor([[1.0, 1, -1], [-2, -2, 2]]).double()],
    [torch.tensor([0, 0, -0.5]).double(), torch.tensor([0.0, 3.0]).double()],
)
BOX = certgsvd.Domain(-1, 2)


@pytest.fixture(scope="module")
def found():
    return certgsvd.output_range(NETWORK, domain=BOX)


@pytest.fixture
def forged(found, tmp_path):
    """Verify the certificate with some fields of its claim, and some tensors, replaced or left out."""
    certificate = found.certificate()

    def verify(tensors=(), **claim):
        fields = json.loads(certificate.document.model_dump_json())
        for name, value in claim.items():
            fields = with_field(fields, ("claim", name), value)
        kept = {
            key: value
            for key, value in (dict(certificate.tensors) | dict(tensors)).items()
            if value is not None
        }
        return certgsvd.verify(write_forgery(tmp_path / "forged.cert", fields, kept), NETWORK)

    verify.tensors = certificate.tensors
    return verify


def test_the_true_claim_and_weaker_ones_verify(forged):
    forged()
    forged(low=[None, -5.0], high=[2.0, None], arithmetic="real")


@pytest.mark.parametrize(("name", "inwards"), [("low", math.inf), ("high", -math.inf)])
@pytest.mark.parametrize("output", [0, 1])
def test_no_bound_can_move_inwards(found, forged, name, inwards, output):
    ends = vars(found)[name].tolist()
    ends[output] = math.nextafter(ends[output], inwards)
    with pytest.raises(certgsvd.InvalidCertificate, match=f"narrower range of output {output}"):
        forged(**{name: ends})


@pytest.mark.parametrize("name", ["attained_low", "attained_high"])
@pytest.mark.parametrize("shift", [1e-7, -1e-7])
def test_an_attained_value_is_that_of_a_stored_input(found, forged, name, shift):
    with pytest.raises(certgsvd.InvalidCertificate, match="attains what it says of output 1"):
        forged(**{name: (vars(found)[name] + torch.tensor([0, shift])).tolist()})


def test_other_forgeries_fail(found, forged):
    limits = {key: value for key, value in forged.tensors.items() if key.endswith(LIMITS)}
    points, wider = forged.tensors["points"], torch.tensor([-3.0]).double()
    outside = {"points": torch.cat([points, points[:1] + 9])}
    forgeries = [
        ("one range for each", {"low": [None] * 3, "high": [None]}),
        ("outside the domain", {"tensors": outside, "points": len(points) + 1}),
        ("no domain", {"tensors": {"domain/low": None, "domain/high": None}}),
        ("could not be proved", {"tensors": {"domain/low": wider}}),
        ("could not be proved", {"arithmetic": "bfloat16"}),
        ("could not be proved", {"tensors": {key: value + 0.01 for key, value in limits.items()}}),
        ("could not be proved", {"tensors": {key: value.float() for key, value in limits.items()}}),
        ("no limits", {"tensors": dict.fromkeys(limits)}),
        ("narrower range", {"tensors": {key: None for key in forged.tensors if key.startswith("trees/")}}),
    ]
    for reason, changes in forgeries:
        with pytest.raises(certgsvd.InvalidCertificate, match=reason):
            forged(**changes)


def test_a_tree_proves_only_the_ends_that_it_takes_up(forged):
    loose = certgsvd.output_range(NETWORK, domain=BOX, required=(-math.inf, [1.001, math.inf]))
    tree, limits = loose.trees[-1]
    limits = limits.index_fill(0, torch.tensor([0]), 0.5)
    extra = {f"trees/99/{key}": value for key, value in {**tree, LIMITS: limits}.items()}
    forged(extra)
    with pytest.raises(certgsvd.InvalidCertificate, match="narrower range of output 0"):
        forged(extra, low=[0.5, None])


def test_the_report_shows_and_compares_ranges(found, tmp_path):
    other = certgsvd.output_range(mlp([torch.ones(2, 1).double()]), domain=BOX, arithmetic="real")
    certgsvd.report([found, other], tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text().replace("\\", "")
    assert text.count("Output ranges") == 3 and "differ in their arithmetic" in text
    assert "all 2 outputs lie in [-1.00001, 2.00001]" in text and "| -1.00001 | -1 | 2 | 2.00001 |" in text


def test_the_command_writes_a_certificate_that_verifies(folder, run):  # noqa: F811
    model, path = folder / "net.onnx", folder / "range.cert"
    answer = json.loads(run("range", model, "--box", -1, 1, "--json", "-o", path).stdout)
    corners = certgsvd.load(model)(torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2))
    for side, values in (("low", corners.amin(0)), ("high", corners.amax(0))):
        assert answer[f"attained_{side}"] == values.tolist() == pytest.approx(answer[side], abs=1e-4)
    assert "outputs lie in" in run("verify", path, model).stdout
    assert "Attained low" in run("range", model, "--box", -1, 1).stdout
    refusal = run("range", model)
    assert refusal.exit_code == 2 and "--box" in refusal.stderr


def test_the_gate_holds_outputs_to_limits(folder, gate):  # noqa: F811
    wanted = [
        "[-100, 100]",
        "[-inf, 100], output = 1",
        "[0, inf]",
        "[0, 1], output = 9",
        "[-inf, inf]",
        "[nan, 1]",
    ]
    tables = ", ".join(f"{{ output_range = {limits} }}" for limits in wanted)
    _, results = gate(
        f'[models.m]\nmodel = "net.onnx"\nbox = [-1, 1]\nrequire = [{tables}]',
        "--certificates",
        folder / "out",
    )
    assert [result["verdict"] for result in results] == ["proved", "proved", "refuted", *["error"] * 3]
    assert results[1]["message"].startswith("Output 1 takes") and results[0]["arithmetic"] == "float32"
    assert not any(result["own_fault"] for result in results)
    certgsvd.verify(results[0]["certificate"], certgsvd.load(folder / "net.onnx"))


def test_the_assertion_names_the_output_that_fails():
    testing.assert_output_range(NETWORK, -0.01, 1.01, domain=BOX, output=0)
    with pytest.raises(AssertionError, match="refuted: Output 1 takes values"):
        testing.assert_output_range(NETWORK, -0.01, 1.01, domain=BOX)
