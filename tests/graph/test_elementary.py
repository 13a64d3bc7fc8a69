"""sin, cos and the curves with poles, against mpmath and the runtimes."""

import math
from itertools import combinations, pairwise

import mpmath
import pytest
import torch
from mpmath import mpf

from certgsvd.core.crown.lines import lines_of
from certgsvd.core.graph import elementary
from certgsvd.core.graph.activations import LOCAL, WAVES, activate, image, slopes
from certgsvd.core.graph.enclose_wide import enclose_wide
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.precision import CURVE_ERROR
from tests.graph.test_activations import op_of, precise  # noqa: F401
from tests.graph.test_execution import errors_at
from tests.graph.test_execution_runtimes import in_onnxruntime
from tests.lipschitz.test_witness_wide import assert_holds, each, exact
from tests.nets import build
from tests.rigor.exact import floats

POSITIVE = [1e-150, 1e-30, 1e-5, 0.3, 1 - 2.0**-30, 1, 1.7, 40, 1e9, 1e100]
TURNS = [k * math.pi / 2 + off for k in (-3, -2, 0, 1, 2, 4, 10**6, 10**6 + 1) for off in (-1e-3, 0, 0.7)]
# The curve, its parameters, its definition, and ascending points of one interval that it covers.
CASES = {
    "sin": ("sin", (), mpmath.sin, [*TURNS, 1e15, 1e22, 1e300]),
    "cos": ("cos", (), mpmath.cos, [*TURNS, 1e15, 1e22, 1e300]),
    "exp": ("exp", (), mpmath.exp, [-1e4, -740, -30, -1, -1e-9, 1e-30, 0.3, 2, 88, 699]),
    "log": ("log", (), mpmath.log, POSITIVE),
    "1/x": ("reciprocal", (), lambda x: 1 / x, POSITIVE),
    "1/x below 0": ("reciprocal", (), lambda x: 1 / x, [-x for x in reversed(POSITIVE)]),
    "square": ("square", (), lambda x: x * x, [-1e100, -3, -0.1, 1e-200, 0.7, 2, 1e50]),
    **{f"power {p}": ("power", (p,), lambda x, p=p: x ** mpf(p), POSITIVE) for p in (0.5, 0.1, -1.3)},
    "power from 0": ("power", (2.5,), lambda x: x**2.5, [0, *POSITIVE]),
}
every_case = pytest.mark.parametrize(("kind", "parameters", "function", "points"), CASES.values(), ids=CASES)


def alone(kind, parameters, size=1):
    return build((size,), lambda b, x: b.activation(x, kind, *parameters)).graph


def moderate(points, count):
    """Ascending samples (count, 40) of the part of the points' span that lies within ±8."""
    low, high = max(points[0], -8), min(points[-1], 8)
    ends = (low + (high - low) * (0.02 + 0.96 * torch.rand(2, 40).double())).sort(0).values
    return torch.lerp(*ends, torch.linspace(0, 1, count).double()[:, None]).clamp(*ends)


def test_every_curve_has_a_case():
    assert {kind for kind, *_ in CASES.values()} == {*LOCAL, *WAVES}


@every_case
def test_slopes_and_images_hold_the_exact_secants_and_values(kind, parameters, function, points):
    points = sorted({float(x) for point in points for x in (point, math.nextafter(point, math.inf))})
    values = [function(mpf(point)) for point in points]
    secants = [(fb - fa) / (mpf(b) - a) for (a, fa), (b, fb) in pairwise(zip(points, values, strict=True))]
    spans, op = list(combinations(range(len(points)), 2)), op_of(kind, parameters)
    low, high = floats(points)[torch.tensor(spans)].T
    bounds = torch.stack([*slopes(op, low, high), *image(op, low, high)], 1).tolist()
    for (i, j), (flattest, steepest, least, most) in zip(spans, bounds, strict=True):
        assert flattest <= min(secants[i:j]) and max(secants[i:j]) <= steepest
        assert least <= min(values[i : j + 1]) and max(values[i : j + 1]) <= most


@every_case
def test_slopes_and_images_are_reached(kind, parameters, function, points):
    x, op = moderate(points, 4001), op_of(kind, parameters)
    values = activate(op, x)
    for bounds, samples in ((slopes, values.diff(dim=0) / x.diff(dim=0)), (image, values)):
        found, seen = torch.stack(bounds(op, x[0], x[-1])), torch.stack(samples.aminmax(dim=0))
        assert torch.allclose(found, seen, rtol=0.02, atol=5e-3)


@pytest.mark.parametrize(("kind", "quarter"), [("sin", 1), ("cos", 0)])
def test_a_far_crest_or_trough_between_two_floats_is_found(kind, quarter):
    halves = [int(k) for k in torch.logspace(0, 14, 300)]
    places = [(2 * k + quarter) * mpmath.pi / 2 for k in halves]
    near = floats([float(place) for place in places])
    below = floats([float(place) <= place for place in places]) > 0
    other = near.nextafter(torch.where(below, math.inf, -math.inf).double())
    least, most = image(op_of(kind, ()), near.minimum(other), near.maximum(other))
    assert torch.where(torch.tensor(halves) % 2 == 0, most == 1, least == -1).all()


