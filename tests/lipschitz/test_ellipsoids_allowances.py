"""Each sector and allowance of the checking pass, in a case where nothing else hides its absence."""

import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.ellipsoids import dense, frequency, steps
from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.ellipsoids.sectors import Sector, between_slopes
from certgsvd.core.errors import ProofFailure
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.frontends import layers
from certgsvd.search.ellipsoids.matrices import block_bounds
from tests.lipschitz.ellipsoid_helpers import climbed, matrix_of, searched, whole
from tests.lipschitz.test_ellipsoids_exact import advancing, assert_above, circular_conv, last_stage, singular
from tests.nets import build, jacobian, mlp
from tests.random_graphs import randn
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring, lossy

NOWHERE = torch.zeros(0, dtype=torch.int64)
# An ellipsoid on which the sum of all 256 entries is 0.
BALANCED = floats([[1.0, -1.0], [-1.0, 1.0]]).repeat(128, 128)


def test_a_sector_holds_both_slopes():
    least = randn(60)
    most = least + torch.logspace(-16, 0, 60, dtype=torch.float64)
    sector = between_slopes("1", (60,), least, most)
    center, radius = rational(sector.center), rational(sector.radius)
    assert ((center - radius <= rational(least)) & (rational(most) <= center + radius)).all()


def test_noise_and_lengths_are_rounded_up():
    radius, multipliers = torch.rand(2, 40, dtype=torch.float64)
    noise = steps.weigh(Sector("1", (40,), None, radius), multipliers, (40,), (40,)).noise
    assert (rational(noise) >= rational(radius) ** 2 * rational(multipliers)).all()
    assert (rational(steps.lengths(radius)) ** 2 >= rational(radius)).all()


@pytest.mark.parametrize(("center", "scale"), [(0.3, 1.0), (1e-170, 2.0**1000)])
def test_a_sector_with_no_width_only_scales(center, scale):
    _, stage = last_stage((6,), lambda b, x: b.activation(x, "relu"))
    start, centers = scale * singular(6), center * (1 + torch.rand(6, dtype=torch.float64))
    weights = steps.Weights(NOWHERE, floats([]), centers, 0 * centers)
    found = steps.through_sector(start, stage, weights, dense.width)
    assert_above(rational(found), rational(centers)[:, None] * rational(start) * rational(centers))


def test_what_passes_a_sector_by_does_not_shrink():
    _, stage = last_stage((6,), lambda b, x: b.add(x, b.softmax(x, 0)))
    start, weights = singular(6), steps.weigh(stage.sector.op, floats([1e8]), (6,), (6,))
    assert_above(rational(steps.through_sector(start, stage, weights, dense.width)), rational(start))


def test_a_factor_s_matrix_holds_its_errors():
    assert dense.as_matrix(dense.Factor(floats([[1.0]]), floats([1.0]))) >= 4


def long_sum(builder, x):
    x = builder.dense(builder.dense(x, torch.ones(4096, 1)), torch.ones(1, 4096))
    return builder.dense(x, torch.ones(1, 1))


@pytest.mark.parametrize(("body", "gain"), [(lossy, 2.0**-54), (long_sum, 4096)])
def test_a_linear_factor_s_error(body, gain):
    with Erring(-1):
        factor = dense.linear_factor(last_stage((1,), body)[1], floats([1.0]))
    assert abs(rational(factor.rows) - Fraction(gain)) <= rational(factor.errors)


def test_a_linear_factor_may_underflow_on_the_way_back():
    _, stage = last_stage((2,), lambda b, x: b.dense(b.dense(x, floats([[1e-200, 0]])), floats([[1e-200]])))
    factor = dense.linear_factor(stage, floats([1e300, 1.0]))
    assert factor.rows[0, 0] + factor.errors >= 0.999e-100


def test_a_factor_step_keeps_what_its_linear_nodes_lose():
    _, stage = last_stage((1,), lambda b, x: lossy(b, b.activation(x, "leaky_relu", 1.0)))
    assert advancing(dense.Factor(floats([[1.0]]), floats([0.0])), stage)(floats([1.0])) >= 2.0**-108


