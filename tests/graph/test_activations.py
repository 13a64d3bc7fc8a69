import math
from itertools import combinations, pairwise

import mpmath
import pytest
import torch
import torch.nn.functional as F
from mpmath import mpf

from certgsvd.core.graph.activations import SATURATION, SMOOTH, activate, image, slopes
from certgsvd.core.graph.ops import Activation
from certgsvd.core.rigor.rounding import LIBM_ERROR
from tests.rigor.exact import LARGEST, floats, scattered


def softplus(x):
    return max(x, 0) + mpmath.log1p(mpmath.exp(-abs(x)))


def gelu_tanh(x):
    return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpf("0.044715") * x**3))) / 2


# For each curve: its definition in mpmath, and torch's own.
ORACLES = {
    "relu": (lambda x: max(x, 0), F.relu),
    "leaky_relu": (lambda x, slope: x if x > 0 else slope * x, F.leaky_relu),
    "clamp": (lambda x, floor, ceiling: min(max(x, floor), ceiling), F.hardtanh),
    "elu": (lambda x, alpha: x if x > 0 else alpha * mpmath.expm1(x), F.elu),
    "hardswish": (lambda x: x * min(max(x + 3, 0), 6) / 6, F.hardswish),
    "tanh": (mpmath.tanh, F.tanh),
    "sigmoid": (mpmath.sigmoid, F.sigmoid),
    "softplus": (softplus, lambda x: F.softplus(x, threshold=100)),
    "gelu": (lambda x: x * mpmath.ncdf(x), F.gelu),
    "gelu_tanh": (gelu_tanh, lambda x: F.gelu(x, approximate="tanh")),
    "silu": (lambda x: x * mpmath.sigmoid(x), F.silu),
    "mish": (lambda x: x * mpmath.tanh(softplus(x)), F.mish),
}
PARAMETERS = {
    "leaky_relu": [(0.01,), (0.0,), (-1.0,), (2.5,)],
    "clamp": [(0.0, 6.0), (-math.inf, 1.0), (-1.0, math.inf)],
    "elu": [(1.0,), (1.67,), (-0.5,), (1e-320,)],
}
every_curve = pytest.mark.parametrize(
    ("kind", "parameters"), [(kind, values) for kind in ORACLES for values in PARAMETERS.get(kind, [()])]
)

# The kinks, the turns to a few digits, and their surroundings.
POINTS = [-70, -30, -3.001, -3, -2.3994, -2.2564, -1.5, -1.4185, -1.4142, -1.2785, -1.1924, -1, -0.752]
POINTS += [-1e-9, 0, 1e-9, 0.3, 1, 1.4142, 1.4185, 1.4906, 2.3994, 2.999, 3, 6, 6.5, 30, 70]


def op_of(kind, parameters):
    return Activation(kind, tuple(map(floats, parameters)))


@pytest.fixture(autouse=True)
def precise():
    with mpmath.workprec(400):
        yield


@every_curve
def test_values_are_torchs(kind, parameters):
    x = torch.linspace(-40, 40, 1601, dtype=torch.float64)
    expected = ORACLES[kind][1](x, *parameters)
    assert torch.allclose(activate(op_of(kind, parameters), x), expected, rtol=1e-13, atol=1e-14)


@every_curve
def test_slopes_and_images_hold_the_exact_secants_and_values(kind, parameters):
    points = sorted(POINTS + [point + 2.0**-40 for point in POINTS])
    values = [ORACLES[kind][0](mpf(point), *parameters) for point in points]
    secants = [(fb - fa) / (mpf(b) - a) for (a, fa), (b, fb) in pairwise(zip(points, values, strict=True))]
    spans = list(combinations(range(len(points)), 2))
    low, high = floats(points)[torch.tensor(spans)].T
    op = op_of(kind, parameters)
    bounds = torch.stack([*slopes(op, low, high), *image(op, low, high)], 1).tolist()
    # An oracle of 400 bits cannot tell a slope from its limit far out in a tail.
    blur = mpf(2) ** -330 if kind in SMOOTH else 0
    for (i, j), (flattest, steepest, least, most) in zip(spans, bounds, strict=True):
        assert flattest <= min(secants[i:j]) + blur and max(secants[i:j]) <= steepest + blur
        assert least <= min(values[i : j + 1]) and max(values[i : j + 1]) <= most


@every_curve
@pytest.mark.parametrize("span", [(-8, 8), (-8, -3), (-3, -1), (-1, 0), (-0.5, 0.5), (0, 2), (1, 3), (3, 8)])
def test_slopes_and_images_are_reached(kind, parameters, span):
    x = torch.linspace(*span, 20001, dtype=torch.float64)
    values = ORACLES[kind][1](x, *parameters)
    op = op_of(kind, parameters)
    for bounds, samples in ((slopes, values.diff() / x.diff()), (image, values)):
        assert torch.allclose(torch.stack(bounds(op, x[0], x[-1])), torch.stack(samples.aminmax()), atol=2e-3)


@pytest.mark.parametrize("kind", SMOOTH)
def test_the_formulas_use_a_small_part_of_their_allowance(kind):
    x = torch.cat([scattered(150, binades=4), floats([-700, -SATURATION, 0, 1e-300, SATURATION, 1e30])])
    exact, curve = ORACLES[kind][0], SMOOTH[kind]
    for point, value in zip(x.tolist(), curve.function(x).tolist(), strict=True):
        allowed = LIBM_ERROR * (abs(value) + min(abs(point), SATURATION))
        assert abs(value - exact(mpf(point))) <= allowed / 32
    x = x.clamp(-SATURATION, SATURATION)
    for point, slope in zip(x.tolist(), curve.derivative(x).tolist(), strict=True):
        assert abs(slope - mpmath.diff(exact, point, h=mpf(2) ** -100)) <= LIBM_ERROR / 32


@every_curve
def test_infinite_ends_give_the_limits(kind, parameters):
    op = op_of(kind, parameters)
    low, high = floats([-math.inf, -math.inf, 1, -LARGEST]), floats([math.inf, -1, math.inf, LARGEST])
    near = low.clamp(min=-1e5), high.clamp(max=1e5)
    assert torch.equal(torch.stack(slopes(op, low, high)), torch.stack(slopes(op, *near)))
    for far, bound in zip(image(op, low, high), image(op, *near), strict=True):
        grows = bound.abs() > 100
        assert torch.allclose(far[~grows], bound[~grows], rtol=0, atol=1e-10)
        assert (far * bound.sign() > 1e300)[grows].all()
        assert far[:3][grows[:3]].isinf().all()


@every_curve
def test_an_unknown_end_proves_nothing(kind, parameters):
    op, unknown, everywhere = op_of(kind, parameters), floats(math.nan), floats([-math.inf, math.inf])
    assert slopes(op, unknown, unknown) == slopes(op, *everywhere)
    assert torch.stack([*image(op, unknown, floats(1)), *image(op, floats(1), unknown)]).isnan().all()


@pytest.mark.parametrize("kind", ["leaky_relu", "elu"])
def test_parameters_per_channel_broadcast_against_plain_ends(kind):
    low, high, channels = floats(-2), floats(-1), [0.5, -3.0]
    for bounds in (slopes, image):
        together = torch.stack(bounds(Activation(kind, (floats([channels]),)), low, high))
        apart = [torch.stack(bounds(op_of(kind, (value,)), low, high)) for value in channels]
        assert torch.equal(together, torch.stack(apart, 1)[:, None])
