"""The many-digit enclosures, held against mpmath at 1,500 bits."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import torch

from certgsvd.core.graph.activations import LOCAL
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.graph.enclose_wide import WIDE_CURVES, enclose_wide
from certgsvd.core.rigor import wide_polynomials
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.wide import BITS, HALF, MOST_TERMS, Wide, product
from certgsvd.core.rigor.wide_functions import clamp, exp, inverse_root, normal_cdf
from certgsvd.core.rigor.wide_polynomials import polynomial
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from certgsvd.search.witness.digits import proved_witness


@pytest.fixture(autouse=True)
def many_bits():
    with mpmath.workprec(1500):
        yield


def each(function, values):
    return np.vectorize(function, otypes=[object])(values)


def exact(tensor):
    return each(mpmath.mpf, tensor.double().numpy())


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def midpoint(wide):
    places = enumerate(wide.digits)
    return sum(exact(digit) * mpmath.ldexp(1, wide.exponent + BITS * place) for place, digit in places)


def assert_holds(wide, truth, width=math.inf):
    assert all(digit.abs().max() <= HALF for digit in wide.digits)
    assert (abs(midpoint(wide).ravel() - truth.ravel()) <= exact(wide.rad).ravel()).all()
    ball = wide.ball()
    assert (abs(exact(ball.mid).ravel() - truth.ravel()) <= exact(ball.rad).ravel()).all()
    assert float(wide.rad.max()) <= width * abs(truth).max()


def check(builder, output, x, truth):
    graph = builder.finish(output)
    assert_holds(enclose_wide(graph, x[None], 3), truth)
    assert_holds(enclose_wide(graph, x[None], 12), truth, 2.0**-150)


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


CURVES = {
    "relu": ((), lambda x: max(x, 0)),
    "leaky_relu": ((-0.3,), lambda x: x if x > 0 else x * -0.3),
    "clamp": ((-0.7, math.inf), lambda x: max(x, mpmath.mpf(-0.7))),
    "hardswish": ((), lambda x: x * min(max(x + 3, 0), 6) / 6),
    "elu": ((1.3,), lambda x: x if x > 0 else 1.3 * mpmath.expm1(x)),
    "sigmoid": ((), sigmoid),
    "tanh": ((), mpmath.tanh),
    "sin": ((), mpmath.sin),
    "cos": ((), mpmath.cos),
    "silu": ((), lambda x: x * sigmoid(x)),
    "gelu": ((), lambda x: x * mpmath.ncdf(x)),
    "gelu_tanh": (
        (),
        lambda x: x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + x**3 * 44715 / 10**6))) / 2,
    ),
    "mish": ((), lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x)))),
}


@pytest.mark.parametrize("kind", [kind for kind in WIDE_CURVES if kind not in LOCAL])
def test_activations(kind):
    parameters, function = CURVES[kind]
    x = torch.cat([9 * randn(30), torch.tensor([0, 1e-40, -1e-40, 9, -9, 130, -130, 3000, -3000])])
    builder = Builder(x.shape)
    output = builder.activation(builder.affine(builder.input, divisor=3.0), kind, *parameters)
    check(builder, output, x, each(function, exact(x) / 3))


def test_an_activation_without_a_wide_rule_is_still_enclosed():
    builder, x = Builder((20,)), randn(20)
    graph = builder.finish(builder.activation(builder.input, "softplus"))
    assert_holds(
        enclose_wide(graph, x[None], 8), each(lambda v: mpmath.log1p(mpmath.exp(v)), exact(x)), 1e-12
    )


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("at_once", [100, 14])
def test_dense_with_weights_of_many_sizes(scale, at_once, monkeypatch):
    monkeypatch.setattr("certgsvd.core.graph.linear.WEIGHTS_AT_ONCE", at_once)
    weight, bias, x = scale * randn(5, 7) * 10 ** (5 * randn(5, 7)), scale * randn(5), randn(7)
    builder = Builder((7,))
    check(builder, builder.dense(builder.input, weight, bias), x, exact(weight) @ exact(x) + exact(bias))


@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions(transposed):
    builder, weight, x = Builder((1, 2, 7)), randn(2, 2, 3), randn(1, 2, 7)
    layer = layers.conv_transpose if transposed else layers.conv
    output = layer(builder, builder.input, weight, None, stride=[2], dilation=[1], margins=[(1, 1)], groups=1)
    truth, w, v = exact(torch.zeros(output.shape[1:])), exact(weight), exact(x[0])
    for a, b, tap, short in itertools.product(range(2), range(2), range(3), range(7 if transposed else 4)):
        long = 2 * short + tap - 1
        if transposed and 0 <= long < 13:
            truth[b, long] += w[a, b, tap] * v[a, short]
        elif not transposed and 0 <= long < 7:
            truth[a, short] += w[a, b, tap] * v[b, long]
    check(builder, output, x, truth)


def test_batch_norm_with_a_tiny_variance_and_a_negative_divisor():
    builder, x = Builder((1, 3)), randn(1, 3)
    (mean, weight, bias), var = randn(3, 3), torch.tensor([1e-20, 0.3, 700]).double()
    output = builder.affine(
        layers.batch_norm(builder, builder.input, mean, var, weight, bias, 1e-5), divisor=-7.0
    )
    truth = (exact(x) - exact(mean)) * exact(weight) / each(mpmath.sqrt, exact(var) + 1e-5) + exact(bias)
    check(builder, output, x, truth / -7)


def test_max_pool_tells_apart_entries_that_float64_cannot():
    builder, x = Builder((1, 1, 12)), randn(1, 1, 12) * 1e-25
    shifted = builder.affine(builder.input, shift=1.0)
    output = layers.max_pool(builder, shifted, [layers.sliding_windows(builder, 12, 3, 3, 1, (0, 0), False)])
    check(builder, output, x, exact(x).reshape(4, 3).max(1) + 1)


def test_add_concat_and_gather():
    builder, x = Builder((4,)), randn(4)
    small = builder.affine(builder.input, scale=1e-11)
    both = builder.concat([builder.add(builder.input, small), small], 0)
    truth = np.concatenate([exact(x) + exact(x) * 1e-11, exact(x) * 1e-11, [0]])
    check(builder, layers.pad(builder, both, [(0, 1)]), x, truth)


@pytest.mark.parametrize("centered", [False, True])
def test_normalize(centered):
    builder, x = Builder((3, 5)), randn(3, 5)
    rows = exact(x) - centered * exact(x).sum(1, keepdims=True) / 5
    truth = rows / each(mpmath.sqrt, (rows * rows).sum(1, keepdims=True) / 5 + 1e-6)
    check(builder, builder.normalize(builder.input, 1e-6, centered), x, truth)


def test_softmax():
    builder, x = Builder((5, 3)), randn(5, 3) * torch.tensor([1, 30, 1000])
    weights = each(mpmath.exp, exact(x))
    check(builder, builder.softmax(builder.input, 0), x, weights / weights.sum(0))


@pytest.mark.parametrize(
    ("function", "truth", "offset"),
    [
        (exp, mpmath.exp, -1),
        (normal_cdf, mpmath.ncdf, 0),
        (inverse_root, lambda x: 1 / mpmath.sqrt(x), 1),
        (Wide.relu, lambda x: max(x, 0), -0.01),
        (lambda x: x * x, lambda x: x * x, 0),
    ],
)
def test_both_ends_of_a_wide_argument_are_held(function, truth, offset):
    mid = torch.linspace(0, 0.9, 20, dtype=torch.float64) + offset
    result = function(Wide.of(Ball(mid, torch.full_like(mid, 0.02)), 6))
    for end in (-0.02, 0.02):
        assert_holds(result, each(truth, exact(mid) + end), 0.2)


@pytest.mark.parametrize("terms", [MOST_TERMS // 4, MOST_TERMS // 2])
def test_long_sums_of_the_largest_pairs_of_digits_are_exact(terms):
    low, high = torch.full((2, 1, terms), HALF, dtype=torch.int32)
    high[0, 0] -= 1  # With an odd low digit instead, two roundings would cancel.
    x = Wide((low, high), 0, torch.zeros(1, terms, dtype=torch.float64), 8)
    assert_holds(product(lambda a, b: a @ b.T, x, x, terms), midpoint(x) @ midpoint(x).T, 1e-200)


@pytest.mark.parametrize(("left", "right"), [*itertools.product(range(1, 6), repeat=2)])
@pytest.mark.parametrize("precision", [2, 3, 12])
def test_products_of_any_numbers_of_digits(left, right, precision):
    a, b = (
        Wide(
            torch.randint(-HALF, HALF, (count, 3, 3)).int().unbind(),
            -7,
            torch.zeros(3, 3).double(),
            precision,
        )
        for count in (left, right)
    )
    width = 2.0 ** (-BITS * (precision - 2) + 4)
    assert_holds(product(torch.matmul, a, b, 3), midpoint(a) @ midpoint(b), width)
    assert_holds(a * b, midpoint(a) * midpoint(b), width)


@pytest.mark.parametrize("kind", ["dense", "conv", "grouped"])
def test_a_few_tiny_weights_among_many_count(kind):
    weight, x = randn(24, 12).float().double(), randn(1, 24 if kind == "grouped" else 12, 2)
    weight[17, 5], weight[3, 9] = 1e-25 * randn(2)
    builder, w, v = Builder(x.shape), exact(weight), exact(x[0])
    if kind == "dense":
        output = builder.dense(builder.input, weight, None, axis=1)
    else:
        options = {"stride": [1], "dilation": [1], "margins": [(0, 0)], "groups": len(v) // 12}
        output = layers.conv(builder, builder.input, weight[..., None], None, **options)
    check(builder, output, x, np.concatenate([w[:12] @ v[:12], w[12:] @ v[-12:]]))


@pytest.mark.parametrize("others", [0, 1])
def test_a_few_tiny_weights_in_a_layer_that_is_taken_in_parts(others, monkeypatch):
    monkeypatch.setattr("certgsvd.core.graph.linear.WEIGHTS_AT_ONCE", 16 * 12)
    weight, x = others * randn(32, 12).float().double(), randn(2, 12)
    weight[17, 5], weight[3, 9] = 1e-25 * randn(2)
    builder = Builder(x.shape)
    output = layers.pad(builder, builder.dense(builder.input, weight, None), [(0, 0), (0, 1)])
    check(builder, output, x, np.pad(exact(x) @ exact(weight).T, [(0, 0), (0, 1)]))


def all_digits(value, exponent, count, rad=0.0):
    digits = torch.full((count, 1), value, dtype=torch.int32).unbind()
    return Wide(digits, exponent - BITS * count, torch.full((1,), rad, dtype=torch.float64), 60)


def assert_polynomial_holds(coefficients, step, bits, width):
    found = polynomial(coefficients, torch.zeros(1, dtype=torch.int64), step, bits)
    for sign in (-1, 1):
        z, *ends = (midpoint(x) + sign * exact(x.rad) for x in (step, *coefficients))
        assert_holds(found, sum(end * z**order for order, end in enumerate(ends)), width)


@pytest.mark.parametrize("bits", [1, 56, 300, 856])
@pytest.mark.parametrize("exponent", [0, -1, -9, -20])
def test_a_polynomial_whose_dropped_products_all_have_one_sign(bits, exponent):
    coefficients = [all_digits(HALF - 1, 0, 46)] * 5
    assert_polynomial_holds(coefficients, all_digits(HALF - 1, exponent, 46), bits, 2.0 ** (5 - bits))


@pytest.mark.parametrize(
    ("of_step", "of_coefficients"), [(0.25, 0), (0, 0.25), (2.0, 1.0), (1e-40, 1e-40), (1e-20, 0)]
)
def test_a_polynomial_of_wide_balls(of_step, of_coefficients):
    coefficients = [all_digits(HALF // 2, 0, 9, of_coefficients)] * 4
    assert_polynomial_holds(coefficients, all_digits(HALF // 2, 0, 9, of_step), 200, math.inf)


@pytest.mark.parametrize(("coefficient", "step"), [(0, 1), (18, 0)])
def test_a_polynomial_whose_digits_could_overflow_is_refused(coefficient, step):
    with pytest.raises(OverflowError):
        assert_polynomial_holds([all_digits(HALF - 1, coefficient, 3)], all_digits(HALF - 1, step, 3), 50, 1)


def test_a_series_in_several_parts(monkeypatch):
    monkeypatch.setitem(wide_polynomials.ENTRIES_AT_ONCE, "cpu", 4)
    x = 3 * randn(2, 5)
    assert_holds(normal_cdf(Wide.of(x, 10)), each(mpmath.ncdf, exact(x)), 2.0**-150)


@pytest.mark.parametrize(("floor", "ceiling"), [(-0.5, 0.5), (-math.inf, 0.5), (-3, 3), (2, 5), (-5, -2)])
def test_a_clamp_that_only_a_balls_end_reaches(floor, ceiling):
    mid = torch.tensor([-0.375, 0.375], dtype=torch.float64)
    found = clamp(Wide.of(Ball(mid, torch.full_like(mid, 0.25)), 6), floor, ceiling)
    for end in (-0.25, 0.25):
        assert_holds(found, exact((mid + end).clamp(floor, ceiling)))


@pytest.mark.parametrize("far", [math.inf, 1e300])
def test_a_clamp_with_far_limits_for_some_entries_only(far):
    x = torch.tensor([-1.1, -1.2, 1.3, 1.4], dtype=torch.float64)
    floor, ceiling = x.new_tensor([-far, -0.3, -far, 2]), x.new_tensor([far, far, 0.7, far])
    assert_holds(clamp(Wide.of(x, 6), floor, ceiling), exact(x.clamp(floor, ceiling)), 1e-25)


def test_the_longest_sum_of_the_largest_digits_is_exact_and_a_longer_one_is_refused():
    digits = torch.full((1, MOST_TERMS), HALF, dtype=torch.int32)
    digits[0, 0] -= 1
    x = Wide((digits, -digits), 0, torch.zeros(1, MOST_TERMS, dtype=torch.float64), 8)
    truth = ((MOST_TERMS - 1) * HALF**2 + (HALF - 1) ** 2) * (1 - 2**BITS) ** 2
    assert_holds(product(lambda a, b: a @ b.T, x, x, MOST_TERMS), np.array([mpmath.mpf(truth)]), 1e-200)
    with pytest.raises(OverflowError):
        product(lambda a, b: a @ b.T, x, x, MOST_TERMS + 1)


def test_a_root_of_something_that_may_be_zero_is_refused():
    with pytest.raises(OverflowError):
        inverse_root(Wide.of(Ball(torch.ones(1).double(), torch.ones(1).double()), 4))


@pytest.mark.parametrize(("kind", "normalized", "depth"), [("relu", False, 50), ("gelu", True, 20)])
def test_the_slope_of_a_net_too_deep_for_float64_is_sound_and_tight(kind, normalized, depth):
    builder, first = Builder((24,)), randn(24)
    pair = torch.stack([first, first + 1e-6 * randn(24)])
    node, values = builder.input, exact(pair)
    for _ in range(depth):
        weight, bias = randn(24, 24) * 0.3, randn(24) * 0.1
        node = builder.activation(builder.dense(node, weight, bias), kind)
        values = each(CURVES[kind][1], values @ exact(weight).T + exact(bias))
        if normalized:
            node = builder.normalize(node, 1e-5, centered=False)
            values = values / each(mpmath.sqrt, (values * values).sum(1, keepdims=True) / 24 + 1e-5)
    graph = builder.finish(node)
    truth = mpmath.norm(values[0] - values[1]) / mpmath.norm(exact(pair[0]) - exact(pair[1]))
    assert float(enclose(graph, Ball.exact(pair)).rad.max()) > abs(values[0] - values[1]).max()
    assert 0.999 * truth <= proved_witness(graph, EVERYWHERE, *pair).slope <= truth
