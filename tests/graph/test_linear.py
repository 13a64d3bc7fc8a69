import math

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from certgsvd.core.graph import linear
from certgsvd.core.graph.ops import LINEAR
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import gamma
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from tests.rigor.exact import corner, floats, holds, rational, scattered


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def flat(margins):
    return [margin for pair in reversed(margins) for margin in pair]


def conv(space, taps, stride, dilation, margins, groups=1, mode="constant"):
    weight, bias, builder = randn(4, 2 // groups, *taps), randn(4), Builder((1, 2, *space))
    x, own = builder.input, margins
    if mode == "circular":
        x, own = layers.pad(builder, x, [(0, 0), (0, 0), *margins], mode), [(0, 0)] * len(space)
    node = layers.conv(builder, x, weight, bias, stride=stride, dilation=dilation, margins=own, groups=groups)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(space) - 1]
    return node, lambda x: convolve(F.pad(x, flat(margins), mode), weight, bias, stride, 0, dilation, groups)


def transposed(space, taps, stride, dilation, margins, groups=1):
    weight, bias, builder = randn(2, 4 // groups, *taps), randn(4), Builder((1, 2, *space))
    node = layers.conv_transpose(
        builder, builder.input, weight, bias, stride=stride, dilation=dilation, margins=margins, groups=groups
    )
    spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(space) - 1]
    crop, bias = [-margin for margin in flat(margins)], bias.reshape(-1, *[1] * len(space))
    return node, lambda x: F.pad(spread(x, weight, None, stride, 0, 0, groups, dilation), crop) + bias


def dense(axis):
    builder = Builder((2, 3, 4))
    weight, bias = randn(5, builder.input.shape[axis]), randn(5)
    node = builder.dense(builder.input, weight, bias, axis)
    return node, lambda x: F.linear(x.transpose(axis, -1), weight, bias).transpose(axis, -1)


def affine():
    builder, (center, scale, shift) = Builder((2, 3)), randn(3, 3)
    divisor = floats([[-4], [0.5]])
    node = builder.affine(builder.input, center=center, scale=scale, divisor=divisor, shift=shift)
    return node, lambda x: (x - center) * scale / divisor + shift


def moved(move):
    builder = Builder((2, 3))
    return builder.rearrange(builder.input, move), move


def joined(join, reference):
    builder = Builder((2, 3))
    return join(builder, builder.input), reference


# Each makes one node and the same function in torch.
CASES = {
    "conv, same": lambda: conv((4, 3), (3, 3), (1, 1), (1, 1), [(1, 1), (1, 1)]),
    "conv, strided": lambda: conv((6, 5), (3, 2), (2, 3), (1, 1), [(1, 1), (0, 0)], groups=2),
    "conv, lopsided": lambda: conv((4, 4), (2, 3), (1, 2), (2, 1), [(0, 3), (2, 0)]),
    "conv, cropped": lambda: conv((9,), (2,), (2,), (2,), [(-1, -2)]),
    "conv, more padding than taps": lambda: conv((2,), (2,), (1,), (1,), [(4, 4)]),
    "conv, 3d": lambda: conv((3, 2, 3), (2, 2, 2), (1, 1, 2), (2, 1, 1), [(1, 0), (0, 0), (1, 1)]),
    "conv, circular": lambda: conv((4, 3), (3, 3), (2, 1), (1, 1), [(1, 1), (2, 0)], mode="circular"),
    "conv, wraps twice": lambda: conv((2,), (5,), (1,), (1,), [(2, 2)], mode="circular"),
    "transposed": lambda: transposed((3, 2), (3, 2), (2, 1), (1, 2), [(1, 0), (0, 1)], groups=2),
    "transposed, output padding": lambda: transposed((3,), (2,), (3,), (1,), [(0, -2)]),
    "transposed, 3d": lambda: transposed(
        (2, 1, 2), (2, 2, 1), (1, 2, 2), (1, 1, 1), [(1, 1), (0, 0), (0, 0)]
    ),
    "dense, first axis": lambda: dense(0),
    "dense, last axis": lambda: dense(2),
    "affine": affine,
    "permute": lambda: moved(lambda x: x.T),
    "copy and pad": lambda: moved(lambda x: F.pad(x[:, [0, 0, 2, 0]], (1, 0))),
    "reshape": lambda: moved(lambda x: x.reshape(3, 1, 2)),
    "add": lambda: joined(lambda builder, x: builder.add(x, x), torch.add),
    "concat": lambda: joined(lambda builder, x: builder.concat([x, x], 1), lambda *xs: torch.cat(xs, 1)),
}
every_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)


def test_every_linear_op_has_a_case():
    assert {type(make()[0].op) for make in CASES.values()} == set(LINEAR) == set(linear.OPERATORS)


@every_case
def test_apply_is_torchs_function(make):
    node, reference = make()
    inputs = [randn(3, *shape) for shape in node.input_shapes]
    expected = torch.stack([reference(*sample) for sample in zip(*inputs, strict=True)])
    torch.testing.assert_close(linear.apply(node, *inputs), expected, rtol=0, atol=1e-13)


