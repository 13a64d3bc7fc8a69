"""Each allowance of the checking pass, in a case where no other one hides its absence."""

import math
from dataclasses import replace
from fractions import Fraction

import mpmath
import pytest
import torch

from certgsvd.core.crown import backward, boxes, intervals, offsets, propagation, tangents
from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.lines import _offset_below, lines_of
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.relaxations import band_of
from certgsvd.core.crown.rows import Rows
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.graph import walk
from certgsvd.frontends import layers
from tests.crown.passes import margin_bounds, node_ranges, slope_shapes, state_of
from tests.crown.zoo import dense, relu, specs_of
from tests.nets import build, mlp
from tests.random_graphs import randn
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring

FIRST = torch.arange(1)


def exactly_at(value):
    return Enclosure(value, value, value, 0 * value, 0 * value)


def test_a_region_s_hull_is_rounded_outward():
    low, high = Region(floats([[1.0]]), floats([1e-20]), 2).hull()
    assert low < 1 < high


def test_a_box_grows_by_an_error_below_its_spacing():
    graph, one = build((1,), relu).graph, floats([[1.0]])
    y = intervals.enclose_node(graph.output, [exactly_at(one)], 1e-20 * one, intervals.rounding_of(graph))
    assert y.low < 1 < y.high


@pytest.mark.parametrize(("length", "bias"), [(2**16, 0.0), (1, 1e20)])
def test_the_allowance_holds_the_reference_s_rounding(length, bias):
    ones = torch.ones(1, length, dtype=torch.float64)
    graph = mlp([ones], [floats([bias])]).graph
    with Erring(-1):
        y = intervals.enclose_node(
            graph.output, [exactly_at(ones)], floats([[0.0]]), intervals.rounding_of(graph)
        )
    assert 0 < abs(rational(y.reference) - length - Fraction(bias)) <= rational(y.allowance)


def test_a_band_holds_a_relu_at_both_ends_in_exact_arithmetic():
    graph = build((99,), relu).graph
    low, high, reference = -randn(1, 99).abs(), randn(1, 99).abs(), randn(1, 99)
    x, y = Enclosure(low, high, reference, 0 * low, 0 * low), exactly_at(reference.relu())
    band = band_of(lines_of(graph.output.op, low, high), x, y, intervals.rounding_of(graph))
    slope, slope_gap, offset, offset_gap = map(rational, band.tables)
    for end in (low, high):
        upper = (slope + slope_gap) * (rational(end) - rational(reference)) + offset + offset_gap
        assert (rational(end.relu()) - rational(y.reference) <= upper).all()


def test_the_bound_on_a_ball_is_rounded_outward():
    a, region = randn(1, 40, 3), Region(torch.zeros(1, 3).double(), floats([1.0]), 2)
    at_input = offsets.input_bound(region, region.centers, intervals.rounding_of(mlp([a[0]]).graph))
    found = at_input(a, Rows(torch.arange(1), torch.arange(40)[None], 40, {}), None)
    assert (rational(found) ** 2 >= (rational(a) ** 2).sum(2)).all()


def test_a_coefficient_that_underflows_on_the_way_back():
    graph = build(
        (1,), lambda b, x: b.dense(relu(b, b.dense(x, floats([[1e300]]))), floats([[1e-200]]))
    ).graph
    region = Region(floats([[1.0]]), floats([0.5]), math.inf)
    assert margin_bounds(graph, region, floats([[[1e-200]]]), arithmetic="real") <= 0.5e-100


def test_a_circular_kernel_may_read_one_entry_twice():
    def body(b, x):
        options = {"stride": [1], "dilation": [2], "margins": [(0, 0)], "groups": 1}
        x = layers.pad(b, x, [(0, 0), (0, 0), (1, 1)], "circular")
        return layers.conv(b, x, torch.ones(1, 1, 2), None, **options)

    graph, region = build((1, 1, 2), body).graph, Region(torch.zeros(1, 1, 1, 2).double(), floats([1.0]), 2)
    assert (node_ranges(graph, region, arithmetic="real", work=0)[graph.output.index][1] >= 2).all()


def pooled(b, x):
    return b.max_over(b.reshape(x, (1, 1, 4)), torch.tensor([[0, 1], [2, 3]]), (2,))


