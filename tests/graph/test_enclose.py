import math

import mpmath
import pytest
import torch
import torch.nn.functional as F

from certgsvd.core.graph.enclose import enclose
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.rigor.ball import Ball
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from tests.rigor.exact import floats, holds, rational


def graph_of(shape, build):
    builder = Builder(shape)
    return builder.finish(build(builder, builder.input))


def normalized(row, eps, centered):
    mean = mpmath.fsum(row) / len(row) if centered else 0
    root = mpmath.sqrt(mpmath.fsum((v - mean) ** 2 for v in row) / len(row) + eps)
    return [(v - mean) / root for v in row]


def log_softmax(row):
    total = mpmath.log(mpmath.fsum(map(mpmath.exp, row)))
    return [v - total for v in row]


ROW_OPS = {
    "layer norm": (lambda b, x: b.normalize(x, 1e-5, True), lambda row: normalized(row, 1e-5, True)),
    "rms norm": (lambda b, x: b.normalize(x, 1e-5, False), lambda row: normalized(row, 1e-5, False)),
    "softmax": (lambda b, x: b.softmax(x, 0), lambda row: map(mpmath.exp, log_softmax(row))),
    "log softmax": (lambda b, x: b.softmax(x, 0, log=True), log_softmax),
}


def assert_holds(ball, oracle, points):
    with mpmath.workprec(300):
        for mids, rads, point in zip(ball.mid.tolist(), ball.rad.tolist(), points, strict=True):
            exact = oracle([mpmath.mpf(v) for v in point])
            assert all(abs(v - mid) <= rad for v, mid, rad in zip(exact, mids, rads, strict=True))


@pytest.mark.parametrize(("build", "oracle"), ROW_OPS.values(), ids=ROW_OPS)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-200, 0), (500, 0), (1e-3, 1e6), (0, 3), (1e100, 0)])
@pytest.mark.parametrize("width", [0, 1e-6, 0.5, 10])
def test_row_ops_hold_the_exact_values(build, oracle, scale, shift, width):
    low = shift + scale * torch.randn(10, 7, dtype=torch.float64)
    high = low + scale * width
    ball = enclose(graph_of((7,), build), Ball.between(low, high))
    assert_holds(ball, oracle, torch.where(torch.rand(10, 7) < 0.5, low, high).tolist())
    if (scale, width) == (1, 0):
        assert ball.rad.max() < 1e-12


def test_normalize_is_bounded_on_any_box():
    ball = enclose(graph_of((9,), ROW_OPS["layer norm"][0]), Ball(floats([[0] * 9]), floats([[1e9] * 9])))
    assert ball.magnitude.max() < 3.000001


def test_normalize_with_the_smallest_eps_claims_nothing_false():
    graph = graph_of((2,), lambda b, x: b.normalize(x, 5e-324, False))
    ball = enclose(graph, Ball(floats([[1, 1]]), floats([[2, 2]])))
    assert not (ball.low > -1.4).any() and not (ball.high < 1.4).any()


@pytest.mark.parametrize("kind", ["relu", "tanh", "gelu"])
def test_an_overflow_never_ends_as_a_wrong_finite_ball(kind):
    graph = graph_of(
        (1,), lambda b, x: b.activation(b.dense(b.add(x, x), floats([[1e-308]]), floats([3])), kind)
    )
    # The activation's exact input is 1 or so, but x + x overflows to −∞ on the way.
    assert not enclose(graph, Ball.exact(floats([[-1e308]]))).is_finite()


def test_an_overflowed_partial_sum_never_ends_as_a_wrong_finite_ball():
    for signs in ([-1, -1, 1, 1, 1], [1, 1, 1, -1, -1], [-1, 1, -1, 1, 1], [-1, 1, 1, 1, -1]):
        builder = Builder((5,))
        total = builder.dense(builder.input, floats([signs]))
        ball = enclose(builder.finish(builder.activation(total, "relu")), Ball.exact(floats([[1e308] * 5])))
        assert not ball.is_finite() or holds(ball, rational(floats(1e308)))


