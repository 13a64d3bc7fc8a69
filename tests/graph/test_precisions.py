"""TF32 and 16-bit execution, against torch's kernels and against sums built to lose the most."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certgsvd
from certgsvd.core.crown.region import Region
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import walk
from tests.crown.passes import node_ranges
from tests.crown.zoo import ZOO, graph_of
from tests.graph.test_execution import errors_at, output_error
from tests.graph.test_execution_runtimes import KERNELS, WIDTH, hostile_rows
from tests.nets import build, mlp
from tests.radii.test_rules import as_released

HALVES = pytest.mark.parametrize("half", ["float16", "bfloat16"])


def truncated(values):
    """To TF32's 11 bits."""
    return (values.float().view(torch.int32) & -(2**13)).view(torch.float32).double()


@HALVES
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_stays_within_its_error(name, half):
    body, in_torch, *_ = KERNELS[name]
    graph, x = build((WIDTH,), body).graph, hostile_rows().to(getattr(torch, half))
    x = x[x.isfinite().all(1)]
    error, exact = errors_at(graph, x, half)[-1], evaluate(graph, x.double())
    assert error.isfinite().any() or (half == "bfloat16" and "norm" in name) or "softmax" in name
    assert (((in_torch(x) - exact).abs() <= error) | error.isinf()).all()


SPELLED = {
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "silu": lambda x: x * torch.sigmoid(x),
    "mish": lambda x: x * torch.tanh(F.softplus(x)),
    "hardswish": lambda x: x * F.relu6(x + 3) / 6,
}


@HALVES
@pytest.mark.parametrize("kind", SPELLED)
def test_a_spelled_out_curve_stays_within_its_error_at_every_number(kind, half):
    x = torch.arange(-(2**15), 2**15).short().view(getattr(torch, half))
    graph, x = build((1,), lambda b, x: b.activation(x, kind)).graph, x[x.isfinite()][:, None]
    error = errors_at(graph, x, half)[-1]
    assert error[x.abs() < 1000].isfinite().all()
    assert (((SPELLED[kind](x) - evaluate(graph, x.double())).abs() <= error) | error.isinf()).all()


@HALVES
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("scale", [1e-6, 1.0, 300.0])
def test_each_node_s_result_is_within_its_error(name, scale, half):
    graph, dtype = graph_of(name), getattr(torch, half)
    x = (scale * torch.randn(8, *graph.input.shape)).to(dtype)
    executed = {node.index: v.double() for node, v in walk(graph.to(dtype=dtype), VALUE_RULES, x)}
    ranges, lost = {index: (value, value) for index, value in executed.items()}, torch.zeros(8, dtype=bool)
    for node in graph.nodes[1:]:
        if getattr(node.op, "executed_error", None) is not None:
            return
        exact = VALUE_RULES[type(node.op)](node, *(executed[index] for index in node.inputs))
        error = execution_error(graph, node, ranges, half)
        lost |= error.isinf().flatten(1).any(1)
        assert ((executed[node.index] - exact).abs() <= error)[~lost].all()


@HALVES
@pytest.mark.parametrize("scale", [1e-4, 1.0])
def test_a_module_in_half_stays_within_the_ranges(half, scale):
    layers = [nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 4, 5), nn.AvgPool2d(3)]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 300), nn.Tanh(), nn.Linear(300, 3)).eval()
    graph, x = certgsvd.trace(module, torch.zeros(1, 2, 8, 8)).graph, scale * torch.randn(16, 2, 8, 8)
    region, dtype = Region(x.double(), torch.zeros(16).double(), math.inf), getattr(torch, half)
    low, high = node_ranges(graph, region, arithmetic=half, work=0)[graph.output.index]
    with torch.no_grad():
        runs = [copy.deepcopy(module).to(dtype)(x.to(dtype))]
        with torch.autocast("cpu", dtype):
            runs.append(module(x))
    assert all(((low[:, 0] <= y) & (y <= high[:, 0])).all() for y in runs) and (high - low).isfinite().all()


def test_truncated_factors_nearly_reach_the_tf32_bound():
    almost = torch.full((1, 8), 1 + 2.0**-10 - 2.0**-23)
    graph = mlp([almost]).graph
    lost = almost.double().square().sum() - truncated(almost).square().sum()
    assert lost <= errors_at(graph, almost, "tf32")[-1] <= 1.01 * lost


@HALVES
def test_a_split_sum_nearly_reaches_the_bound(half):
    """Each slice of 32 terms is lost when it is added to the stored total."""
    dtype = getattr(torch, half)
    unit, slices = torch.finfo(dtype).eps / 2, 20
    x = torch.cat([torch.ones(1), torch.zeros(31), torch.full((32 * slices,), unit / 32)]).double()
    total = torch.zeros((), dtype=dtype)
    for part in x.split(32):
        total = (total + part.sum()).to(dtype)
    lost = x.sum() - total
    assert lost <= errors_at(mlp([torch.ones(1, len(x))]).graph, x[None], half)[-1] <= 1.8 * lost


def test_float16_overflows_inside_a_sum_that_cancels():
    graph, x = mlp([torch.tensor([[100.0, -100.0]])]).graph, torch.tensor([[700.0, 700.0]])
    assert errors_at(graph, x, "float16")[-1] == math.inf > errors_at(graph, x, "bfloat16")[-1]
    assert errors_at(graph, x / 10, "float16")[-1] < math.inf