BETWEEN = {
    "relu": relu,
    "max-pool": pooled,
    "square": lambda b, x: b.multiply(x, x),
    "normalize": lambda b, x: b.normalize(x, 0.1, True),
    "softmax": lambda b, x: b.softmax(x, -1),
    "length": lambda b, x: b.length(x),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_large_error_at_any_one_node_is_paid_in_full(name, monkeypatch):
    """Each sample errs at one node, with random signs."""
    graph = build(
        (4,), lambda b, x: dense(b, relu(b, dense(b, BETWEEN[name](b, dense(b, x, 4)), 3)), 2)
    ).graph
    erring = torch.arange(len(graph.nodes)).repeat(24)
    sizes = 0.3 * torch.rand(len(erring), dtype=torch.float64)
    allowed = [
        (sizes * (erring == n.index))[:, None].expand(-1, n.size).view(-1, *n.shape) for n in graph.nodes
    ]
    monkeypatch.setattr(
        propagation, "execution_error", lambda graph, node, ranges, arithmetic: allowed[node.index]
    )
    region, specs = Region(randn(len(erring), 4), 0 * sizes, math.inf), specs_of(graph, len(erring))
    ranges = node_ranges(graph, region, arithmetic="float32", work=math.inf)
    bounds = margin_bounds(graph, region, specs, arithmetic="float32")

    def error(node):
        return allowed[node.index] * randn(*allowed[node.index].shape).sign()

    rules = dict.fromkeys(VALUE_RULES, lambda node, *xs: VALUE_RULES[type(node.op)](node, *xs) + error(node))
    for _ in range(16):
        for node, value in walk(graph, rules, region.centers + error(graph.input)):
            assert ((ranges[node.index][0] <= value) & (value <= ranges[node.index][1])).all()
        assert (bounds <= (specs @ value.view(len(value), -1, 1))[..., 0]).all()


@pytest.mark.parametrize("erring", [None, 0, 1, 2, 3])
def test_a_ball_offset_pays_for_the_errors_before_it(erring, monkeypatch):
    """The sum of 16 ReLUs is largest where all entries rise together, errors included."""
    identity, error = torch.eye(16).double(), 0.05
    graph = build(
        (16,),
        lambda b, x: b.dense(
            relu(b, b.dense(relu(b, b.affine(x, shift=9.0)), identity, torch.full((16,), -9.0))),
            -torch.ones(1, 16),
        ),
    ).graph
    monkeypatch.setattr(
        propagation,
        "execution_error",
        lambda graph, node, ranges, arithmetic: torch.full(
            (1, node.size), error * (node.index == erring)
        ).double(),
    )
    region, balls = Region(torch.zeros(1, 16).double(), floats([1.0]), 2), {3: floats(1.0)}
    shapes, specs = slope_shapes(graph, 1, 2), torch.ones(1, 1, 1)
    bounds = [
        margin_bounds(graph, region, specs, arithmetic="float32", balls=balls, slopes=slopes)
        for tuning in range(-40, 41, 10)
        for slopes in [
            {key: torch.full((1, *shape), tuning, dtype=torch.int8) for key, shape in shapes.items()}
        ]
    ]
    worst = -16 * (0.25 + error * (erring is not None))
    assert 1.3 * worst <= max(bounds) <= worst


def test_a_line_stays_below_a_kink_inside_a_cell():
    ends, one = floats([[-1.0], [1.0]]), floats([[1.0]])
    assert -1e-9 < _offset_below(ends, ends.abs(), -one, one, 0 * one) <= 0


def test_a_line_s_offset_is_rounded_down():
    points, slope = randn(2, 40).sort(0).values, randn(1, 40)
    offset = _offset_below(points, 0 * points, 0 * slope, 0 * slope, slope)
    assert (rational(slope) * rational(points) + rational(offset) <= 0).all()


@pytest.mark.parametrize(
    ("body", "point", "direction"),
    [
        (lambda b, x: b.length(x), [1.0, 0.0], [0.0, 1.0]),
        (lambda b, x: b.normalize(x, 1e-9, False), [1.0, 0.0], [0.0, 1.0]),
        (lambda b, x: b.softmax(x, 0), [0.0, 0.0, 0.0], [0.0, 1.0, -1.0]),
    ],
)
def test_a_tangent_s_remainder_is_reached_where_the_first_output_is_level(body, point, direction):
    graph = build((1,), lambda b, x: body(b, b.dense(x, floats(direction)[:, None], floats(point)))).graph
    region, specs = Region(floats([[0.0]]), floats([1e-3]), math.inf), specs_of(graph, 1)
    values = specs[0] @ evaluate(graph, floats([[-1e-3], [1e-3]])).T
    assert (values >= margin_bounds(graph, region, specs, arithmetic="real").T).all()


def test_a_product_s_plane_allows_for_a_long_sum_that_cancels():
    graph = build((64, 64), lambda b, x: b.matmul(x, x)).graph
    region = Region(floats([1.0, -1.0]).repeat(1, 64, 32), floats([0.0]), 2)
    with Erring(1):
        assert margin_bounds(graph, region, torch.eye(1, 64 * 64)[None], arithmetic="real") <= 0


def test_a_margin_s_own_sum_is_rounded_down():
    graph, x, specs = build((3,), lambda b, x: x).graph, randn(1, 3), randn(1, 40, 3)
    bounds = margin_bounds(graph, Region(x, floats([0.0]), 2), specs, arithmetic="real")
    assert (rational(bounds) <= rational(specs) @ rational(x[0])).all()


def test_a_user_s_layer_may_take_either_end_of_its_range():
    one = floats([[1.0]])
    y, rows = (
        Enclosure(-one, one, 0 * one, 0 * one, 0 * one),
        Rows(torch.arange(1), torch.arange(2)[None], 2, {}),
    )
    _, constant = boxes.by_range(None, y, y, 1e-13, False)(floats([[[1.0], [-1.0]]]), rows, None, None)
    assert (constant <= -1).all()


def test_a_row_whose_sum_overflows_upwards_proves_nothing():
    graph = mlp([torch.ones(1, 1)]).graph
    state = state_of(graph, Region(floats([[0.0]]), floats([1.0]), 2), "real", 0, 64)
    state.at_input = lambda a, rows, window: a.new_full(a.shape[:2], math.inf)
    bounds = backward.entry_bounds(state, graph.output, 0, torch.ones(1, 2, dtype=torch.bool))
    assert (bounds == -math.inf).all()


def test_a_ball_offset_pays_its_input_s_allowance_for_the_coefficients_that_it_passes_on():
    """With a = 0 and g = 1, the constant may be at most the least −g·d − |g|·allowance = −4 − 16."""
    one, node = torch.ones(1, 16).double(), build((16,), relu).graph.output
    x = Enclosure(-one, one, 0 * one, 0 * one, one)
    offset = offsets.ball_offset(node, x, exactly_at(0 * one), floats([1.0]), 1e-13)
    assert (
        offset(0 * one[None], one[None], Rows(torch.arange(1), torch.arange(1)[None], 1, {}), None, None)
        <= -20
    )


def test_probes_move_with_the_errors_before_them(monkeypatch):
    graph, zero = build((2,), lambda b, x: b.softmax(x, 0)).graph, floats([[0.0, 0.0]])
    monkeypatch.setattr(propagation, "execution_error", lambda graph, node, ranges, arithmetic: zero + 0.1)
    state = state_of(graph, Region(zero, floats([0.0]), 2), "float32", math.inf, 64)
    assert (state.known[1].projected >= 0.1).all()


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("log", [False, True])
def test_a_softmax_s_tangent_allows_for_exp_with_no_help_from_the_pass(sign, log):
    """The gap between the logits rounds by almost half a step, which is 512 units of its exponential."""
    logits, node = (
        floats([[0.99 * 2.0**-44, -600.0]]),
        build((2,), lambda b, x: b.softmax(x, 0, log)).graph.output,
    )
    y, rows = (
        Enclosure(0 * logits - 1e3, 0 * logits + 1e3, *[0 * logits] * 3),
        Rows(FIRST, FIRST[None], 1, {}),
    )
    with Erring(sign):
        substitute = tangents.by_tangent(node, exactly_at(logits), y, 0.0, False)
    with mpmath.workprec(120):
        share = 1 / (1 + mpmath.exp(600 + mpmath.mpf(float(logits[0, 0]))))
        for side in (-1.0, 1.0):
            constant = float(substitute(floats([[[0.0, side]]]), rows, None, None)[1])
            assert constant <= side * (mpmath.log(share) if log else share)


def test_a_row_norm_is_for_one_weighted_sum_in_a_euclidean_ball():
    once, twice = (
        mlp([torch.ones(1, 4)]).graph,
        build((1,), lambda b, x: b.dense(b.dense(x, torch.ones(4, 1)), torch.ones(1, 4))).graph,
    )
    for graph, norm in ((once, math.inf), (twice, 2)):
        region = Region(torch.zeros(1, *graph.input.shape).double(), floats([1.0]), norm)
        assert node_ranges(graph, region, arithmetic="real", work=0)[graph.output.index][1] >= 4


def test_a_ball_offset_is_for_a_euclidean_ball_around_a_point_of_the_domain():
    graph = mlp([torch.eye(16), -torch.ones(1, 16)]).graph
    cube = Region(torch.zeros(1, 16).double(), floats([1.0]), math.inf)
    assert margin_bounds(graph, cube, torch.ones(1, 1, 1), arithmetic="real", balls={1: floats(1.0)}) <= -16
    corner = Region(floats([[0.9, 0.9]]), floats([1.0]), 2, Domain(center=[0, 0], within=1).fitted((2,)))
    assert offsets.ball_radii(corner, floats(1.0), floats([[0.0]]), 1e-13) == math.inf


def test_the_drift_of_an_input_and_of_a_node_without_slopes():
    one, graph = floats([[1.0]]), build((1,), lambda b, x: b.length(x)).graph
    known = {0: Enclosure(-one, one, 0 * one, one / 8, one / 8), 1: Enclosure(0 * one, one, *[0 * one] * 3)}
    assert offsets.drift_of(graph.input, known, [], 1e-13) >= 1 / 8
    # It may be executed as 0 where it is exactly 1, and be exactly 1 at the centre too.
    assert offsets.drift_of(graph.output, known, [one / 8], 1e-13) >= 2


@pytest.mark.parametrize(("norm", "radius"), [(math.inf, math.inf), (2, 1e9)])
def test_the_bound_on_a_box_is_rounded_outward(norm, radius):
    a, ends = randn(1, 40, 3), randn(2, 3).sort(0).values
    region = Region(ends.mean(0)[None], floats([radius]), norm, Domain(*ends).fitted((3,)))
    exact = (rational(a)[:, :, None] * (rational(ends) - rational(region.centers))).min(2).sum(2)
    found = offsets.input_bound(region, region.centers, 1e-13)(
        a, Rows(FIRST, torch.arange(40)[None], 40, {}), None
    )
    assert (rational(found) <= exact).all()


def test_a_narrowed_box_is_rounded_outward():
    one = floats([[1.0]])
    x = intervals.narrowed(
        Enclosure(0 * one, 2 * one, one, 0 * one, 0 * one), 1e-20 * one, 1e-20 * one, 1e-13
    )
    assert x.low < 1 < x.high
    x = intervals.narrowed(Enclosure(-2 * one, 2 * one, 1e-20 * one, 0 * one, 0 * one), one, one, 1e-13)
    assert x.high > 1


def test_a_lower_bound_that_overflowed_upwards_is_dropped():
    assert intervals.raised(floats([0.0, 0.0]), floats([math.inf, math.nan])).tolist() == [0, 0]


def test_a_user_s_layer_s_range_is_rounded_outward():
    low, high, reference = -randn(40, 1).abs(), randn(40, 1).abs(), randn(40, 1)
    y, rows = (
        Enclosure(low, high, reference, 0 * low, 0 * low),
        Rows(torch.arange(40), FIRST.expand(40, 1), 1, {}),
    )
    _, constant = boxes.by_range(None, y, y, 1e-13, False)(torch.ones(40, 1, 1).double(), rows, None, None)
    assert (rational(constant) <= rational(low) - rational(reference)).all()


RELAXED = {
    **BETWEEN,
    "gelu": lambda b, x: b.activation(x, "gelu"),
    "rms norm": lambda b, x: b.normalize(x, 0.1, False),
    "log-softmax": lambda b, x: b.softmax(x, -1, log=True),
    "product": lambda b, x: b.multiply(x, b.rearrange(x, lambda at: at.flip(-1))),
}


@pytest.mark.parametrize("name", RELAXED)
def test_each_relaxation_holds_at_points_of_its_box(name):
    """The inequality of one substitution, with no later step to add room."""
    graph, count = build((4,), RELAXED[name]).graph, 60
    node, radii = graph.output, torch.logspace(-2, 0.5, count, dtype=torch.float64)
    region = Region(randn(count, 4), radii, math.inf)
    state = state_of(graph, region, "real", math.inf, 2**16)
    # References off the middle, as a Euclidean ball within a box gives.
    shift = 0.5 * radii[:, None] * randn(count, 4).sign()
    references = dict(walk(graph, VALUE_RULES, region.centers + shift))
    known = [replace(state.known[n.index], reference=references[n], projected=None) for n in graph.nodes]
    a = specs_of(graph, count)
    rows, tuning = (
        Rows(torch.arange(count), torch.arange(a.shape[1]).expand(count, -1), 1, {}),
        randn(*a.shape).clamp(-1, 1),
    )
    relax = backward.BACKWARD_RULES[type(node.op)].function
    substitute = relax(node, *(known[i] for i in node.inputs), known[-1], state.rounding, True)
    parts, constant = substitute(a, rows, None, tuning)
    for _ in range(40):
        point = region.centers + radii[:, None] * (2 * randn(count, 4)).clamp(-1, 1)
        moves = [(value - references[n]).view(count, -1, 1) for n, value in walk(graph, VALUE_RULES, point)]
        planes = sum(part @ moves[i] for part, i in zip(parts, node.inputs, strict=True))
        assert ((a @ moves[-1] - planes)[..., 0] >= constant).all()


@pytest.mark.parametrize(("centered", "point"), [(False, [1.0, 1.0]), (True, [0.0, 1.0, -1.0])])
def test_a_normalised_entry_bends_though_only_another_one_moves(centered, point):
    direction = torch.eye(len(point))[:, 1:2]
    graph = build((1,), lambda b, x: b.normalize(b.dense(x, direction, floats(point)), 1e-9, centered)).graph
    x = evaluate(graph.up_to(1), floats([[-1e-3], [0.0], [1e-3]]))
    box = Enclosure(x[:1], x[2:], x[1:2], 0 * x[:1], 0 * x[:1])
    tangent = tangents.TANGENT_RULES[type(graph.output.op)](graph.output, box, None, 1e-13)
    y = evaluate(graph, floats([[-1e-3], [1e-3]]))[:, 0] - tangent.value[0, 0]
    slope = tangent.slope.moved(torch.eye(1, len(point))[None].double(), Rows(FIRST, FIRST[None], 1, {}))
    remainders = y - (x[::2] - x[1]) @ slope.flatten()
    assert ((-tangent.below[0, 0] <= remainders) & (remainders <= tangent.above[0, 0])).all()


def test_a_ball_offset_takes_the_worse_side_of_a_kink():
    """The sum of 16 ReLUs reaches 4 on the unit ball."""
    one, node = torch.ones(1, 16).double(), build((16,), relu).graph.output
    x = Enclosure(-one, one, 0 * one, 0 * one, 0 * one)
    offset = offsets.ball_offset(node, x, exactly_at(0 * one), floats([1.0]), 1e-13)
    assert offset(-one[None], 0 * one[None], Rows(FIRST, FIRST[None], 1, {}), None, None) <= -4


@pytest.mark.parametrize("body", [lambda b, x: b.reshape(x, (1, 1)), relu], ids=["moved", "nonlinear"])
def test_a_node_s_own_error_widens_its_box(body):
    node, one = build((1,), body).graph.output, floats([[1.0]])
    y = intervals.enclose_node(node, [exactly_at(one)], one.view(1, *node.shape) / 8, 1e-13)
    assert y.high >= 9 / 8 and y.allowance >= node.is_linear / 8