@pytest.fixture
def network():
    """A graph with every kind of node, and the same function in torch."""
    kernel, weight = torch.randn(2, 2, 3, 3, dtype=torch.float64), torch.randn(4, 36, dtype=torch.float64)
    mean, var = floats([0.3, -1]), floats([0.5, 2])
    b = Builder((1, 2, 5, 5))
    h = layers.conv(b, b.input, kernel, None, stride=(1, 1), dilation=(1, 1), margins=[(1, 1)] * 2, groups=1)
    h = b.add(b.input, b.activation(layers.batch_norm(b, h, mean, var, None, None, 1e-5), "gelu"))
    windows = [layers.sliding_windows(b, 5, 3, 2, 1, (1, 1), False)] * 2
    h = b.concat([layers.max_pool(b, h, windows), b.rearrange(h, lambda t: t[..., ::2, ::2])], 1)
    h = b.dense(b.normalize(b.reshape(h, (1, 36)), 1e-5, True), weight)

    def reference(x):
        h = x + F.gelu(F.batch_norm(F.conv2d(x, kernel, padding=1), mean, var))
        h = torch.cat([F.max_pool2d(h, 3, 2, 1), h[..., ::2, ::2]], 1)
        return F.log_softmax(F.linear(F.layer_norm(h.flatten(1), [36]), weight), 1)

    return b.finish(b.softmax(h, 1, log=True)), lambda x: reference(x[:, 0])


def test_evaluate_has_torchs_values_and_gradients(network):
    graph, reference = network
    x = torch.randn(3, 1, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    ours, expected = evaluate(graph, x), reference(x)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-12)
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (ours, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


def test_a_float32_copy_evaluates_in_float32(network):
    graph, reference = network
    x = torch.randn(3, 1, 2, 5, 5)
    ours = evaluate(graph.to(dtype=torch.float32), x)
    torch.testing.assert_close(ours, reference(x.double()).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("width", [0, 1e-6, 0.3])
def test_a_networks_enclosure_holds_its_values_and_shrinks_with_the_box(network, width):
    graph, reference = network
    center = torch.randn(1, 1, 2, 5, 5, dtype=torch.float64)
    ball = enclose(graph, Ball(center, torch.full_like(center, width)))
    values = reference(center + 0.999 * width * torch.randn(200, 1, 2, 5, 5, dtype=torch.float64).sign())
    assert ((ball.low <= values) & (values <= ball.high)).all()
    assert ball.rad.max() <= 1e-9 + 3e3 * width


def test_a_nan_reaches_the_output(network):
    x = torch.zeros(1, 1, 2, 5, 5)
    x[..., 1, 1] = math.nan
    assert enclose(network[0], Ball.exact(x)).mid.isnan().all()


def test_max_pool_reaches_both_ends():
    windows = [layers.sliding_windows(Builder((1, 2, 6)), 6, 3, 2, 1, (1, 1), False)]
    graph = graph_of((1, 2, 6), lambda b, x: layers.max_pool(b, x, windows))
    low = torch.randn(1, 2, 6, dtype=torch.float64)
    high = low + torch.rand_like(low)
    ball = enclose(graph, Ball.between(low[None], high[None]))
    least, most = (F.max_pool1d(end, 3, 2, 1).flatten(1) for end in (low, high))
    assert holds(ball, rational(least)) and holds(ball, rational(most))
    assert (2 * ball.rad <= most - least + 1e-14).all()


def test_softmax_follows_its_axis():
    graph, x = graph_of((3, 4), lambda b, x: b.softmax(x, 0)), torch.randn(2, 3, 4, dtype=torch.float64)
    for values in (evaluate(graph, x), enclose(graph, Ball.exact(x)).mid):
        torch.testing.assert_close(values, x.softmax(1).flatten(1), rtol=0, atol=1e-12)
