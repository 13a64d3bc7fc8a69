"""Each rounding term by itself, against exact arithmetic. What would hide it is replaced by exact numbers."""

import math
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch

from certgsvd.core.claims import jacobians as claims
from certgsvd.core.crown.refinement import stored
from certgsvd.core.graph import ops
from certgsvd.core.graph.domain import Domain
from certgsvd.core.jacobians import bounds, check, secants, taylor, unbounded
from certgsvd.core.jacobians.secants import System
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.trees.subproblems import Duals
from tests.nets import build, mlp
from tests.rigor.exact import SMALLEST, floats, holds, rational
from tests.rigor.worst_case import Erring

MANY, SMALL = 4096, 2.0**-60
ONE, ONES = floats([[1.0]]), torch.ones(1, MANY, dtype=torch.float64)


def mantissas(*shape):
    return 1 + torch.rand(shape, dtype=torch.float64)


def system_of(matrix, widths=(), error=0.0):
    return System(floats([matrix]), widths, floats([error]), torch.zeros(1, sum(widths)).long())


def bound_of(system, norm):
    axes = bounds.axes_of(system)
    return bounds.entry_bounds(system).max() if norm is None else bounds.norm_bounds(system, norm, axes)


def root_of(measure):
    roots = measure.roots(torch.zeros(1).long(), stored(measure.graph, None, 1, None))
    return roots, roots.whole()


@pytest.mark.parametrize("norm", [1.0, 2.0, math.inf, None])
def test_a_system_s_error_is_added_upward_and_a_nan_bounds_nothing(norm):
    assert bound_of(system_of([[SMALL]], error=1.0), norm) > 1
    assert bound_of(system_of([[1.0]], error=math.nan), norm) == math.inf


def test_images_cover_an_underflow_and_an_overflow():
    assert bounds._Images(system_of([[1e-200, 0], [0, 1e-200]], (1,)), ONE[None]).high > 0
    images = bounds._Images(system_of([[1e200, 0], [0, 1e200]], (1,)), ONE[None])
    assert images.high == -images.low == images.powers(1) == math.inf
    assert bounds._Images(system_of([[math.nan]]), ONE[None]).high == math.inf


def test_sums_of_the_images_ends_are_rounded_up(monkeypatch):
    images = bounds._Images(system_of([[1.0]] * MANY), ONE[None])
    images.low = images.high = ONES[None]
    monkeypatch.setattr(bounds, "_images", lambda *_: (ONES[..., None], ONES[..., None]))
    with Erring(-1):
        assert images.powers(1) >= MANY
        assert bounds.norm_bounds(system_of([[1.0] * MANY]), math.inf, None) >= MANY


@pytest.mark.parametrize("scale", [1.0, 9 * SMALLEST])
def test_inner_products_are_bounded_by_the_exact_lengths(monkeypatch, scale):
    seen, squares = [], scale * mantissas(1, 40) * 2.0 ** torch.randint(2, (40,))
    monkeypatch.setattr(bounds, "_largest_eigenvalues", lambda products, _: seen.append(products) or ONE[0])
    far = torch.full((1, 40, 1), 9.0, dtype=torch.float64)
    bounds._spectral(torch.eye(40).double()[None], -far, far, squares)
    assert (rational(seen[0][0]) ** 2 >= rational(squares.T) * rational(squares)).all()


def test_a_basis_s_skew_is_bounded_from_above(monkeypatch):
    monkeypatch.setattr(bounds, "_largest_eigenvalues", lambda *_: ONE[0])
    basis, zeros = floats([0.75] + [1] * 63).diag()[None], torch.zeros(1, 64, 1, dtype=torch.float64)
    assert rational(bounds._spectral(basis, zeros, zeros, zeros[..., 0])) >= Fraction(4, 3)


def test_an_eigenvalue_s_quotient_and_root_are_rounded_up(monkeypatch):
    levels, skews = mantissas(2000) * 2.0 ** torch.randint(2, (2000,)), torch.rand(2000).double() / 3
    levels[:20] = 9 * SMALLEST
    monkeypatch.setattr(bounds, "_largest_eigenvalues", lambda *_: levels)
    monkeypatch.setattr(bounds, "norm_up", lambda _: skews)
    found = bounds._spectral(ONE[None], ONE[None], ONE[None], ONE)
    assert (rational(found) ** 2 * (1 - rational(skews)) >= rational(levels)).all()


def test_a_subnormal_eigenvalue_is_rounded_up():
    """It is 1 + √2 units."""
    found = bounds._largest_eigenvalues(SMALLEST * floats([[[2, 1], [1, 0]]]), torch.eye(2).double())
    assert 3 * SMALLEST <= found < 1e-300


