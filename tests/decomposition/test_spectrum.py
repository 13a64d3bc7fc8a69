"""The objectives, the witnesses of σ, the anchored GSVD, and distances."""

import json
import math
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from typer.testing import CliRunner

import certgsvd
from certgsvd import Domain, InputError, InvalidCertificate, testing
from certgsvd.analyses.gsvd.spectra import proved_slopes
from certgsvd.cli import app
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import GSVDClaim
from certgsvd.core.ellipsoids.anchored import AnchoredRanges
from certgsvd.core.gsvd import Factors, coordinates, least_distances
from certgsvd.core.rigor.ball import Ball
from certgsvd.frontends import layers
from certgsvd.reporting.advice import Spectrum, advise
from certgsvd.reporting.spectra import SpectrumTable
from certgsvd.search.ellipsoids import spectrum
from certgsvd.search.witness import columns
from tests.nets import build, mlp, random_layers

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL, SAMPLES = EXAMPLES / "fashion_mlp.onnx", EXAMPLES / "fashion_samples.npz"
FAST = {"effort": "fast"}
BARE = {"effort": "fast", "witnesses": False}
MATRIX = [[3.0, 1.0, 0.0], [0.0, 1.0, 0.5]]


def mean(values):
    return float(values.log().mean().exp())


def floats(values):
    return torch.tensor(values, dtype=torch.float64)


def curve():
    return mlp([[[1.0]], [[1.0]]])


def forged(certificate, **changes):
    return Certificate(certificate.document, {**certificate.tensors, **changes}).sealed()


@pytest.fixture(scope="module")
def example():
    return certgsvd.load(MODEL)


@pytest.fixture(scope="module")
def linear():
    return certgsvd.gsvd(mlp([MATRIX]), **FAST)


@pytest.fixture(scope="module")
def hinge():
    """relu on [−1, 1], anchored at −1."""
    return certgsvd.anchored_gsvd(curve(), [-1.0], domain=Domain(-1.0, 1.0), **FAST)


def test_the_example_s_objectives(example):
    upper = certgsvd.lipschitz(example, **FAST).upper
    largest, volume = (
        proved_slopes(certgsvd.gsvd(example, objective=objective, **BARE))
        for objective in ("largest", "volume")
    )
    assert mean(volume) <= 13.2 and volume[0] > 1.2 * volume[1]
    assert largest[0] <= 1.001 * upper and mean(largest) < 15.9


def test_the_volume_is_the_least_that_any_multipliers_give():
    (first, second), biases = random_layers(4, 6, 3)
    A, B = first.double().numpy(), second.double().numpy()

    def log_volume(logs):
        """M after the ReLU is c(M⁻¹ − D⁻¹)⁻¹c + r²D, with c = r = ½."""
        room = np.eye(4) - A.T @ (A / np.exp(logs)[:, None])
        if np.linalg.eigvalsh(room)[0] <= 0:
            return 1e3
        return (
            np.linalg.slogdet(B @ (A @ np.linalg.solve(room, A.T) + np.diag(np.exp(logs))) @ B.T / 4)[1] / 6
        )

    best = math.exp(
        minimize(log_volume, np.full(6, np.log(3 * np.linalg.norm(A, 2) ** 2)), method="SLSQP").fun
    )
    found = mean(proved_slopes(certgsvd.gsvd(mlp([first, second], biases), objective="volume", **BARE)))
    assert 0.995 * best <= found <= 1.005 * best


