"""Each allowance for rounding, in a case where no other one hides its absence."""

import math
from fractions import Fraction
from types import SimpleNamespace

import mpmath
import pytest
import torch

from certgsvd.core.graph import activations, linear
from certgsvd.core.graph.enclose import ENCLOSURE_RULES, enclose
from certgsvd.core.graph.enclose_wide import enclose_wide
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.fusion import fused_roundings
from certgsvd.core.graph.kernels import least_grid
from certgsvd.core.graph.ops import Activation
from certgsvd.core.graph.precision import PRECISIONS
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, up
from certgsvd.core.rigor.wide import MOST_TERMS
from certgsvd.frontends import layers
from tests.graph.oracles import exactly
from tests.graph.test_execution import errors_at, running_sum
from tests.nets import build, mlp
from tests.rigor.exact import SMALLEST, floats, holds, rational
from tests.rigor.worst_case import Erring

# Added to 1 in float32, each of these is lost.
LOST = torch.cat([torch.ones(1), torch.full((999,), 2.0**-24)])


def test_the_radius_of_a_long_sum():
    ball = Ball(torch.zeros(1, 4096).double(), torch.ones(1, 4096).double())
    row, column = (mlp([weight]).graph.output for weight in (ball.rad, ball.rad.T))
    with Erring(-1):
        forward, (adjoint,) = linear.enclose_forward(row, ball), linear.enclose_adjoint(column, ball)
    assert holds(forward, 4096) and holds(adjoint, 4096)


def test_a_value_between_two_subnormals():
    low, high = activations.image(Activation("silu"), floats([SMALLEST]), floats([SMALLEST]))
    assert low <= 0 < high


@pytest.mark.parametrize("sign", [-1, 1])
def test_elu_s_slopes_allow_for_the_exponential(sign):
    x = -torch.rand(20, dtype=torch.float64)
    with Erring(sign):
        least, most = activations.slopes(Activation("elu", (floats([1.0]),)), x, x)
    with mpmath.workprec(120):
        assert all(a <= mpmath.exp(z) <= b for a, z, b in zip(*map(exactly, (least, x, most)), strict=True))


def test_hardswish_s_slopes_hold_the_secants_between_neighbouring_floats():
    x = 5 * torch.rand(200, dtype=torch.float64) - 2.5
    least, most = map(rational, activations.slopes(Activation("hardswish"), x, up(x)))
    secants = (rational(x) + rational(up(x)) + 3) / 6
    assert ((least <= secants) & (secants <= most)).all()


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("length", [2, 2**15])
def test_a_softmax_allows_for_its_sum(sign, length):
    graph = build((length,), lambda b, x: b.softmax(x, 0, log=True)).graph
    with Erring(sign):
        ball = enclose(graph, Ball.exact(torch.zeros(1, length)))
    with mpmath.workprec(120):
        assert abs(float(ball.mid[0, 0]) + mpmath.log(length)) <= float(ball.rad[0, 0])


def test_a_softmax_allows_for_its_last_exponential():
    with Erring(-1):
        ball = enclose(build((2,), lambda b, x: b.softmax(x, 0)).graph, Ball.exact(floats([[0.0, -100.0]])))
    assert holds(ball.rearranged(lambda t: t[0, :1]), 1 - Fraction(math.exp(-100)))


def test_an_activation_s_ball_holds_both_ends():
    ball = enclose(build((1,), lambda b, x: b.activation(x, "relu")).graph, Ball(*floats([[[2.0]], [[1.0]]])))
    assert holds(ball, 1) and holds(ball, 3)


def test_a_normalised_entry_reaches_the_root_of_the_length():
    graph = build((3,), lambda b, x: b.normalize(x, 1e-30, False)).graph
    ball = enclose(graph, Ball.exact(floats([[1.0, 0, 0]])))
    assert (rational(ball.mid) + rational(ball.rad))[0, 0] ** 2 >= 3 / (1 + 3 * Fraction(1e-30))