def test_a_factor_s_small_error_adds_to_it_in_first_order():
    _, stage = last_stage((1,), lambda b, x: b.activation(x, "leaky_relu", 1.0))
    found = advancing(dense.Factor(floats([[1.0]]), floats([2.0**-32])), stage)(floats([1.0]))
    assert rational(found) >= (1 + Fraction(1, 2**32)) ** 2


def test_a_factor_that_is_dropped_still_has_its_multipliers_checked():
    _, stage = last_stage((2,), lambda b, x: b.softmax(x, 0))
    step = advancing(dense.Factor(floats([[3.0], [4.0]]), floats([0.0, 0.0])), stage)
    assert (step(floats([25.001])).diagonal() >= 25 / 4).all()
    with pytest.raises(ProofFailure):
        step(floats([24.999]))


@pytest.mark.parametrize("gap", [0.0, 2.0**-12])
def test_the_handover_keeps_what_its_linear_nodes_lose(gap):
    _, stage = last_stage((1, 1, 1), lambda b, x: lossy(b, x, gap))
    found = frequency.hand_over(frequency.Spectrum((1,), torch.ones(1, 1, 1).cdouble()), stage)
    assert rational(found) >= (Fraction(gap) + Fraction(1, 2**54)) ** 2


def test_a_dense_step_stays_positive_where_long_sums_cancel():
    _, stage = last_stage(
        (256,), lambda b, x: b.dense(b.activation(x, "leaky_relu", 1.0), torch.ones(1, 256))
    )
    with Erring(-1):
        assert advancing(BALANCED, stage)(torch.ones(256).double()) >= 0


def test_a_frequency_step_stays_positive_where_long_sums_cancel():
    weight = floats([-1.0, 1.0]).expand(1, 256, 2)
    graph = build(
        (1, 256, 2), lambda b, x: circular_conv(b, b.activation(x, "leaky_relu", 1.0), weight, 1)
    ).graph
    stage = relax(graph, whole(graph, graph.output.index), {}).frequency_stages[-1]
    groups = stage.sector.op.groups
    weights = steps.weigh(stage.sector.op, torch.ones(groups).double(), groups, groups)
    with Erring(-1):
        found = frequency.advance(frequency.Spectrum((2,), BALANCED[None].cdouble()), stage, weights)
    assert (found.blocks.real >= 0).all()


def test_the_handover_stays_positive_where_long_sums_cancel():
    _, stage = last_stage((1, 256, 1), lambda b, x: b.dense(x, torch.ones(1, 256), axis=1))
    with Erring(-1):
        assert frequency.hand_over(frequency.Spectrum((1,), BALANCED[None].cdouble()), stage) >= 0


def pooled(builder, x):
    return layers.max_pool(builder, x, [layers.sliding_windows(builder, 2, 2, 1, 1, (0, 0), False)])


def test_an_activation_stays_a_sector_if_more_than_a_pool_reads_it():
    """At (1, −1), the second entry of x − relu(x) has the slope 1."""

    def body(b, x):
        y = b.activation(x, "relu")
        return b.concat([b.affine(pooled(b, y), scale=0.1), b.add(x, b.affine(y, scale=-1.0))], 2)

    graph = build((1, 1, 2), body).graph
    assert float(climbed(relax(graph, whole(graph), {}))[0].radius) >= 1


def test_an_activation_stays_a_sector_if_the_section_ends_before_its_pool():
    """The ReLU may let (1, 0) through, though its inputs move together."""
    graph = build((1, 1, 1), lambda b, x: pooled(b, b.activation(b.dense(x, torch.ones(2, 1)), "relu"))).graph
    matrix = matrix_of(climbed(relax(graph, Section(0, 0, 2), {}))[0])
    assert torch.linalg.eigvalsh(matrix - floats([[1.0, 0], [0, 0]]))[0] >= 0