def test_the_volume_in_frequency_form(monkeypatch):
    budget = spectrum.BUDGETS["fast"]
    monkeypatch.setitem(spectrum.BUDGETS, "fast", replace(budget, check=replace(budget.check, entries=2**17)))

    def body(builder, x):
        for weight in (torch.randn(4, 2, 3, 3), torch.randn(4, 4, 3, 3)):
            x = layers.conv(
                builder, x, weight, None, stride=[1, 1], dilation=[1, 1], margins=[(1, 1)] * 2, groups=1
            )
            x = builder.activation(x, "relu")
        # Each output reads one channel, and the first is much the steepest.
        readout = torch.randn(3, 4, 144) * torch.eye(3, 4)[..., None] * floats([9, 3, 1])[:, None, None]
        return builder.dense(builder.reshape(x, (576,)), readout.flatten(1))

    network = build((1, 2, 12, 12), body)
    largest, volume = (certgsvd.gsvd(network, objective=own, **BARE) for own in ("largest", "volume"))
    (section,) = volume.evidence.sections
    assert section.handover > 0 and mean(volume.sigma) < 0.97 * mean(largest.sigma)
    certgsvd.verify(volume.certificate(), network)


def test_the_volume_of_more_outputs_than_the_rank():
    network = mlp(*random_layers(3, 8, 2, 6))
    largest, volume = (certgsvd.gsvd(network, objective=own, **BARE).sigma for own in ("largest", "volume"))
    assert volume[2] < 1e-4 * volume[0] and mean(volume[:2]) < mean(largest[:2])


def test_a_volume_that_costs_too_much_is_noted(monkeypatch):
    monkeypatch.setattr(spectrum, "FACTORISATIONS", 1e20)
    assert (
        "not shaped for volume"
        in certgsvd.gsvd(mlp(*random_layers(3, 8, 3)), objective="volume", **BARE).notes[0]
    )


def test_a_linear_model_s_witnesses_are_its_right_singular_vectors(linear):
    _, values, right = torch.linalg.svd(floats(MATRIX), full_matrices=False)
    assert (linear.sigma_witness <= values).all() and (linear.sigma_witness > 0.99999 * values).all()
    assert torch.allclose((linear.directions * right).sum(1).abs(), floats([1, 1]))
    assert torch.allclose(linear.directions @ floats(MATRIX).T, linear.U.T * values[:, None], atol=1e-5)


def test_a_deep_model_s_witnesses_take_more_digits():
    weights = [1.4 * torch.linalg.qr(torch.randn(32, 32)).Q for _ in range(40)]
    network = mlp([*weights, torch.randn(2, 32)])
    svd = certgsvd.gsvd(network, construction="gains", **FAST)
    assert svd.witnesses.digits and (svd.sigma_witness > 0.1).all()
    certgsvd.verify(svd.certificate(), network)


def test_a_large_input_gets_the_leading_witnesses(monkeypatch):
    monkeypatch.setattr(columns, "MOST_ENTRIES", 6)
    svd = certgsvd.gsvd(mlp([MATRIX]), **FAST)
    assert svd.sigma_witness[0] > 3 and svd.sigma_witness[1] == 0 and "only the first 1" in svd.notes[0]
    assert SpectrumTable.stored(certgsvd.verify(svd.certificate(), svd.network)).rows[1][3] == "none"


def test_witnesses_are_checked(linear, hinge):
    stored, seen = linear.certificate(), linear.sigma_witness
    mixed = certgsvd.verify(stored, linear.network).tensors["witness"][:, :1].expand(2, 2, 3)
    for change in (
        {"witness": mixed.clone()},
        {"sigma_witness": seen * 1.0001},
        {"sigma_witness": -seen},
        {"witness": linear.witnesses.pairs.flip(1)},
    ):
        with pytest.raises(InvalidCertificate, match="does not show the slope"):
            certgsvd.verify(forged(stored, **change), linear.network)
    for pair, reason in (([2.0, -1.0], "outside the domain"), ([1.0, 0.0], "not anchored")):
        with pytest.raises(InvalidCertificate, match=reason):
            certgsvd.verify(forged(hinge.certificate(), witness=floats(pair).view(2, 1, 1)), hinge.network)
    for update, reason in (({"witnesses": 3}, "more witnesses"), ({"witnesses": 0}, "no step uses")):
        with pytest.raises(InvalidCertificate, match=reason):
            certgsvd.verify(
                stored.sealed(claim=stored.document.claim.model_copy(update=update)), linear.network
            )