@pytest.mark.parametrize("layer", [layers.conv, layers.conv_transpose])
@pytest.mark.parametrize(("size", "stride", "before", "after"), [(5, 2, 2, 0), (7, 1, 0, 4), (7, 3, 1, 0)])
def test_no_tap_wraps_around_the_least_grid_onto_the_input(layer, size, stride, before, after):
    options = {"stride": [stride], "dilation": [1], "margins": [(before, after)], "groups": 1}
    node = build((1, 1, size), lambda b, x: layer(b, x, torch.ones(1, 1, 3), None, **options)).graph.output
    inputs, outputs = (size, node.size) if layer is layers.conv else (node.size, size)
    length = stride * least_grid(node)[0]
    reads = [stride * j + tap - before for j in range(outputs) for tap in range(3)]
    assert length >= inputs and all(0 <= at < inputs or at % length >= inputs for at in reads)


def test_a_sum_too_long_for_digits_is_still_enclosed():
    x = torch.zeros(1, MOST_TERMS + 1, dtype=torch.float64)
    x[0, :2] = floats([1.0, 2.0**-60])
    wide = enclose_wide(mlp([torch.ones_like(x)]).graph, x, 4)
    assert holds((wide - wide.constant(1.0)).ball(), Fraction(1, 2**60))


def test_a_wide_sum_counts_its_terms():
    """All cancels but the products of the lowest digits, which are skipped."""
    x = floats([[0.75 + 2.0**-41, 0.75 - 2.0**-41, 0.75, 0.75]]).repeat(1, 256)
    wide = enclose_wide(mlp([x * floats([1.0, 1, -1, -1]).repeat(256)]).graph, x, 3)
    assert holds(wide.ball(), Fraction(512, 2**82))


def own_error(shape, body, x):
    return errors_at(build(shape, body).graph, x.view(1, *shape))[-1]


@pytest.mark.parametrize("layer", [layers.conv, layers.conv_transpose])
def test_a_float32_convolution_sums_over_its_channels(layer):
    weight = torch.ones(1, 1000, 1) if layer is layers.conv else torch.ones(1000, 1, 1)
    options = {"stride": [1], "dilation": [1], "margins": [(0, 0)], "groups": 1}
    error = own_error((1, 1000, 1), lambda b, x: layer(b, x, weight, None, **options), LOST)
    assert LOST.double().sum() - running_sum(LOST) <= error


def test_a_float32_pooling_window_is_one_long_sum():
    x = LOST[:900]
    error = own_error((30, 30), lambda b, x: layers.reduce_sum(b, x, [0, 1], True), x)
    assert x.double().sum() - running_sum(x) <= error


def test_a_float32_matrix_product_is_a_long_sum():
    x = LOST.sqrt()
    error = own_error((1, 1000), lambda b, x: b.matmul(x, b.rearrange(x, torch.t)), x)
    assert LOST.double().sum() - running_sum(LOST) <= error


def test_a_float32_length_is_a_long_sum_that_may_underflow():
    x = torch.cat([torch.ones(1), torch.full((9999,), 2.0**-12)])
    assert x.double().norm() - running_sum(x.square()).sqrt() <= own_error(
        x.shape, lambda b, x: b.length(x), x
    )
    # Flushed to zero, every square is lost.
    x = torch.full((10000,), 2.0**-64)
    assert x.double().norm() <= own_error(x.shape, lambda b, x: b.length(x), x)


def test_a_float32_softmax_is_a_long_sum():
    x = torch.cat([torch.zeros(1), torch.full((9999,), -16.7)])
    lost = x.double().logsumexp(0) - running_sum(x.exp()).log()
    assert (lost <= own_error(x.shape, lambda b, x: b.softmax(x, 0, log=True), x)).all()


def test_a_float32_softmax_may_round_its_logits():
    """A kernel may work in base 2, and so scale the logits before it subtracts the largest."""
    x = 10000 + torch.rand(8)
    scaled = x * math.log2(math.e)
    lost = ((scaled - scaled.max()).double() * math.log(2)).softmax(0) - x.double().softmax(0)
    assert (lost.abs() <= own_error(x.shape, lambda b, x: b.softmax(x, 0), x)).all()