@pytest.mark.parametrize("op", ["multiply", "matmul"])
@pytest.mark.parametrize("scales", [(1.0, 0.0), (0.0, 1.0)])
def test_each_factor_of_a_product_meets_the_other_s_size(op, scales):
    def body(b, x):
        return getattr(b, op)(*(b.affine(x, scale=scale, shift=3 * (1 - scale)) for scale in scales))

    graph, one = build((1, 1), body).graph, floats([[1.0]])
    ranges = {index: (-one, one) if scale else (3 * one, 3 * one) for index, scale in enumerate(scales, 1)}
    assert 3 <= float(searched(relax(graph, whole(graph), ranges)).radius) <= 3.01
    assert 3 <= float(compose(block_bounds(graph, ranges))[graph.output.index]) <= 3.01


def test_the_sector_of_a_length_is_reached():
    graph = build((2,), lambda b, x: b.length(x)).graph
    assert 1 <= float(searched(relax(graph, whole(graph), {})).radius) <= 1.005


def conv(builder, x, taps, margins=(0, 0)):
    options = {"stride": [1], "dilation": [1], "margins": [margins], "groups": 1}
    return layers.conv(builder, x, floats([[taps]]), None, **options)


def minus(builder, x, y):
    return builder.add(x, builder.affine(y, scale=-1.0))


LEFT, RIGHT = ([0.0, 1.0], (0, 1)), ([1.0, 0.0], (1, 0))


def there_and_back(there, back):
    """Two shifts, less x: 0 on a circle, and −1 at one end."""
    return lambda b, x: minus(b, conv(b, conv(b, x, *there), *back), x)


# A network on two positions, a point, and the signs of the activation's inputs: 1, −1, or 0 for either.
ON_GRIDS = {
    "pool of relu": (lambda b, x: pooled(b, b.activation(x, "relu")), [1.0, -1.0], [0, -1]),
    "most slope": (lambda b, x: b.activation(x, "relu"), [1.0, -1.0], [1, -1]),
    "least slope": (lambda b, x: minus(b, x, b.activation(x, "relu")), [1.0, -1.0], [1, -1]),
    "padding before": (there_and_back(LEFT, RIGHT), [1.0, 1.0], [0, 0]),
    "padding after": (there_and_back(RIGHT, LEFT), [1.0, 1.0], [0, 0]),
    "masked": (
        lambda b, x: conv(b, conv(b, x, [0.0, 1, 0], (1, 1)), [0.0, 1, 0], (1, 1)),
        [1.0, 1.0],
        [0, 0],
    ),
    "scaled": (lambda b, x: conv(b, b.affine(x, scale=3.0), [1.0]), [1.0, 1.0], [0, 0]),
}


@pytest.mark.parametrize("case", ON_GRIDS)
def test_each_sector_on_a_grid_is_reached(case):
    body, point, signs = ON_GRIDS[case]
    network, signs = build((1, 1, 2), body), floats([[signs]])
    graph = network.graph
    ranges = {node.index: (2 * signs - 1, 2 * signs + 1) for node in graph.nodes}
    reached = torch.linalg.matrix_norm(jacobian(network, floats([[point]])), 2)
    assert (
        1
        <= reached
        <= float(searched(relax(graph, whole(graph, graph.output.index), ranges)).radius)
        <= 1.005 * reached
    )


def test_the_room_that_multipliers_leave_is_rounded_down(monkeypatch):
    _, stage = last_stage((40,), lambda b, x: b.activation(x, "relu"))
    start, limits, rooms = torch.rand(40).double().div(3).diag(), 9 + randn(40), []
    monkeypatch.setattr(steps, "completion", lambda room, borders: rooms.append(room) or 0 * room)
    steps.through_sector(start, stage, steps.weigh(stage.sector.op, limits, (40,), (40,)), dense.width)
    assert (rational(rooms[0].diagonal()) <= rational(limits) - rational(start.diagonal())).all()


@pytest.mark.parametrize(("radius", "multiplier"), [(0.5, -1.0), (0.5, math.inf), (math.inf, 1.0)])
def test_a_sector_and_its_multipliers_are_finite_and_positive(radius, multiplier):
    with pytest.raises(ProofFailure):
        steps.weigh(Sector("1", (1,), None, floats([radius])), floats([multiplier]), (1,), (1,))