def test_a_tie_and_a_wide_gap_get_advice():
    assert advise(Spectrum([2.0, 1.99], "ellipsoid", "largest", 1.5)).remedies == ["--objective volume"]
    assert advise(Spectrum([2.0, 1.99], "ellipsoid", "volume", 1.5)) is None
    assert "not the model" in advise(Spectrum([2.0, 1.0], "ellipsoid", "volume", 50.0)).problem


def test_a_table_rounds_outward(linear):
    for (_, sigma, slope, seen, _), *exact in zip(
        SpectrumTable.stored(linear.certificate()).rows, linear.sigma, linear.sigma_witness, strict=True
    ):
        assert (
            float(sigma) >= exact[0] and float(slope) >= exact[0] * math.sqrt(0.9) and float(seen) <= exact[1]
        )


@pytest.mark.parametrize("kind", ["relu", "tanh", "gelu", "sigmoid", "silu"])
def test_anchored_slopes_hold_the_secants_and_halve_their_spread(kind):
    network = build((200,), lambda b, x: b.activation(x, kind))
    anchor, reach = 2 * torch.randn(200, dtype=torch.float64), torch.logspace(-2, 1, 200, dtype=torch.float64)
    box = anchor - reach * torch.rand(200).clamp(min=0.5), anchor + reach
    ends = [
        AnchoredRanges(network.graph, {0: box}, Ball.exact(anchor[None]), parts).slopes[1] for parts in (8, 1)
    ]
    x = torch.lerp(*box, torch.linspace(0, 1, 65, dtype=torch.float64)[:, None])
    secants = (network(x) - network(anchor[None])) / (x - anchor)
    (least, most), (wide_least, wide_most) = ends
    assert (secants >= least - 1e-9).all() and (secants <= most + 1e-9).all()
    if kind == "tanh":
        assert ((most - least) / (wide_most - wide_least)).median() < 0.6


def test_an_anchored_gsvd_is_no_bound_on_all_pairs(hinge, linear, tmp_path):
    assert 0.5 <= proved_slopes(hinge) < 0.501 and 0.499 < hinge.sigma_witness <= 0.5
    assert (
        hinge.distortion[1] is None
        and not isinstance(hinge, certgsvd.GSVD)
        and not hasattr(hinge, "coordinates")
    )
    hinge.save(tmp_path / "anchored")
    linear.save(tmp_path / "all")
    with pytest.raises(InputError, match="use load_anchored_gsvd"):
        certgsvd.load_gsvd(tmp_path / "anchored", hinge.network)
    with pytest.raises(InputError, match="use load_gsvd"):
        certgsvd.load_anchored_gsvd(tmp_path / "all", linear.network)
    again, x = certgsvd.load_anchored_gsvd(tmp_path / "anchored", hinge.network), floats([[1.0], [0.3]])
    assert torch.equal(again.lift(x), hinge.lift(x)) and torch.allclose(again(x), x)
    assert torch.equal(again.sigma_witness, hinge.sigma_witness)
    stored = hinge.certificate()
    assert "no Lipschitz bound" in str(SpectrumTable.stored(stored))
    with pytest.raises(InvalidCertificate, match="could not be proved"):
        claim = GSVDClaim(construction="ellipsoid", slack=0.1, witnesses=1)
        certgsvd.verify(stored.sealed(claim=claim), hinge.network)
    bare = certgsvd.anchored_gsvd(curve(), [-1.0], domain=Domain(-1.0, 1.0), **BARE).certificate()
    with pytest.raises(InvalidCertificate, match="could not be proved"):
        certgsvd.verify(forged(bare, anchor=floats([-0.9])), hinge.network)