@pytest.mark.parametrize(("mean", "spread"), [(363.0, 0.7), (1e-3, 1e-9)])
def test_a_float32_variance_may_be_a_difference_of_means(mean, spread):
    x = mean + spread * (torch.tensor([3.0, -1, -1, -1]) + torch.rand(200, 4) / 10)
    graph, means = build((4,), lambda b, x: b.normalize(x, 1e-5, True)).graph, x.mean(1, keepdim=True)
    executed = (x - means) / (x.square().mean(1, keepdim=True) - means.square() + 1e-5).sqrt()
    assert ((executed - evaluate(graph, x.double())).abs() <= errors_at(graph, x)[-1]).all()


def test_float32_rounds_the_input_and_the_constants():
    x = floats([[1 + 2.0**-24]])
    assert x - x.float() <= errors_at(mlp([torch.ones(1, 1)]).graph, x)[0]
    for kind, parameters, point in (("clamp", (0.0, 0.1), 1.0), ("leaky_relu", (0.1,), -3.0)):
        graph = build((1,), lambda b, x, own=(kind, *parameters): b.activation(x, *own)).graph
        x = torch.tensor([[point]])
        lost = evaluate(graph.to(dtype=torch.float32), x) - evaluate(graph, x.double())
        assert 0 < lost.abs() <= errors_at(graph, x)[-1]


def test_a_float32_gate_s_error_grows_with_its_input():
    x = 1000 * (1 + torch.rand(50))
    lost = (x * (x + 3).clamp(0, 6)) / 6 - x.double()
    assert (lost.abs() <= own_error(x.shape, lambda b, x: b.activation(x, "hardswish"), x)).all()


def test_weights_that_a_runtime_works_out_may_be_off():
    one = floats([[1.0]])
    assert own_error((1,), lambda b, x: b.dense(x, one, executed_error=one / 8), one) >= 1 / 8


def test_a_float32_variance_may_cancel_against_eps():
    x, variance, eps = torch.ones(1), -1 + 3e-7, 1.0
    lost = x / (torch.tensor(variance) + eps).sqrt() - 1 / math.sqrt(variance + eps)
    assert lost.abs() <= own_error((1,), lambda b, x: b.affine(x, divisor=variance, eps=eps), x)


def test_a_run_of_float32_scalings_may_be_folded_into_one():
    """Each constant rounds down by nearly half a step."""
    scale, x = 1 + 0.999 * 2.0**-24, torch.ones(1)

    def body(builder, x):
        for _ in range(8):
            x = builder.affine(x, scale=scale)
        return x

    assert scale**8 - torch.tensor(scale) ** 8 <= own_error((1,), body, x).float()


def test_an_interval_that_just_holds_a_turn_takes_its_value():
    """GELU's slope peaks at √2, which no float is."""
    root, peak = floats([2.0]).sqrt(), activations.SMOOTH["gelu"].slope_turns[1]
    assert activations._with_turns(0 * root, 0 * root, down(root), up(root), (peak,))[1] == peak.value


def test_a_mean_does_not_lean_on_the_slack_of_its_sum(monkeypatch):
    x = torch.nn.functional.pad(torch.rand(200, 1, dtype=torch.float64), (0, 2))
    monkeypatch.setattr(Ball, "sum", lambda ball, axis, keepdim: Ball.exact(ball.mid.sum(axis, keepdim)))
    assert holds(Ball.exact(x).row_mean(), rational(x[:, :1]) / 3)


def ends_at(monkeypatch, body, *points):
    """The ends that a rule works out, with none of the slack that balls add on the way in and out."""
    node = build(points[0].shape[1:], body).graph.output
    monkeypatch.setattr(Ball, "between", lambda low, high: (rational(low), rational(high)))
    return ENCLOSURE_RULES[type(node.op)](node, *(SimpleNamespace(low=x, high=x) for x in points))


def test_a_share_that_underflows_stays_positive(monkeypatch):
    _, high = ends_at(monkeypatch, lambda b, x: b.softmax(x, 0), floats([[0.0, -1000.0]]))
    assert (high > 0).all()


