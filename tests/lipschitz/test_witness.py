import json
import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.enclose_wide import enclose_wide
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.lipschitz import witness
from certgsvd.core.lipschitz.figures import witness_growth
from certgsvd.core.lipschitz.witness import proved_slope
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.load import load
from certgsvd.options import Effort
from certgsvd.search.witness.digits import proved_witness
from certgsvd.search.witness.pairs import find_witness


def vector(*entries):
    return torch.tensor(entries, dtype=torch.float64)


def chain(size, *steps):
    """A graph of activations, given by name, and dense layers, given as (weight, bias)."""
    builder = Builder((size,))
    x = builder.input
    for step in steps:
        x = builder.activation(x, step) if isinstance(step, str) else builder.dense(x, *step)
    return builder.finish(x)


def random_relu_net(width, depth):
    layers = [(torch.randn(width, width) * (2 / width) ** 0.5, torch.randn(width) / 10) for _ in range(depth)]
    return chain(width, *(step for layer in layers for step in (layer, "relu"))), layers


def exact_squared_slope(layers, witness):
    def run(point):
        x = [Fraction(v) for v in point.tolist()]
        for weight, bias in layers:
            rows = zip(weight.tolist(), bias.tolist(), strict=True)
            x = [
                max(sum(Fraction(w) * v for w, v in zip(row, x, strict=True)) + Fraction(b), 0)
                for row, b in rows
            ]
        return x

    def squared_distance(a, b):
        return sum((Fraction(u) - Fraction(v)) ** 2 for u, v in zip(a, b, strict=True))

    rise = squared_distance(run(witness.first), run(witness.second))
    return rise / squared_distance(witness.first.tolist(), witness.second.tolist())


@pytest.mark.parametrize(("width", "depth"), [(6, 3), (16, 45)])
def test_the_slope_found_is_just_below_the_exact_slope_of_its_pair(width, depth):
    graph, layers = random_relu_net(width, depth)
    witness = find_witness(graph, EVERYWHERE, Effort.FAST)
    truth = exact_squared_slope(layers, witness)
    assert 0 < truth * Fraction(99, 100) <= Fraction(witness.slope) ** 2 <= truth
    assert proved_slope(graph, EVERYWHERE, witness.first, witness.second, witness.digits) == witness.slope


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_linear_map_gets_its_top_singular_value(scale, with_bias):
    weight = torch.randn(30, 40, dtype=torch.float64) * scale
    graph = chain(40, (weight, torch.ones(30) if with_bias else None))
    top = float(torch.linalg.svdvals(weight)[0])
    assert top * (1 - 1e-6) <= find_witness(graph, EVERYWHERE, Effort.FAST).slope <= top


@pytest.mark.parametrize("scales", [(1e-30, 1e30), (1e30, 1e-30), (1e30, 1e30), (1e-30, 1e-30)])
def test_extreme_weights_around_a_relu(scales):
    first, second = ((vector(scale)[None], vector(1)) for scale in scales)
    slope = find_witness(chain(1, first, "relu", second), EVERYWHERE, Effort.FAST).slope
    assert 0.99999 <= Fraction(slope) / math.prod(map(Fraction, scales)) <= 1


def test_close_singular_values_are_told_apart():
    rotation = torch.linalg.qr(torch.randn(200, 200, dtype=torch.float64))[0]
    graph = chain(200, (torch.linspace(0.9, 1, 200, dtype=torch.float64)[:, None] * rotation, None))
    assert 1 - 1e-6 <= find_witness(graph, EVERYWHERE, Effort.FAST).slope <= 1


def test_a_function_that_is_zero_everywhere_gets_zero_whatever_autograd_says():
    builder = Builder((1,))
    minus = builder.affine(builder.input, scale=-1.0)
    right, left = (builder.activation(x, "relu") for x in (builder.input, minus))
    graph = builder.finish(builder.add(builder.add(right, builder.affine(left, scale=-1.0)), minus))
    assert find_witness(graph, EVERYWHERE, Effort.BALANCED).slope == 0


@pytest.mark.parametrize(
    "domain",
    [
        Domain(1.0, 2.0),
        Domain(vector(1, 3), vector(2, 3)),
        Domain(center=vector(2, 2), within=1.0),
        Domain(1.0, 5.0, vector(1, 4), 0.5),
    ],
)
def test_the_pair_stays_in_the_domain_and_finds_its_steepest_edge(domain):
    witness = find_witness(chain(2, "tanh"), domain, Effort.FAST)
    assert domain.fitted((2,)).contains(torch.stack([witness.first, witness.second])).all()
    assert 0.9 <= witness.slope * math.cosh(1) ** 2 <= 1


@pytest.mark.parametrize(
    ("domain", "first", "second"),
    [
        (Domain(0.0, 1.0), 0.5, math.nextafter(1, 2)),
        (Domain(center=vector(0), within=1.0), 0.5, math.nextafter(1, 2)),
        (EVERYWHERE, 0.5, 0.5),
        (EVERYWHERE, 0.5, math.nan),
        (EVERYWHERE, 0.5, math.inf),
        (EVERYWHERE, 1e308, -1e308),
    ],
)
def test_a_pair_that_proves_nothing_gets_zero(domain, first, second):
    assert proved_slope(chain(1, (vector(3)[None], None)), domain, vector(first), vector(second), 0) == 0


def test_a_deep_net_of_layer_norms_is_proved_in_one_pass_with_more_digits(monkeypatch):
    """Each LayerNorm caps the float64 ball, which then understates how many digits are missing."""
    builder = Builder((32,))
    x = builder.input
    for _ in range(60):
        x = builder.normalize(builder.dense(x, torch.linalg.qr(torch.randn(32, 32)).Q), 1e-5, centered=False)
    graph, passes = builder.finish(x), []
    monkeypatch.setattr(witness, "enclose_wide", lambda *args: passes.append(args) or enclose_wide(*args))
    pair = torch.randn(32, dtype=torch.float64) + 1e-6 * torch.randn(2, 32, dtype=torch.float64)
    estimate = evaluate(graph, pair).diff(dim=0).norm() / pair.diff(dim=0).norm()
    assert proved_witness(graph, EVERYWHERE, *pair).slope == pytest.approx(float(estimate), rel=1e-2)
    assert len(passes) == 1


def test_a_seed_repeats_and_more_effort_finds_no_less():
    graph, _ = random_relu_net(8, 3)
    fast, again, balanced = (
        find_witness(graph, EVERYWHERE, Effort(e), 3) for e in ("fast", "fast", "balanced")
    )
    assert torch.equal(fast.first, again.first) and torch.equal(fast.second, again.second)
    assert balanced.slope >= fast.slope > 0


def test_growth_follows_the_pair_node_by_node():
    graph = chain(1, (vector(100)[None], None), (vector(-1e-3)[None], None), "relu")
    assert witness_growth(graph, vector(1, 3)[:, None]) == pytest.approx({0: 0, 1: 2, 2: -1})
    assert witness_growth(graph, vector(1, 1)[:, None]) == {}


@pytest.mark.parametrize(("name", "effort"), [("acasxu_1_1", Effort.BALANCED), ("mnist_256x4", Effort.FAST)])
def test_real_models_reach_half_of_the_reference_witness(corpus, name, effort):
    reference = json.loads((corpus / "reference.json").read_text())[name]
    witness = find_witness(load(str(corpus / f"{name}.onnx")).graph, EVERYWHERE, effort)
    assert reference["witness"] / 2 <= witness.slope <= reference["ellipsoid_trial"]
