"""auto_LiRPA as an engine, and as the independent reference for our own CROWN."""

import importlib.util
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd.core.crown.region import Region
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain
from certgsvd.frontends import layers
from certgsvd.search.auto_lirpa import INSTALL_COMMAND, AutoLirpa, compatibility
from tests.conftest import require
from tests.crown import passes
from tests.nets import build, classifier_of, mlp, random_layers

NORMS = [2, math.inf]
# auto_LiRPA computes in float32 and rounds to nearest.
ITS_ROUNDING = 1e-4


@pytest.fixture
def installed():
    require(importlib.util.find_spec("auto_LiRPA"), f"auto_LiRPA is missing: {INSTALL_COMMAND}")


def dense(b, x, outputs=3):
    weight = torch.randn(outputs, x.size) / x.size**0.5
    return b.dense(b.reshape(x, (1, x.size)), weight, torch.randn(outputs) / 4)


def conv(b, x, taps=3, stride=1, margin=(1, 1), dilation=1, groups=1):
    weight = torch.randn(4, x.shape[1] // groups, taps, taps) / (taps * x.shape[1] ** 0.5)
    geometry = {"stride": [stride] * 2, "dilation": [dilation] * 2, "margins": [margin] * 2}
    return layers.conv(b, x, weight, torch.randn(4) / 4, groups=groups, **geometry)


def relu(b, x):
    return b.activation(x, "relu")


def max_pool(b, x, taps=2, stride=2):
    windows = [layers.sliding_windows(b, size, taps, stride, 1, (0, 0), False) for size in x.shape[2:]]
    return layers.max_pool(b, x, windows)


def scaled(b, x, shape):
    return b.affine(x, center=torch.randn(shape) / 4, scale=torch.randn(shape), divisor=2.0, shift=0.1)


def residual(b, x):
    x = relu(b, scaled(b, conv(b, x, stride=2), (4, 1, 1)))
    return relu(b, b.add(x, conv(b, relu(b, conv(b, x)))))


def image_net(body):
    return lambda: build((2, 7, 7), lambda b, x: dense(b, body(b, b.reshape(x, (1, 2, 7, 7)))))


REFERENCE_NETS = {
    "mlp": lambda: mlp(*random_layers(6, 16, 16, 16, 3)),
    "sigmoid": lambda: mlp(*random_layers(6, 16, 16, 3), kind="sigmoid"),
    "conv": image_net(lambda b, x: relu(b, conv(b, relu(b, conv(b, x)), stride=2, margin=(0, 0)))),
    "residual": image_net(residual),
    "max-pool": image_net(lambda b, x: relu(b, conv(b, max_pool(b, relu(b, conv(b, x)))))),
}
OTHER_NETS = {
    "tanh": image_net(lambda b, x: b.activation(conv(b, b.activation(conv(b, x), "tanh")), "tanh")),
    "leaky": image_net(lambda b, x: relu(b, conv(b, b.activation(conv(b, x), "leaky_relu", 0.1)))),
    "relu first": image_net(lambda b, x: relu(b, conv(b, relu(b, x)))),
    "skip from input": image_net(lambda b, x: relu(b, b.add(x, scaled(b, x, (2, 7, 7))))),
    "normalised": image_net(lambda b, x: relu(b, conv(b, scaled(b, x, (2, 1, 1))))),
    "grouped, dilated": image_net(lambda b, x: relu(b, conv(b, relu(b, conv(b, x)), dilation=2, groups=2))),
    "uneven padding": image_net(lambda b, x: relu(b, conv(b, relu(b, conv(b, x, margin=(0, 1)))))),
    "concat": image_net(lambda b, x: relu(b, conv(b, b.concat([x, relu(b, conv(b, x))], 1)))),
    "gather": image_net(lambda b, x: relu(b, b.rearrange(relu(b, conv(b, x)), lambda at: at.flip(2)))),
    "mean": image_net(lambda b, x: relu(b, layers.reduce_sum(b, relu(b, conv(b, x)), [2, 3], True, True))),
    "linear": lambda: mlp(*random_layers(6, 3)),
}


def problem(network, norm, radius=0.1, domain=None):
    """Three samples with different radii, and two margins for each."""
    centers = torch.rand(3, *network.input_shape, dtype=torch.float64) - 0.5
    radii = torch.tensor([0.2, 0.5, 1.0], dtype=torch.float64) * radius * (4 if norm == 2 else 1)
    region = Region(centers, radii, norm, (domain or Domain()).fitted(network.input_shape))
    return region, torch.randn(3, 2, network.output_size, dtype=torch.float64)


def attacked(network, region, specs):
    """Margins at points of the region that Frank-Wolfe steps find."""
    found = []
    for spec in specs.unbind(1):
        x = region.centers
        for step in range(8):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad((network(x) * spec).sum(), x)
            length = per_sample(slope.flatten(1).norm(dim=1) + 1e-30, x)
            direction = slope / length if region.norm == 2 else slope.sign()
            x = x.lerp(region.centers - per_sample(region.radii, x) * direction, 2 / (step + 2))
        found.append((network(x) * spec).sum(1).detach())
    return torch.stack(found, 1)


@pytest.mark.parametrize("name", REFERENCE_NETS)
def test_our_checked_crown_agrees_with_it_or_beats_it(installed, name):
    network = REFERENCE_NETS[name]()
    engine = AutoLirpa(network.graph, optimised=False)
    for norm in NORMS:
        region, specs = problem(network, norm)
        theirs = engine.margin_bounds(region, specs)
        ours = passes.margin_bounds(network.graph, region, specs, arithmetic="real")
        assert theirs.dtype == torch.float64 and theirs.isfinite().all()
        assert (ours >= theirs - ITS_ROUNDING).all()
        assert (ours <= attacked(network, region, specs)).all()


@pytest.mark.parametrize("name", REFERENCE_NETS | OTHER_NETS)
def test_its_bounds_hold_and_close_in_on_the_value(installed, name):
    network = (REFERENCE_NETS | OTHER_NETS)[name]()
    engine = AutoLirpa(network.graph, optimised=False)
    for norm in NORMS:
        region, specs = problem(network, norm)
        assert (engine.margin_bounds(region, specs) <= attacked(network, region, specs) + ITS_ROUNDING).all()
        region, specs = problem(network, norm, radius=1e-3)
        gap = attacked(network, region, specs) - engine.margin_bounds(region, specs)
        assert gap.min() > -ITS_ROUNDING and gap.max() < 5e-3


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", REFERENCE_NETS)
def test_crown_optimized_beats_crown(installed, name, norm):
    network = REFERENCE_NETS[name]()
    region, specs = problem(network, norm, radius=0.3)
    plain = AutoLirpa(network.graph, optimised=False).margin_bounds(region, specs)
    with torch.no_grad():
        optimised = AutoLirpa(network.graph, optimised=True).margin_bounds(region, specs)
    least = attacked(network, region, specs)
    assert (optimised >= plain - ITS_ROUNDING).all() and (optimised <= least + ITS_ROUNDING).all()
    assert (least - optimised).sum() < 0.97 * (least - plain).sum()


@pytest.mark.parametrize("optimised", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_a_linear_model_gets_its_closed_form_for_each_radius(installed, norm, optimised):
    weights, biases = random_layers(6, 3)
    network = mlp(weights, biases)
    region, specs = problem(network, norm)
    slopes = (specs @ weights[0]).norm(p=2 if norm == 2 else 1, dim=2)
    exact = (specs @ network(region.centers)[..., None])[..., 0] - region.radii[:, None] * slopes
    bounds = AutoLirpa(network.graph, optimised, chunk=2).margin_bounds(region, specs)
    assert (bounds - exact).abs().max() < ITS_ROUNDING


def test_optimising_copes_with_stable_neurons_and_a_shorter_last_chunk(installed):
    network = REFERENCE_NETS["mlp"]()
    region, specs = problem(network, math.inf, radius=0.0)
    bounds = AutoLirpa(network.graph, optimised=True, chunk=2).margin_bounds(region, specs)
    assert (bounds - attacked(network, region, specs)).abs().max() < ITS_ROUNDING


def test_a_trained_model_gains_from_our_crown_and_from_optimising(installed, corpus):
    graph = certgsvd.load(corpus / "mnist_256x4.onnx").graph
    with np.load(corpus / "mnist.npz") as data:
        x = torch.from_numpy(data["x"][:2]).double().view(2, *graph.input.shape)
        specs = classifier_of(graph).margins(torch.from_numpy(data["y"][:2]))
    region = Region(x, x.new_full((2,), 0.015), math.inf)
    plain, optimised = (AutoLirpa(graph, choice).margin_bounds(region, specs) for choice in (False, True))
    assert (passes.margin_bounds(graph, region, specs, arithmetic="real") >= plain - ITS_ROUNDING).all()
    assert (optimised >= plain - ITS_ROUNDING).all() and (optimised - plain).max() > 0.01


@pytest.mark.parametrize("norm", NORMS)
def test_the_domain_cuts_a_large_ball(installed, norm):
    network = mlp([[[1.0, -2.0]]])
    region, _ = problem(network, norm, radius=100.0, domain=Domain(-0.5, 0.5))
    bounds = AutoLirpa(network.graph, optimised=False).margin_bounds(region, torch.ones(3, 1, 1))
    assert bounds.flatten().tolist() == [-1.5] * 3


def test_its_rounding_is_unsound_where_ours_is_not(installed):
    biases = [torch.zeros(3), torch.tensor([1.05])]
    network = mlp([[[1.0], [1e4], [1e4]], [[-1.0, 1e4, -1e4]]], biases)
    one = torch.ones(1, 1, dtype=torch.float64)
    region, specs = Region(one, one[0] / 2, math.inf), one[None]
    least = float(network(1.5 * one))
    assert least == pytest.approx(-0.45)
    assert float(AutoLirpa(network.graph, False).margin_bounds(region, specs)) == pytest.approx(1.05)
    for arithmetic in ("real", "float32"):
        assert float(passes.margin_bounds(network.graph, region, specs, arithmetic=arithmetic)) <= least


def test_an_overflow_is_no_bound(installed):
    network = mlp([[[1e30]], [[1e30]], [[1.0]]])
    one = torch.ones(1, 1, dtype=torch.float64)
    bound = AutoLirpa(network.graph, False).margin_bounds(Region(one, one[0] / 2, math.inf), one[None])
    assert float(bound) == -math.inf


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: b.activation(x, "gelu"),
        lambda b, x: b.activation(x, "leaky_relu", 2.0),
        lambda b, x: b.normalize(x, 1e-5, True),
        lambda b, x: max_pool(b, x, taps=3, stride=2),
    ],
)
def test_an_op_that_it_cannot_take_points_to_the_default_engine(installed, body):
    with pytest.raises(UnsupportedModel, match=r"layer 'layer'.*default engine"):
        AutoLirpa(image_net(body)().graph, optimised=False)