def test_a_group_has_one_multiplier():
    with pytest.raises(ProofFailure, match="shape"):
        steps.weigh(Sector("1", (1,), None, floats([1.0])), floats([1.0, 2.0]), (2,), (2,))


def test_a_linear_step_that_overflows_is_refused():
    with pytest.raises(ProofFailure, match="overflowed"):
        steps.matrix_above(floats([[math.nan]]), floats([1.0]), 1e-15)


@pytest.mark.parametrize(
    "cuts", [[(0, 0, 5)], [(0, 0, 3)], [(2, 2, 5)], [(1, 1, 3)], [(0, 0, 1), (3, 3, 5)]], ids=str
)
def test_sections_compose_with_the_blocks_around_them(cuts):
    graph = mlp([floats([[3.0]]), floats([[5.0]]), floats([[7.0]])]).graph
    sections = tuple(Section(*ends) for ends in cuts)
    # The best multiplier of a ReLU is twice its input's variance.
    variances = {2: 9.0, 4: 225.0}
    multipliers = {
        str(index): floats([2 * variance / {0: 1, 1: 9, 2: 9, 3: 225}[section.start]])
        for section in sections
        for index, variance in variances.items()
        if section.start < index <= section.stop
    }
    proof = check(graph, {}, Evidence(sections, multipliers))
    assert 105 <= proof.upper.value <= 105.001 and 105 <= proof.ellipsoid.radius.value <= 105.001


def test_a_section_s_factor_keeps_its_errors():
    graph = build((1,), lambda b, x: b.dense(lossy(b, x), torch.ones(4, 1))).graph
    assert check(graph, {}, Evidence((whole(graph),))).upper.value >= 2.0**-53


def test_a_section_cannot_start_within_a_branch():
    graph = build((1,), lambda b, x: b.add(x, b.activation(b.affine(x, scale=2.0), "relu"))).graph
    with pytest.raises(ProofFailure, match="cuts"):
        check(graph, {}, Evidence((Section(1, 1, 2),), {"2": floats([2.0])}))


def test_sections_cannot_repeat():
    with pytest.raises(ProofFailure, match="cuts"):
        check(mlp([floats([[1.0]])]).graph, {}, Evidence((Section(0, 0, 1),) * 2))


def strided(builder, x):
    return layers.conv(
        builder, x, floats([[[1.0]]]), None, stride=[2], dilation=[1], margins=[(0, 0)], groups=1
    )


def relu(builder, x):
    return builder.activation(x, "relu")


NOT_ON_GRIDS = {
    "two grids": lambda b, x: b.add(relu(b, strided(b, x)), strided(b, relu(b, x))),
    "a circle in a larger grid": lambda b, x: conv(
        b, circular_conv(b, x, torch.ones(1, 1, 2), 1), [1.0] * 3, (1, 1)
    ),
    "a gather across channels": lambda b, x: b.rearrange(x, lambda at: at.flip(1)),
    "a dense layer across channels": lambda b, x: b.dense(x, torch.ones(2, 2), axis=1),
    "a gain that varies within a branch": lambda b, x: b.add(x, b.affine(x, scale=randn(4))),
    "a sum of two strides": lambda b, x: b.add(strided(b, x), conv(b, x, [1.0] * 3)),
    "a join along the space": lambda b, x: b.concat([x, x], 2),
}


@pytest.mark.parametrize("name", NOT_ON_GRIDS)
def test_layers_that_couple_frequencies_have_no_frequency_form(name):
    graph = build((1, 2 if "channels" in name else 1, 4), NOT_ON_GRIDS[name]).graph
    with pytest.raises(ProofFailure, match=r"frequency form|no grid"):
        assert relax(graph, whole(graph, graph.output.index), {}).frequency_stages


def test_the_live_tensors_are_not_mixed_up():
    def body(b, x):
        branch = b.affine(x, scale=2.0)
        for scale in (3.0, 5.0):
            branch = b.affine(b.activation(branch, "leaky_relu", 1.0), scale=scale)
        return b.add(branch, b.affine(x, scale=0.5))

    graph = build((1,), body).graph
    assert 30.5 <= float(climbed(relax(graph, whole(graph), {}))[0].radius) <= 30.501