def test_a_product_s_corners_are_rounded_outward(monkeypatch):
    left, right = torch.randn(2, 1, 40, dtype=torch.float64)
    low, high = ends_at(monkeypatch, lambda b, x: b.multiply(x, x), left, right)
    exact = rational(left) * rational(right)
    assert ((low <= exact) & (exact <= high)).all()


OVERFLOWING = {
    "a weight": (lambda b, x: b.dense(x, floats([[1e39]])), 1e-30),
    "a sum": (lambda b, x: b.dense(b.dense(x, floats([[1e15]])), floats([[1e15]])), 1.0),
    "a gain": (lambda b, x: b.affine(x, scale=1e39), 1e-30),
    "folded gains": (lambda b, x: b.affine(b.affine(x, scale=1e15), scale=1e15), 1e-30),
    "a divisor": (lambda b, x: b.affine(x, divisor=1e39), 1.0),
    "a centre": (lambda b, x: b.affine(x, center=1e39, scale=1e-30), 1.0),
    "a leak": (lambda b, x: b.activation(x, "leaky_relu", 1e39), -1e-30),
    "a limit": (lambda b, x: b.activation(x, "clamp", 1e39, math.inf), 1.0),
    "an eps": (lambda b, x: b.normalize(x, 1e39, False), 1.0),
    "a product": (lambda b, x: b.multiply(x, x), 1e15),
    "a length": (lambda b, x: b.length(x), 1e15),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_number_whose_square_overflows_float32_gives_no_error_bound(name):
    body, x = OVERFLOWING[name]
    assert own_error((1,), body, floats([x])) == math.inf


def test_a_float32_variance_that_may_vanish_and_logits_that_may_swap_give_no_error_bound():
    x = floats([1e7, 1e7 + 0.25])
    assert own_error((2,), lambda b, x: b.normalize(x, 1e-9, True), x).isinf().all()
    assert own_error((2,), lambda b, x: b.softmax(x, 0), x).isinf().all()


CURVED = {
    "sigmoid": (lambda b, x: b.activation(x, "sigmoid"), 1),
    "elu": (lambda b, x: b.activation(x, "elu", 100.0), 100),
    "normalize": (lambda b, x: b.normalize(x, 1e-9, False), 0.99),
    "length": (lambda b, x: b.length(x), 1),
    "softmax": (lambda b, x: b.softmax(x, 0), 0.5),
    "log-softmax": (lambda b, x: b.softmax(x, 0, log=True), 2),
}


@pytest.mark.parametrize("name", CURVED)
def test_a_runtime_s_functions_may_be_off_by_the_stated_amount(name):
    """Each number is how far the result moves for each unit of that error, with opposite signs in a row."""
    body, gain = CURVED[name]
    assert (own_error((2,), body, floats([-1.0, -1.0])) >= gain * 2.0**-16).all()


def test_a_float32_log_softmax_rounds_a_buried_logit():
    x = torch.tensor([0.3, -1e5])
    lost = x.log_softmax(0) - x.double().log_softmax(0)
    assert (lost.abs() <= own_error(x.shape, lambda b, x: b.softmax(x, 0, log=True), x)).all()


def test_eps_lengthens_a_vector():
    ball = enclose(build((1,), lambda b, x: b.length(x, 16.0)).graph, Ball.exact(floats([[3.0]])))
    assert holds(ball, 5)


def test_a_negative_divisor_has_a_positive_size():
    node = build((1,), lambda b, x: b.affine(x, divisor=-2.0)).graph.output
    assert holds(linear.enclose_forward(node, Ball(floats([[0.0]]), floats([[2.0]]))), 1)


def test_a_term_is_rounded_as_often_as_the_lemma_counts():
    """Two terms, 4 for the constants, 12 for the Affine on each side and 1 for the sum."""
    graph = build((2,), lambda b, x: b.add(x, b.affine(b.dense(b.affine(x), torch.eye(2))))).graph
    assert fused_roundings(graph, graph.nodes[2], PRECISIONS["float32"]) == (2, 4 + 2 * 12 + 1)