def test_a_taylor_model_s_spread_is_rounded_up_and_its_nan_is_passed_over(monkeypatch):
    measure = check.Measure(mlp([ONE]).graph, Domain(0, 1).fitted((1,)), None, False, 1)

    def highest(mid, rad):
        model = Ball(floats(mid).view(1, 2, 1, 1), floats(rad).view(1, 2, 1, 1))
        monkeypatch.setattr(check, "taylor_model", lambda *_: model)
        return measure.bounds(root_of(measure)[1], system_of([[1.0]]), None)[0, 0]

    assert SMALL <= highest([-1, 1], [SMALL, 0]) < 1e-9
    assert 1 <= highest([math.nan, 0], [0, 0]) < 1.001


@pytest.mark.parametrize(("norm", "exact"), [(1.0, MANY), (2.0, 64)])
def test_the_norm_of_a_taylor_model_s_radii_is_added_upward(monkeypatch, norm, exact):
    def bound(at_corners, rad):
        monkeypatch.setattr(check, "norm_bounds", lambda *_: at_corners * ONE[0])
        return check._at_corners(
            Ball(torch.zeros_like(rad)[None, ..., None], rad[None, ..., None]), norm, ONE
        )

    with Erring(-1):
        assert bound(0, ONES) >= exact
    assert bound(1, SMALL * ONE) > 1 and bound(1, math.nan * ONE) == math.inf


def pass_with(sizes):
    run = secants._Pass(mlp([ONE]).graph, ONE, ONE, 1)
    run.sizes = sizes
    return run


def scaled(run, form, least, most):
    entries = torch.zeros_like(form.size).long()
    return run.scaled(form, least + 0 * form.size, most + 0 * form.size, entries)


def test_a_linear_map_pays_for_its_sums():
    with Erring(-1):
        total = pass_with(ONE).summed(MANY, secants._Form(ONES[None], ONES, 0 * ONES))
    assert total.size >= MANY and total.error >= MANY - total.matrix[0] > 0


def test_a_coefficient_that_underflows_is_paid_for_at_its_symbol_s_size():
    def shrunk(x):
        return 1e-200 * x

    found = pass_with(1e200 * ONE).mapped(shrunk, shrunk, 1, secants._Form(1e-200 * ONE[None], ONE, 0 * ONE))
    assert found.matrix == 0 and found.error > 0.99e-200


def test_a_factor_pays_for_its_product_and_for_the_error_that_it_carries():
    values, factors = mantissas(2, 1, 200)
    exact = rational(values) * rational(factors)
    found = scaled(pass_with(ONE), secants._Form(values[None], values, 0 * values), factors, factors)
    assert holds(Ball(found.matrix[0], found.error), exact)
    carried = scaled(pass_with(ONE), secants._Form(0 * values[None], 0 * values, values), factors, factors)
    assert (rational(carried.error) >= exact).all()


@pytest.mark.parametrize(("entry", "factor"), [(1.0, 1.0), (2.0**-100, 0.6 * 2.0**-974)])
def test_a_factor_s_sizes_cover_its_rows(entry, factor):
    """The second products are rounded up to the least subnormal."""
    form, run = secants._Form(entry * ONES[..., None], ONE, 0 * ONE), pass_with(ONES)
    with Erring(-1):
        found = scaled(run, form, 0, 2 * factor)
        known = scaled(pass_with(ONES), form, factor, factor)
    assert run.sizes[0, -1] >= MANY * run.blocks[0].max() > 0
    assert known.size >= MANY * found.matrix[0, 0] > 0


def test_the_outputs_errors_are_summed_upward(monkeypatch):
    monkeypatch.setattr(secants, "walk_to_output", lambda *_: secants._Form(ONES[None], ONES, ONES))
    with Erring(-1):
        assert secants.secant_system(mlp([ONE]).graph, torch.zeros(1).long(), ONE, ONE).error >= MANY


@pytest.fixture
def factors_of(monkeypatch):
    """The ends of each factor of a rule, if its positive input and its own value are known exactly."""

    def factors(op, x, value):
        node, found = replace(mlp([ONE]).graph.output, op=op, shape=x.shape[1:]), []
        run = SimpleNamespace(
            ball=lambda _: SimpleNamespace(low=x, high=x, mid=x, magnitude=x, least_magnitude=x),
            entries_of=lambda _: torch.zeros_like(x).long(),
            scaled=lambda _, least, most, entries: found.append((least, most)),
            mapped=lambda *_: None,
            summed=lambda *_: None,
        )
        monkeypatch.setitem(
            secants.ENCLOSURE_RULES, type(op), lambda *_: SimpleNamespace(low=value, high=value)
        )
        secants.SECANT_RULES[type(op)](run, node, secants._Form(x[:, None], x, x))
        return found

    return factors


def between(ends, exact):
    return (rational(ends[0]) <= exact).all() and (exact <= rational(ends[1])).all()


