"""The SDP as the reference that the search must reach, and sampled Jacobians below both."""

import json

import cvxpy
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import certgsvd
from certgsvd.cli import app
from certgsvd.core.ellipsoids.check import check
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.options import silent
from certgsvd.options import Effort, Method
from certgsvd.search.ellipsoids import sdp
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound
from tests.crown.passes import ranges_on
from tests.nets import jacobian, mlp, random_layers, steepest_jacobian


def prove(network, method, domain=EVERYWHERE):
    ranges = ranges_on(network.graph, domain.fitted(network.input_shape))
    units = block_bounds(network.graph, ranges)
    return upper_bound(network.graph, units, ranges, method, Effort.BALANCED, 0, silent)


def bound(network, method, domain=EVERYWHERE):
    proof, notes = prove(network, method, domain)
    assert not notes
    return float(proof.upper)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        norm = nn.BatchNorm1d(width)
        norm.running_var.uniform_(0.05, 2)
        norm.weight.data.normal_()
        self.branch = nn.Sequential(nn.Linear(width, width), norm, nn.ReLU(), nn.Linear(width, width))

    def forward(self, x):
        return torch.relu(x + self.branch(x))


def traced(shape, *layers):
    return certgsvd.trace(nn.Sequential(*layers).eval(), torch.zeros(1, *shape))


def around(*middle):
    return traced((4,), nn.Linear(4, 8), *middle, nn.Linear(8, 3))


def with_dead_neurons():
    weights, biases = random_layers(4, 8, 8, 3)
    weights[0][0], weights[1][:, 1], weights[2][:, 2] = 0, 0, 0
    return mlp(weights, biases)


NETS = {
    "mlp": lambda: mlp(*random_layers(5, 10, 10, 3)),
    "large enough for SCS": lambda: mlp(*random_layers(5, 20, 20, 20, 3)),
    "wide input": lambda: mlp(*random_layers(3000, 8, 8, 2)),
    "dead neurons": with_dead_neurons,
    "sigmoid": lambda: mlp(*random_layers(4, 8, 8, 2), kind="sigmoid"),
    "gelu and leaky relu": lambda: around(nn.GELU(), nn.Linear(8, 8), nn.LeakyReLU(0.8)),
    "residual with batch norm": lambda: around(Residual(8), Residual(8)),
    "layer norm": lambda: around(nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()),
    "conv with max-pool": lambda: traced(
        (1, 6, 6), nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_the_search_reaches_the_sdp(name):
    network = NETS[name]()
    reference, searched = bound(network, Method.SDP), bound(network, Method.ELLIPSOID)
    assert searched == pytest.approx(reference, rel=1e-3)
    assert steepest_jacobian(network) <= min(searched, reference)
    assert reference < 0.99 * bound(network, Method.BLOCKS)


@pytest.mark.parametrize("kind", ["relu", "sigmoid"])
def test_the_search_reaches_the_sdp_on_a_box(kind):
    network, box = mlp(*random_layers(4, 12, 12, 3), kind=kind), Domain(0.2, 0.6)
    reference, searched = bound(network, Method.SDP, box), bound(network, Method.ELLIPSOID, box)
    assert searched == pytest.approx(reference, rel=1e-3)
    points = 0.2 + 0.4 * torch.rand(20, 4, dtype=torch.float64)
    assert max(torch.linalg.matrix_norm(jacobian(network, x), 2) for x in points) <= min(searched, reference)
    assert reference < 0.99 * bound(network, Method.SDP)


def test_the_sdp_is_exact_for_positive_weights():
    weights = [weight.abs() for weight in random_layers(4, 6, 6, 3)[0]]
    exact = float(torch.linalg.matrix_norm(weights[2] @ weights[1] @ weights[0], 2))
    assert exact <= bound(mlp(weights), Method.SDP) <= exact * 1.0001


def test_a_box_with_only_stable_neurons_gives_the_jacobian_norm():
    network = mlp(*random_layers(4, 8, 8, 3))
    exact = float(torch.linalg.matrix_norm(jacobian(network, torch.ones(4, dtype=torch.float64)), 2))
    assert exact <= bound(network, Method.SDP, Domain(1, 1 + 1e-9)) <= exact * 1.0001


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_scaling_the_layers_scales_the_bound(scale):
    weights, _ = random_layers(4, 8, 8, 3)
    scaled = bound(mlp([weight * scale for weight in weights]), Method.SDP)
    assert scaled / scale**3 == pytest.approx(bound(mlp(weights), Method.SDP), rel=1e-4)


def test_the_multipliers_pass_the_check_on_their_own():
    network = NETS["mlp"]()
    proof, _ = prove(network, Method.SDP)
    assert proof.evidence.sections
    assert float(check(network.graph, {}, proof.evidence).upper) == pytest.approx(float(proof.upper))


@pytest.mark.parametrize(("width", "cause"), [(600, "neurons"), (400, "coefficients")])
def test_a_large_model_is_refused(width, cause):
    network = traced((4,), nn.Linear(4, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
    with pytest.raises(certgsvd.InputError, match=f"{cause}.*--method ellipsoid"):
        prove(network, Method.SDP)


def test_a_solver_failure_falls_back_on_block_rules(monkeypatch):
    def fail(*arguments, **options):
        raise cvxpy.SolverError

    monkeypatch.setattr(cvxpy.Problem, "solve", fail)
    network = NETS["mlp"]()
    proof, (note,) = prove(network, Method.SDP)
    assert float(proof.upper) == bound(network, Method.BLOCKS)
    assert "Block rules" in note and "solver failed" in note


def test_a_solver_that_stops_early_is_still_sound(monkeypatch):
    network = NETS["large enough for SCS"]()
    optimum = bound(network, Method.SDP)
    monkeypatch.setitem(sdp.SCS, "max_iters", 25)
    assert 0.999 * optimum <= float(prove(network, Method.SDP)[0].upper) <= bound(network, Method.BLOCKS)


def test_the_command_line_takes_the_method(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nfrom torch import nn\ndef make():\n    torch.manual_seed(0)\n"
        "    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))\n"
    )
    arguments = [f"{tmp_path / 'model.py'}:make", "--input-shape", "3", "--method", "sdp", "--json"]
    result = CliRunner().invoke(app, ["lipschitz", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    answer = json.loads(result.stdout)
    assert answer["method"] == "sdp"
    assert answer["lower"] <= answer["upper"] < answer["block_bound"]