def test_float16_overflows_in_a_folded_weight():
    graph = build((1,), lambda b, x: b.affine(b.dense(x, torch.tensor([[300.0]])), scale=300.0)).graph
    assert output_error(graph, torch.tensor([[1e-6]]), "float16") == math.inf


def test_float16_overflows_in_the_squares_of_a_norm():
    graph = build((2,), lambda b, x: b.normalize(x, 1e-5, False)).graph
    errors = errors_at(graph, torch.tensor([[300.0, 1], [3, 1]]), "float16")[-1]
    assert errors.isinf().all(1).tolist() == [True, False]


@pytest.mark.parametrize("folded", [False, True])
def test_float16_loses_a_subnormal_weight(folded):
    def body(b, x):
        y = b.dense(x, torch.full((1, 8), 2.0**-12 if folded else 2.0**-25))
        return b.affine(y, scale=2.0**-13) if folded else y

    graph, x = build((8,), body).graph, torch.full((1, 8), 1000.0)
    assert torch.tensor(2.0**-25).half() == 0
    assert output_error(graph, x, "float16") >= evaluate(graph, x.double())


def test_float16_loses_the_squares_of_a_length():
    graph, x = build((64,), lambda b, x: b.length(x)).graph, torch.full((1, 64), 2.0**-13)
    assert x.half().square().sum() == 0 and errors_at(graph, x, "float16")[-1] >= x.norm()


def test_float16_loses_the_share_under_a_logarithm():
    graph, x = build((2,), lambda b, x: b.softmax(x, 0, log=True)).graph, torch.tensor([[-9.0, 9.0]])
    assert (
        x.half().softmax(1).log()[0, 0] == -math.inf and errors_at(graph, x, "float16")[-1][0, 0] == math.inf
    )


def in_half(network, *dtypes):
    return dataclasses.replace(network, dtypes=frozenset(dtypes))


@HALVES
def test_the_default_arithmetic_is_the_model_s_own(half):
    """At 1000, a 16-bit number cannot hold the bias that decides the class."""
    single = mlp([torch.eye(2)], [torch.tensor([0, 0.2])])
    network, x = in_half(single, getattr(torch, half)), torch.tensor([[1000.0, 1000.0], [0.0, 1.0]])
    radii = certgsvd.radius(network, x, effort="fast")
    assert radii.arithmetic == half and radii.radius[0] == 0 and 0.8 < radii.radius[1] < 1.2 / 2**0.5
    certgsvd.verify(radii.certificate(), network)
    widened = certgsvd.radius(network, x, arithmetic="float32", effort="fast")
    assert widened.radius[0] > 0.1
    certgsvd.verify(widened.certificate(), network)
    with pytest.raises(certgsvd.InvalidCertificate, match="half precision"):
        certgsvd.verify(as_released(widened.certificate()), network)


def test_two_half_types_are_refused():
    with pytest.raises(certgsvd.InputError, match="both float16 and bfloat16"):
        certgsvd.radius(in_half(mlp([torch.eye(2)]), torch.float16, torch.bfloat16), torch.eye(2))


@pytest.mark.parametrize("norm", [2, "inf"])
def test_each_coarser_arithmetic_costs_some_radius(norm):
    network, x = mlp([torch.eye(2), torch.eye(2)]), torch.tensor([[2.0, 1.0]])
    order = ("real", "float32", "tf32", "float16", "bfloat16")
    radii = [float(certgsvd.radius(network, x, norm=norm, arithmetic=a).radius) for a in order]
    assert radii[1:] == sorted(radii[1:], reverse=True) and 0.5 * radii[0] < radii[-1] < 0.95 * radii[0]


@pytest.mark.parametrize("arithmetic", ["tf32", "float16"])
def test_a_rule_for_float32_serves_no_other_arithmetic(arithmetic):
    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    certgsvd.register_rule(Sine, lipschitz=1.0)
    network = certgsvd.trace(nn.Sequential(Sine(), nn.Linear(2, 2)), torch.zeros(1, 2))
    with pytest.raises(certgsvd.UnsupportedModel, match="--arithmetic float32"):
        certgsvd.radius(network, torch.eye(2), arithmetic=arithmetic, effort="fast")


@HALVES
def test_a_transposed_convolution_may_store_its_sum_after_every_tap(half):
    dtype, layer = (
        getattr(torch, half),
        nn.ConvTranspose2d(1, 1, 5, padding=4, bias=False).requires_grad_(False),
    )
    layer.weight.fill_(torch.finfo(dtype).eps / 2)[0, 0, 0, 0] = 1
    graph, x = certgsvd.trace(layer, torch.zeros(1, 1, 5, 5)).graph, torch.ones(1, 1, 5, 5)
    total = torch.zeros((), dtype=dtype)
    for tap in layer.weight.flatten().to(dtype):
        total += tap
    lost = evaluate(graph, x.double()) - total
    assert lost <= output_error(graph, x, half) <= 1.7 * lost
    assert (layer.to(dtype)(x.to(dtype)) - evaluate(graph, x.double())).abs() <= lost


@HALVES
def test_a_pool_in_three_dimensions_may_add_up_in_16_bits(half):
    pool, x = nn.AdaptiveAvgPool3d((3, 1, 1)), torch.full((1, 1, 4, 12, 12), 0.7)
    graph = certgsvd.trace(pool, x).graph
    lost = (pool(x.to(getattr(torch, half))).flatten(1) - evaluate(graph, x.double())).abs()
    assert (lost <= output_error(graph, x, half).nan_to_num(math.inf)).all()