def test_a_length_s_factors_are_rounded_outward(factors_of):
    x, length = mantissas(1, 50), floats([[13.0]])
    assert between(factors_of(ops.Length(0.0), x, length)[0], rational(x) / 13)


def test_a_softmax_s_factors_are_rounded_outward(factors_of):
    shares = mantissas(1, 8) / 12
    exact = rational(shares.T) * rational(shares) * rational(1 - torch.eye(8))
    assert between(factors_of(ops.Softmax(0, False), shares, shares)[0], exact.flatten())


@pytest.mark.parametrize(
    ("entry", "width", "eps"),
    [(1.0, 768, 0.0), (1.7e-162, 3, 0.0), (1e-170, 3, 0.0), *((0.0, 3, eps) for eps in (2.0, 3.0, 5.0, 7.0))],
)
def test_a_norm_s_factors_are_rounded_outward(factors_of, entry, width, eps):
    x = entry * ONES[:, :width]
    values, _, (least, most) = factors_of(ops.Normalize(eps, False), x, math.nan * x)
    square = Fraction(entry) ** 2 + Fraction(eps)
    assert rational(values[1])[0, 0] ** 2 >= width
    assert least.isfinite().all() and rational(least)[0, 0] ** 2 * square <= 1
    assert most.isinf().all() or rational(most)[0, 0] ** 2 * square >= 1


def test_a_taylor_model_s_radii_are_summed_upward():
    terms = floats([0, 1, SMALL]).view(1, 1, 3, 1)
    constant, _, reach = taylor._split(Ball(terms, terms))
    assert constant.rad > 1 and reach > 1 and taylor._widened(Ball(ONE, ONE), SMALL * ONE).rad > 1


@pytest.mark.parametrize(("width", "steepness"), [(1.0, 1.0), (1e-310, 1e-3), (1.0, 1e-320)])
def test_a_curve_s_level_and_its_rests_are_rounded_outward(monkeypatch, width, steepness):
    """On two segments with given slopes. The argument's model is ξ, so the secant's shows the bend."""
    node, zeros = build((300,), lambda b, x: b.activation(x, "tanh")).graph.output, 0 * ONES[:, :300]
    low, high = -width * mantissas(1, 300) / 1000, width * mantissas(1, 300)
    slopes = steepness * (mantissas(2, 300) + 99 * (torch.arange(300) % 2))
    intervals, pads, between_ends = [], [], Ball.between
    monkeypatch.setattr(taylor.activations, "slopes", lambda *_: (slopes, slopes))
    monkeypatch.setattr(Ball, "between", lambda *ends: intervals.append(ends) or between_ends(*ends))
    monkeypatch.setattr(taylor, "_widened", lambda ball, more: pads.append((ball.rad, more)) or ball)
    x = Ball.exact(floats([[0, 1], [1, 0]])[None, ..., None] + zeros)
    bend = rational(taylor._activation(node, x, low, high, 2).mid[0, 1, 1])
    ts = rational(torch.cat([low, low + 0.5 * (high - low), high])) - rational(low / 2 + high / 2)
    reach, (least, most), square = abs(ts).max(0), map(rational, intervals[0]), rational(intervals[1][1])
    radius, pad, rest = map(rational, (*pads[0], pads[1][1]))
    for level in (rational(slopes) - bend * ts[:-1], rational(slopes) - bend * ts[1:]):
        assert (least - pad <= level).all() and (level <= most + pad).all()
    assert (pad >= abs(bend) * reach / 2**52).all()
    assert (square >= reach**2).all() and (rest >= radius * reach).all()


def test_on_all_inputs_a_nan_or_an_underflow_closes_no_piece():
    network = build((1,), lambda b, x: b.activation(b.dense(b.activation(x, "relu"), ONE), "relu"))
    roots, whole = root_of(check.Measure(network.graph, Domain(), 2.0, False))
    assert roots.bound(whole, roots.state, Duals(ONE, {}, math.nan * whole.low))[0] == -math.inf
    unknown = replace(whole, low=math.nan * whole.low)
    assert roots.box_of(unknown, network.graph.output) == (-math.inf, math.inf)
    assert unbounded._least(Ball.exact(-1e-200 * ONE), 1e-200 * ONE, 1e-200 * ONE) < 0


def test_an_attained_slope_covers_the_rounding_of_its_run(monkeypatch):
    monkeypatch.setattr(claims, "_rises", lambda *given: Ball.exact(ONES.T[: len(given[-1])]))
    points, steps, zeros = mantissas(2000, 1) / 1000, mantissas(2000), torch.zeros(2000).long()
    found = claims.enclosed_ends(mlp([ONE]).graph, Domain(), points, zeros, torch.arange(2000), steps)
    assert holds(found, 1 / (rational(points[:, 0] + steps) - rational(points[:, 0])))