@pytest.mark.parametrize("kind", WAVES)
def test_a_wave_is_bounded_on_the_whole_line(kind):
    low, high = floats([-math.inf, 3, -math.inf]), floats([math.inf, math.inf, 3])
    for bounds in (slopes, image):
        assert torch.stack(bounds(op_of(kind, ()), low, high)).tolist() == [[-1] * 3, [1] * 3]
    lines = lines_of(op_of(kind, ()), floats([-100]), floats([300]))
    assert [float(part) for part in (*lines.lower, *lines.upper)] == [0, -1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "parameters", "low", "high"),
    [
        *(("log", (), low, 1) for low in (0, -1, math.nan)),
        *(("reciprocal", (), *ends) for ends in ((0, 1), (-1, 0), (-1, 1), (-math.inf, math.inf))),
        ("power", (0.5,), 0, 1),
        ("power", (1.5,), -1e-300, 1),
        ("exp", (), 0, 701),
        ("square", (), 0, math.inf),
        ("square", (), -math.inf, 0),
    ],
)
def test_nothing_is_known_at_a_pole(kind, parameters, low, high):
    op, ends = op_of(kind, parameters), floats([low, high])
    assert torch.stack(slopes(op, *ends)).tolist() == [-math.inf, math.inf]
    assert torch.stack(image(op, *ends)).isnan().all()


def test_a_lower_bound_that_overflows_stays_finite():
    assert elementary.power_image(*floats([1e200, 1e201]), floats(2.5))[0] < math.inf


@every_case
def test_lines_stay_on_their_sides_and_close(kind, parameters, function, points):
    z, op = moderate(points, 401), op_of(kind, parameters)
    lines, values = lines_of(op, z[0], z[-1], tunable=True), activate(op, z)
    for lower, line in [(True, lines.lower), (False, lines.upper), *(tilt[:2] for tilt in lines.tilts)]:
        gaps = (values - line.slope * z - line.offset) * (1 if lower else -1)
        assert (gaps >= 0).all()
        assert (gaps.amin(0) <= 0.04 * (values.amax(0) - values.amin(0))).all()


@every_case
def test_many_digits(kind, parameters, function, points):
    x = moderate(points, 2)[0, :12]
    assert_holds(enclose_wide(alone(kind, parameters, 12), x[None], 8), each(function, exact(x)), 1e-35)


@pytest.mark.parametrize(("kind", "x"), [("log", 0), ("log", -1), ("reciprocal", 0), ("exp", 1e4)])
def test_many_digits_fail_at_a_pole(kind, x):
    with pytest.raises(OverflowError):
        enclose_wide(alone(kind, ()), floats([[x]]), 8)


@every_case
@pytest.mark.parametrize("arithmetic", ["float32", "float16", "bfloat16"])
def test_kernels_stay_within_their_errors(kind, parameters, function, points, arithmetic):
    sizes = torch.cat([torch.logspace(-44, 38, 2000), torch.linspace(0, 120, 2000)])
    x = torch.cat([sizes, -sizes]).to(getattr(torch, arithmetic))
    graph, x = alone(kind, parameters), x[x.isfinite()][:, None]
    error, wanted = errors_at(graph, x, arithmetic)[-1], evaluate(graph, x.double())
    runs = [getattr(torch, kind.replace("power", "pow"))(x, *parameters)]
    if (
        arithmetic == "float32"
        and (name := {(): kind.title(), (0.5,): "Sqrt"}.get(parameters, "Square")) != "Square"
    ):
        runs.append(in_onnxruntime(name, {}, x))
    for executed in runs:
        assert (((executed - wanted).abs() <= error) | error.isinf()).all()
    ordinary = (x > 0.1) & (x < 4)
    share = 2 * CURVE_ERROR if arithmetic == "float32" else 0.4
    assert (error <= share * (1 + wanted.abs()))[ordinary].all()


@pytest.mark.parametrize(
    ("kind", "parameters", "spelled"),
    [
        ("sin", (), lambda x: (x - (x / (2 * math.pi)).round() * (2 * math.pi)).sin()),
        ("exp", (), lambda x: (x * math.log2(math.e)).exp2()),
        ("power", (2.3,), lambda x: (x.log2() * 2.3).exp2()),
    ],
)
@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16"])
def test_a_fast_kernel_stays_within_its_error(kind, parameters, spelled, arithmetic):
    x = torch.logspace(-7, 7, 4000).to(getattr(torch, arithmetic))[:, None]
    graph = alone(kind, parameters)
    error = errors_at(graph, x, arithmetic)[-1]
    assert (((spelled(x) - evaluate(graph, x.double())).abs() <= error) | error.isinf()).all()
