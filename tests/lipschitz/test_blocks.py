"""Block rules against dense Jacobians, and on the cases that other tools have got wrong."""

import math
import random

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn

import certgsvd
from certgsvd.analyses.lipschitz.formula import describe
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.core.lipschitz.figures import figures_of
from certgsvd.core.lipschitz.output import block_ellipsoid, coordinate_gains
from certgsvd.frontends import layers
from certgsvd.search.ellipsoids import matrices as search_matrices
from certgsvd.search.ellipsoids.matrices import block_bounds
from tests.nets import build, jacobian, mlp, random_layers, steepest_jacobian


def block_bound(network):
    return float(compose(block_bounds(network.graph, {}))[network.graph.output.index])


def exact_norm(network):
    return steepest_jacobian(network, count=1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_weight(layer, weight):
    layer.weight.data.copy_(torch.as_tensor(weight))
    return layer


def tiny_variance():
    norm = nn.BatchNorm1d(2, eps=1e-12)
    norm.running_var.copy_(torch.tensor([1.0, 2.0**-60]))
    return norm


def relu_on_a_view(x):
    base = x * 1.0
    base.view(len(x), -1).relu_()
    return base - x


ORTHOGONAL = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q

# A module, its input's shape, its true constant or a little less, and the most that block rules may give.
KNOWN = {
    "weight 1e-5": (with_weight(nn.Linear(1, 1), 1e-5), (1,), 0.9999999e-5, 1.000001e-5),
    "weight 1e-30": (with_weight(nn.Linear(1, 1), 1e-30), (1,), 0.9999999e-30, 1.000001e-30),
    "all-ones kernel": (with_weight(nn.Conv2d(1, 1, 3, padding=1), 1.0), (1, 40, 40), 8.96, 9.000001),
    "overlapping max-pool": (nn.MaxPool2d(3, 2, 1), (1, 8, 8), 2, 2),
    "dilated max-pool": (nn.MaxPool1d(3, 2, dilation=2), (1, 12), 3**0.5, 1.73206),
    "x + x": (Function(lambda x: x + x), (3,), 2, 2),
    "cat([x, x])": (Function(lambda x: torch.cat([x, x], 1)), (3,), 2**0.5, 1.41422),
    "orthogonal": (with_weight(nn.Linear(8, 8), ORTHOGONAL * 1.0001), (8,), 1.000099, 1.000101),
    "tiny variance": (tiny_variance(), (2,), 999_999, 1_000_001),
    "gelu": (nn.GELU(), (3,), 1.128904, 1.128905),
    "relu on a view": (Function(relu_on_a_view), (2, 2), 1, 2),
    "softmax": (nn.Softmax(1), (4,), 0.5, 0.5),
    "log-softmax": (nn.LogSoftmax(1), (4,), 2, 2),
    "layer norm": (nn.LayerNorm(4, eps=0.01), (4,), 9.9999999, 10.000001),
}


@pytest.mark.parametrize("case", KNOWN)
def test_known_constants(case):
    module, shape, least, most = KNOWN[case]
    network = certgsvd.trace(module.eval(), torch.zeros(1, *shape))
    assert least <= block_bound(network) <= most
    assert least <= certgsvd.lipschitz(network, effort="fast").upper <= most * 1.000001


@pytest.mark.parametrize(
    "body, point, scale",
    [
        (lambda b, x: b.softmax(x, 0), [0, 0, -50, -50], 1),
        (lambda b, x: b.softmax(x, 0, log=True), [50, 0, 0, 0], 1),
        (lambda b, x: b.normalize(x, 0.01, True), [3, 3, 3, 3], 0.1),
        (lambda b, x: b.normalize(x, 0.01, False), [0, 0, 0, 0], 0.1),
    ],
)
def test_rules_for_rows_are_reached(body, point, scale):
    network = build((4,), body)
    reached = float(torch.linalg.matrix_norm(jacobian(network, torch.tensor(point).double()), 2))
    assert steepest_jacobian(network, scale=scale) <= block_bound(network) == pytest.approx(reached)


def random_convolution(seed):
    choose = random.Random(seed)
    rank, groups = choose.choice([1, 1, 2, 2, 3]), choose.choice([1, 2])
    taps, stride, dilation = (
        [choose.randint(1, 3 if rank < 3 else 2) for _ in range(rank)] for _ in range(3)
    )
    margins = [(choose.randint(0, 3), choose.randint(0, 3)) for _ in range(rank)]
    space = [
        (k - 1) * d + choose.randint(1, 5 if rank < 3 else 2) for k, d in zip(taps, dilation, strict=True)
    ]
    mode = choose.choice(["constant", "constant", "transposed", "circular", "replicate", "reflect"])
    weight = torch.randn(2 * groups, 2, *taps, dtype=torch.float64)
    options = {"stride": stride, "dilation": dilation, "margins": [(0, 0)] * rank, "groups": groups}

    def body(builder, x):
        x = builder.affine(x, scale=torch.randn(2 * groups, *[1] * rank))
        if mode == "transposed":
            return layers.conv_transpose(builder, x, weight, None, **options)
        x = layers.conv(
            builder, layers.pad(builder, x, [(0, 0), (0, 0), *margins], mode), weight, None, **options
        )
        return builder.affine(x, scale=torch.randn(2 * groups, *[1] * rank), divisor=3.0, eps=1e-5)

    return build((1, 2 * groups, *space), body)


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_by_matrix_and_by_frequency(seed, monkeypatch):
    network = random_convolution(seed)
    exact = exact_norm(network)
    assert exact <= block_bound(network) <= exact * (1 + 1e-8)
    monkeypatch.setattr(search_matrices, "MATRIX_SIDE", 0)
    assert exact <= block_bound(network)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("mode, excess", [("circular", 1e-9), ("zeros", 0.06)])
def test_the_frequency_bound_is_tight(stride, mode, excess, monkeypatch):
    monkeypatch.setattr(search_matrices, "MATRIX_SIDE", 0)
    norm = with_weight(nn.BatchNorm2d(3), [1, 5, 0.1])
    module = nn.Sequential(nn.Conv2d(2, 3, 3, stride, 1, padding_mode=mode), norm).eval()
    network = certgsvd.trace(module, torch.zeros(1, 2, 12, 12))
    assert 1 <= block_bound(network) / exact_norm(network) <= 1 + excess


def test_an_asymmetric_pad_before_a_convolution(monkeypatch):
    monkeypatch.setattr(search_matrices, "MATRIX_SIDE", 0)
    kernel = torch.tensor([[[1.0, -1.0, 1.0]]])
    network = certgsvd.trace(Function(lambda x: F.conv1d(F.pad(x, (4, 0)), kernel)), torch.zeros(1, 1, 3))
    assert exact_norm(network) <= block_bound(network) <= 3.000001


def tangle(width=3, depth=30):
    """Every layer reads the two before it, so that the written-out formula would double with each."""

    def body(builder, x):
        before = x
        for layer in range(depth):
            builder.layer = f"<{layer % 7}>"
            joined = builder.concat([x, before], 0) if layer % 3 == 0 else builder.add(x, before)
            before, x = x, builder.activation(builder.dense(joined, torch.randn(width, joined.size)), "gelu")
        return x

    return build((width,), body)


def test_the_formula_is_small_and_evaluates_to_the_bound():
    network = tangle()
    formula = describe(figures_of(block_bounds(network.graph, {}), {}, {}).blocks)
    values = {block.symbol: sympy.Float(block.bound, 30) for block in formula.blocks}
    assert len(values) == len(formula.blocks) == 60
    for symbol, definition in formula.definitions.items():
        values[symbol] = definition.xreplace(values).evalf(30)
    assert float(formula.expression.xreplace(values)) == pytest.approx(block_bound(network), rel=1e-12)
    assert len(str(formula)) < 40 * len(network.graph.nodes)
    assert steepest_jacobian(network, count=3) <= block_bound(network)


def test_a_residual_formula_and_its_costs():
    def body(builder, x):
        for builder.layer, weight in (("stem", 2.0), ("branch", 9.0)):
            skip, x = x, builder.activation(builder.dense(x, torch.tensor([[weight]])), "relu")
        return builder.add(skip, x)

    graph = build((1,), body).graph
    formula = describe(figures_of(block_bounds(graph, {}), {}, {}).blocks)
    assert str(formula) == "L_stem*(L_branch + 1)"
    decades = [block.decades for block in formula.blocks if block.op == "Dense"]
    assert decades == pytest.approx([math.log10(2), 0.9 * math.log10(9)])


def test_two_thousand_layers_pass_float64s_range():
    graph = mlp([torch.tensor([[10.0]])] * 2000).graph
    units = block_bounds(graph, {})
    bound = compose(units)[graph.output.index]
    assert float(bound) == math.inf and 2000 <= bound.log10 <= 2000.000001
    assert len(describe(figures_of(units, {}, {}).blocks).expression.args) == 2000


def test_constants_of_outputs_and_margins():
    (weight,), _ = random_layers(5, 3)
    network = build((5,), lambda b, x: b.dense(b.activation(x, "sigmoid"), weight))
    ellipsoid = block_ellipsoid(network.graph, block_bounds(network.graph, {}))
    for proved, exact in (
        (ellipsoid.output_constants(), weight.norm(dim=1) / 4),
        (ellipsoid.margin_constants(), (weight[:, None] - weight).norm(dim=2) / 4),
    ):
        assert (exact <= proved).all() and torch.allclose(proved, exact, rtol=1e-8)


def test_gains_look_through_a_final_activation():
    (weight,), _ = random_layers(5, 3)
    graph = build((5,), lambda b, x: b.activation(b.dense(x, weight), "sigmoid")).graph
    gains, exact = coordinate_gains(graph, block_bounds(graph, {}), {}), weight.norm(dim=1) / 4
    assert (exact <= gains).all() and torch.allclose(gains, exact, rtol=1e-12)