@every_case
def test_adjoint_is_the_transpose(make):
    node, _ = make()
    inputs, y = [randn(3, *shape) for shape in node.input_shapes], randn(3, *node.shape)
    pulled = linear.adjoint(node, y)
    assert [x.shape for x in pulled] == [x.shape for x in inputs]
    expected = sum((x * back).sum() for x, back in zip(inputs, pulled, strict=True))
    assert abs((linear.forward(node, *inputs) * y).sum() - expected) < 1e-12


def matrices_of(node, reference):
    zeros = tuple(torch.zeros(shape, dtype=torch.float64) for shape in node.input_shapes)
    return [rational(m.reshape(node.size, -1)) for m in torch.autograd.functional.jacobian(reference, zeros)]


def random_ball(shape, width, around=0):
    mid = scattered(1, *shape, around=around)
    return Ball(mid, width * mid.abs())


# Autograd would add up the weights that meet in one entry, or divide them, and so round them.
EXACT_CASES = {name: make for name, make in CASES.items() if name not in ("conv, wraps twice", "affine")}


@pytest.mark.parametrize("make", EXACT_CASES.values(), ids=EXACT_CASES)
@pytest.mark.parametrize(("width", "around"), [(0, 0), (0.25, 0), (0, -1050)])
@pytest.mark.parametrize("at_once", [linear.WEIGHTS_AT_ONCE, 1])
def test_enclosures_hold_the_exact_products_and_little_more(make, width, around, at_once, monkeypatch):
    monkeypatch.setattr(linear, "WEIGHTS_AT_ONCE", at_once)
    node, reference = make()
    matrices = matrices_of(node, reference)
    bias = rational(reference(*(torch.zeros(s, dtype=torch.float64) for s in node.input_shapes))).flatten()
    inputs = [random_ball(shape, width, around) for shape in node.input_shapes]
    output = random_ball(node.shape, width, around)

    def check(ball, terms, constant=0):
        ball = ball.rearranged(torch.flatten)
        assert holds(ball, sum(matrix @ corner(x).flatten() for matrix, x in terms) + constant)
        size = sum(abs(matrix) @ abs(rational(x.mid)).flatten() for matrix, x in terms)
        assert (rational(ball.rad) <= (width + 1e-13) * size + 1e-13 * abs(constant) + 1e-260).all()

    terms = list(zip(matrices, inputs, strict=True))
    check(linear.enclose_forward(node, *inputs), terms)
    check(linear.enclose_forward(node, *inputs, with_offset=True), terms, bias)
    for matrix, ball in zip(matrices, linear.enclose_adjoint(node, output), strict=True):
        check(ball, [(matrix.T, output)])


@pytest.mark.parametrize("eps", [None, 1e-5])
def test_affine_enclosures_survive_cancellation(eps):
    builder, (center, scale, divisor, shift) = Builder((500,)), scattered(4, 500, binades=10)
    divisor = divisor.abs() if eps else divisor
    node = builder.affine(builder.input, center=center, scale=scale, divisor=divisor, shift=shift, eps=eps)
    x = Ball.exact(center * (1 + scattered(1, 500, around=-20, binades=20)))
    value, (back,) = linear.enclose_forward(node, x, with_offset=True), linear.enclose_adjoint(node, x)
    columns = x.mid[0], center, scale, divisor, shift, linear.gain(node.op)
    columns += value.mid[0], value.rad[0], back.mid[0], back.rad[0]
    with mpmath.workprec(300):
        for row in torch.stack(columns, 1).tolist():
            point, c, a, d, b, gain, mid, rad, back_mid, back_rad = map(mpmath.mpf, row)
            exact = a / (mpmath.sqrt(d + eps) if eps else d)
            assert abs(gain / exact - 1) <= gamma(linear.GAIN_ROUNDINGS)
            assert (
                abs((point - c) * exact + b - mid)
                <= rad
                <= 1e-14 * ((abs(point) + abs(c)) * abs(exact) + abs(b))
            )
            assert abs(point * exact - back_mid) <= back_rad


@pytest.mark.parametrize("groups", [1, 16])
def test_float64_convolution_adds_plain_products(groups):
    """Winograd and FFT convolutions would leak one huge entry's rounding into its neighbours."""
    builder, weight = Builder((1, 16, 32, 32)), torch.randint(-9, 10, (16, 16 // groups, 3, 3)).double()
    node = layers.conv(
        builder,
        builder.input,
        weight,
        None,
        stride=(1, 1),
        dilation=(1, 1),
        margins=[(1, 1)] * 2,
        groups=groups,
    )
    calm = torch.randint(-9, 10, (16, 1, 16, 32, 32)).double()
    spiked = calm.clone()
    spiked[..., 9, 9] = math.pi * 1e200
    away = torch.ones(32, 32, dtype=torch.bool)
    away[8:11, 8:11] = False
    for run in (linear.forward, lambda node, y: linear.adjoint(node, y)[0]):
        assert torch.equal(run(node, spiked)[..., away], run(node, calm).round()[..., away])


@every_case
def test_roundings_cover_the_longest_row_and_column(make):
    node, reference = make()
    used = np.hstack(matrices_of(node, reference)) != 0
    additions = max(used.sum(0).max(), used.sum(1).max()) - 1
    # A weight adds a product's rounding and a bias's.
    assert linear.roundings(node) >= additions + 2 * hasattr(node.op, "weight")