def test_its_own_failure_points_to_the_default_engine(installed):
    network = OTHER_NETS["grouped, dilated"]()
    with pytest.raises(InputError, match=r"auto_LiRPA failed.*default engine"):
        AutoLirpa(network.graph, False, conv_mode="patches").margin_bounds(*problem(network, math.inf))


def test_without_the_package_the_message_holds_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "auto_LiRPA", None)
    monkeypatch.setattr(compatibility, "load", compatibility.load.__wrapped__)
    with pytest.raises(InputError, match=r"pip install --no-deps auto_LiRPA==0\.3") as caught:
        AutoLirpa(REFERENCE_NETS["mlp"]().graph, optimised=False)
    assert str(caught.value).endswith(INSTALL_COMMAND)


FIRST_USE = """
import io, logging, sys, warnings
import torch, torch._dynamo, torch.onnx.symbolic_helper, torch.onnx.utils
from certgsvd.search.auto_lirpa import AutoLirpa
from certgsvd.core.crown.region import Region
from tests.crown import passes
from tests.nets import mlp, random_layers

def state():
    file, end = io.BytesIO(), torch.zeros(1, requires_grad=True)
    torch.onnx.export(torch.nn.Softmax(1), torch.ones(1, 2, 2), file, dynamo=False)
    profiling = torch._C._jit_set_profiling_executor(True), torch._C._jit_set_profiling_mode(True)
    return (
        list(warnings.filters), list(logging.root.handlers), profiling, file.getvalue(),
        hasattr(torch._C.Node, "__getitem__"), hasattr(torch.onnx.symbolic_helper, "_set_opset_version"),
        "numpy.lib.arraysetops" in sys.modules, torch.autograd.grad(end.clamp(0, 1), end)[0].item(),
        torch.is_grad_enabled(), torch.get_rng_state().tolist(),
    )

graph, x = mlp(*random_layers(2, 4, 2)).graph, torch.ones(1, 2).double()
before = state()
print("start", file=sys.stderr)
AutoLirpa(graph, True).margin_bounds(Region(x, x[:, 0], 2), x[None])
print("end", file=sys.stderr)
assert state() == before
"""


def test_first_use_prints_nothing_and_leaves_the_process_as_it_was(installed, pytestconfig):
    run = subprocess.run(
        [sys.executable, "-c", FIRST_USE], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    assert "start\nend\n" in run.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", REFERENCE_NETS)
def test_cuda_agrees_with_the_cpu(installed, name, norm):
    network = REFERENCE_NETS[name]()
    region, specs = problem(network, norm)
    there = Region(region.centers.cuda(), region.radii.cuda(), norm)
    bounds = AutoLirpa(network.graph.to(torch.device("cuda")), False).margin_bounds(there, specs.cuda())
    expected = AutoLirpa(network.graph, False).margin_bounds(region, specs)
    assert bounds.is_cuda and torch.allclose(bounds.cpu(), expected, atol=1e-2)