def test_spectra_run_from_the_jacobian_s_to_the_global_ones(example, tmp_path):
    x = np.load(SAMPLES)["x"][:2]
    x = torch.as_tensor(x / 255 if x.dtype == np.uint8 else x, dtype=torch.float64).view(2, 1, 28, 28)
    found = certgsvd.spectra(example, x, [1e3, 1e-4, 0.1], **FAST)
    exact = torch.linalg.svdvals(torch.autograd.functional.jacobian(example, x[:1]).view(10, -1))
    assert found.slopes.shape == (2, 3, 10) and torch.allclose(found.jacobian[0], exact)
    assert (found.slopes[0, 0] >= exact).all() and (found.slopes[:, 0] < 1.01 * found.jacobian).all()
    assert torch.allclose(found.slopes[:, 2], proved_slopes(found.whole), rtol=0.02)
    assert (found.sigma_witness <= found.slopes).all() and (
        found.sigma_witness[:, 1] > 0.7 * found.slopes[:, 1]
    ).all()
    local = certgsvd.gsvd(example, domain=Domain(center=x[0], within=0.1), objective="volume", **BARE)
    assert mean(found.gsvds[0][1].sigma) < 0.92 * mean(local.sigma)
    certgsvd.report([found.gsvds[0][1], local], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Anchored GSVD" in page and page.count("Direction 10: change") == 1


def test_a_linear_model_s_distances_are_exact(linear):
    y = floats([[1.0, -2.0], [0.0, 0.0], [300.0, 1.0]])
    found, exact = linear.distance_to(y), (y @ torch.linalg.pinv(floats(MATRIX)).T).norm(dim=1)
    assert (found.lower <= exact).all() and (found.lower >= 0.9999 * exact).all()
    assert torch.allclose(found.upper[::2], exact[::2]) and torch.allclose(
        found.pullback[::2] @ floats(MATRIX).T, y[::2]
    )
    assert linear.distance_to(y[:1], tolerance=2.0).lower == 0


def test_distances_count_the_inputs_outside_the_ball_but_not_outside_the_box():
    # The slope is 0.01 in the ball, and 1.01 past 1.
    network = mlp([[[1.0], [1.0]], [[1.0, 0.01]]], [floats([-1.0, 10.0]), floats([0.0])])
    ball = certgsvd.gsvd(network, [0.5], domain=Domain(center=[0.0], within=0.9), **BARE)
    found = ball.distance_to([[0.106], [0.615], [-1.0]])
    assert found.lower.tolist() == pytest.approx([0.1, 0.4, 0.4], rel=1e-4)
    assert found.upper.tolist() == pytest.approx([0.1, 1.0, math.inf], rel=1e-4) and found.pullback[2].isnan()
    boxed = certgsvd.gsvd(network, [0.5], domain=Domain(0.0, 0.9), **BARE).distance_to([[0.615]])
    assert boxed.lower > 50 and boxed.upper == math.inf


def test_coordinates_bound_distances(linear):
    network, x = mlp(*random_layers(6, 12, 4)), torch.randn(40, 6, dtype=torch.float64)
    svd = certgsvd.gsvd(network, x[0], objective="volume", **BARE)
    found = svd.coordinates(x)
    assert torch.allclose(found.values, svd.lift(x)[:, :4]) and (found.error < 1e-12).all()
    assert (
        found.least_distances() <= torch.cdist(x, x) + 1e-7
    ).all() and not found.least_distances().diag().any()
    near = linear.coordinates(linear.directions).least_distances(linear.coordinates([[0.0, 0.0, 0.0]]))
    assert near.shape == (2, 1) and (near <= 1).all() and (near > 0.9999).all()
    with pytest.raises(InputError, match="two GSVDs"):
        found.least_distances(certgsvd.gsvd(network, **BARE).coordinates(x))
    with pytest.raises(InputError, match="outside the domain"):
        certgsvd.gsvd(network, domain=Domain(0.0, 1.0), **BARE).coordinates(x)


def test_coordinates_hold_their_exact_values():
    sigma, moves = (
        torch.rand(64, dtype=torch.float64),
        Ball(floats([[1.0] * 64] * 2), floats([[0.0], [0.5]]).expand(2, 64)),
    )
    found = coordinates(Factors(torch.eye(64, dtype=torch.float64).roll(1, 0), sigma, 0.1, 0.0), moves)
    for row, move in enumerate((1, Fraction(3, 2))):
        for value, low, high in zip(
            sigma.tolist(), found.low[row].tolist(), found.high[row].tolist(), strict=True
        ):
            assert Fraction(low) <= move / Fraction(value) <= Fraction(high) < 1.0001 * move / value


def test_least_distances_round_down():
    gaps = torch.rand(300, 1, dtype=torch.float64)
    for gap, found in zip(gaps[:, 0].tolist(), least_distances(Ball.exact(gaps), 0.3).tolist(), strict=True):
        assert 0.999999 * gap**2 < Fraction(found) ** 2 * (1 - Fraction(0.3)) <= Fraction(gap) ** 2
    assert least_distances(Ball(floats([[3.0]]), floats([[1.0]])), 0.75) == pytest.approx(4)
    assert not least_distances(Ball.exact(floats([[math.inf], [math.nan]])), 0.1).any()


def test_the_gate_holds_any_sigma():
    network = mlp([[[3.0, 0.0], [0.0, 1.0]]])
    options = {"slack": 0.75, **FAST}
    assert testing.assert_sigma(network, 2.01, 2, **options).upper == pytest.approx(2, rel=1e-5)
    assert testing.assert_sigma(network, 6.01, **options).lower == pytest.approx(6, rel=1e-5)
    for limit, index, verdict in ((5.99, 1, ": refuted"), (1.99, 2, ": not proved")):
        with pytest.raises(AssertionError, match=verdict):
            testing.assert_sigma(network, limit, index, **options)
    with pytest.raises(InputError, match="no σ at index 3"):
        testing.assert_sigma(network, 1, 3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda net: certgsvd.gsvd(net, objective="trace"), "unknown objective"),
        (lambda net: certgsvd.gsvd(net, objective="volume", construction="gains"), "does not go with"),
        (lambda net: certgsvd.anchored_gsvd(net, [0.0]), "bounded domain"),
        (lambda net: certgsvd.anchored_gsvd(net, within=1.0), "give an anchor"),
        (lambda net: certgsvd.anchored_gsvd(net, [0.0], -1.0), "positive number"),
        (lambda net: certgsvd.spectra(net, [[0.0]], [0.0]), "above 0"),
        (lambda net: certgsvd.spectra(net, [[2.0]], domain=Domain(0.0, 1.0)), "outside the domain"),
        (
            lambda net: certgsvd.spectra(net, [[0.0]], domain=Domain(center=[0.0], within=1.0)),
            "only be a box",
        ),
        (lambda net: certgsvd.gsvd(net, **BARE).distance_to([[0.0, 1.0]]), "shape"),
        (lambda net: certgsvd.gsvd(net, **BARE).distance_to([[0.0]], -1), "tolerance"),
        (lambda net: certgsvd.gsvd(net, **BARE).float().double().distance_to([[0.0]]), "proved no longer"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call(curve())


def test_the_commands(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--box", "0", "1", "--effort", "fast"])
        assert result.exit_code == 0, result.output
        return result.stdout

    found = json.loads(run("gsvd", MODEL, "--anchored", "--json", "--plot", tmp_path / "gsvd.svg"))
    assert found["anchored"] and found["distortion"][1] is None
    assert all(0 < seen <= sigma for seen, sigma in zip(found["sigma_witness"], found["sigma"], strict=True))
    assert "Input directions" in (tmp_path / "gsvd.svg").read_text("utf-8")
    first = "spectrum", MODEL, SAMPLES, "--limit", 1, "--radii", 0.1
    assert "all pairs" in run(*first, "--plot", tmp_path / "radius.svg")
    assert "Anchor 0" in (tmp_path / "radius.svg").read_text("utf-8")
    assert np.shape(json.loads(run(*first, "--json"))["slopes"]) == (1, 1, 10)
