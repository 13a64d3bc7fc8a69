"""Each block rule and allowance, in a case that reaches it and where nothing else hides its absence."""

import itertools
import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import walk
from certgsvd.core.graph.ops import Reshape
from certgsvd.core.lipschitz import chains, products
from certgsvd.core.lipschitz.magnitudes import Groups, Magnitude, magnitudes
from certgsvd.core.lipschitz.output import OutputEllipsoid, block_ellipsoid, coordinate_gains
from certgsvd.core.lipschitz.rules import normalize_gains
from certgsvd.core.lipschitz.witness import slopes_down
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.scalar import ONE, UpperBound
from certgsvd.frontends import layers
from certgsvd.search.ellipsoids import matrices as search_matrices
from certgsvd.search.ellipsoids.matrices import block_bounds
from tests.lipschitz.ellipsoid_helpers import block_bound
from tests.nets import build, jacobian
from tests.random_graphs import randn
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring, lossy

PLAIN = {"stride": [1], "dilation": [1], "margins": [(0, 0)], "groups": 1}
ONES = torch.ones(1, 1, 2)


def pooled(builder, x):
    return layers.max_pool(builder, x, [layers.sliding_windows(builder, 3, 2, 1, 1, (0, 0), False)])


def attend(builder, x, axis=-1, keep=None):
    """The shares, and the attention, of x on itself."""
    shares = builder.softmax(builder.matmul(x, builder.rearrange(x, torch.t)), axis, keep=keep)
    return shares, builder.matmul(shares, x)


# A network on three positions, and its constant.
REACHED = {
    "scale": (lambda b, x: b.affine(x, scale=-3.0), 3),
    "divide": (lambda b, x: b.affine(x, divisor=0.25), 4),
    "copies": (lambda b, x: b.rearrange(x, lambda at: at.repeat(1, 4, 1)), 2),
    "steep negative slope": (lambda b, x: b.activation(x, "leaky_relu", -2.0), 2),
    "concat": (lambda b, x: b.concat([x] * 4, 1), 2),
    "max-pool": (pooled, math.sqrt(2) - 1e-15),
    "transposed": (lambda b, x: layers.conv_transpose(b, x, 2 * ONES[..., :1], None, **PLAIN), 2),
    "two taps": (lambda b, x: layers.conv(b, x, torch.tensor([[[1.0, -1.0]]]), None, **PLAIN), 1.73),
}


@pytest.mark.parametrize("case", REACHED)
def test_each_block_rule_is_reached(case, monkeypatch):
    monkeypatch.setattr(search_matrices, "MATRIX_SIDE", 0)
    body, constant = REACHED[case]
    assert constant <= float(block_bound(build((1, 1, 3), body).graph)) <= 1.1 * constant


def test_a_chain_s_matrix_keeps_what_rounding_lost():
    assert 2.0**-54 <= float(block_bound(build((1,), lossy).graph)) < 1e-13


def test_a_gain_is_rounded_up():
    for divisor in (1 + torch.rand(200, dtype=torch.float64)).tolist():
        graph = build((1,), lambda b, x, own=divisor: b.affine(x, scale=0.7, divisor=own, eps=0.1)).graph
        square = Fraction(0.7) ** 2 / (Fraction(divisor) + Fraction(0.1))
        assert Fraction(block_bound(graph).value) ** 2 >= square


@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_a_folded_weight_may_underflow(kind, monkeypatch):
    monkeypatch.setattr(search_matrices, "MATRIX_SIDE", 0)
    weight, scale = 1e-200 * torch.eye(2).double(), floats([[1e-140], [1e-140]])

    def body(b, x):
        x = b.affine(x, scale=scale)
        return (
            b.dense(x, weight, axis=1)
            if kind == "dense"
            else layers.conv(b, x, weight[..., None], None, **PLAIN)
        )

    assert block_bound(build((1, 2, 1), body).graph).value >= Fraction(1e-200) * Fraction(1e-140)


@pytest.mark.parametrize("centered", [False, True])
def test_a_normalisation_s_gain_holds_at_a_point_and_everywhere(centered):
    x = 5 + randn(3, 4)
    rows = rational(x) - centered * rational(x).sum(1, keepdims=True) / 4
    for eps in torch.rand(30, dtype=torch.float64).tolist():
        node = build((3, 4), lambda b, x, own=eps: b.normalize(x, own, centered)).graph.output
        assert Fraction(float(normalize_gains(node, None))) ** 2 * Fraction(eps) >= 1
    variances = (rows**2).sum(1, keepdims=True) / 4 + Fraction(eps)
    assert (rational(normalize_gains(node, (x, x))) ** 2 * variances >= 1).all()


def test_an_ellipsoid_s_constants_hold_for_every_generator_of_its_ball():
    ellipsoid = OutputEllipsoid.spanned_by(Ball(floats([[2.0], [-2.0]]), floats([[1.0], [1.0]])), ONE)
    assert float(ellipsoid.radius) >= math.sqrt(18)
    assert (ellipsoid.output_constants() >= 3).all() and ellipsoid.margin_constants()[0, 1] >= 6


def test_the_margin_of_nearly_equal_outputs():
    rows = floats([[1.0], [1 + 2.0**-30]])
    assert OutputEllipsoid.spanned_by(Ball.exact(rows), ONE).margin_constants()[0, 1] >= 2.0**-30


def test_rescaled_lengths_are_rounded_up():
    lengths = torch.rand(40, dtype=torch.float64)
    scale = UpperBound.of(0.75)
    assert (rational(OutputEllipsoid(40, scale).rescaled(lengths)) >= rational(lengths) * 3 / 4).all()


def test_layers_too_wide_for_the_readout_still_count(monkeypatch):
    monkeypatch.setattr(search_matrices, "READOUT_ENTRIES", 4)
    graph = build((9,), lambda b, x: b.dense(b.dense(x, torch.ones(4, 9)), torch.ones(1, 4))).graph
    units = block_bounds(graph, {})
    assert 12 <= float(block_ellipsoid(graph, units).radius) <= 12.001
    assert 12 <= coordinate_gains(graph, units, {}) <= 12.001


def test_gains_follow_each_entry_through_scalings_and_activations():
    graph = build((2,), lambda b, x: b.activation(b.affine(x, scale=floats([4.0, -8.0])), "sigmoid")).graph
    gains = coordinate_gains(graph, block_bounds(graph, {}), {})
    assert (gains >= floats([1.0, 2.0])).all() and gains[0] <= 1.001


def test_spectral_norms_are_reached():
    blocks = torch.block_diag(*[torch.ones(256, 256).double()] * 2)
    with Erring(-1):
        assert 256 <= products.spectral_norms(blocks) <= 256.001
    assert 2 <= products.spectral_norms(floats([[1.0, 0], [0, 2]])) <= 2.001
    assert 25 <= products.spectral_norms(floats([[9.0, 12], [12, 16]])) <= 25.001


def test_nine_equal_unit_rows_have_the_norm_three():
    graph = build((9, 4), lambda b, x: b.matmul(x, b.rearrange(x, torch.t))).graph
    ones, ids = torch.ones(9, 4).double(), torch.arange(9)[:, None].expand(9, 4)
    known = {0: Magnitude(-ones, ones, Groups(ids, ONE)), 1: Magnitude(-ones.T, ones.T, Groups(ids.T, ONE))}
    assert all(3 <= float(weight) <= 3.001 for weight in products.weights_of([graph.output], known))


def test_the_attention_rule_needs_a_softmax_over_the_keys_that_nothing_else_reads():
    def found(body):
        graph = build((3, 3), body).graph
        return any(products.attention_ending_at(graph, node) for node in graph.nodes)

    assert found(lambda b, x: attend(b, x)[1])
    assert not found(lambda b, x: attend(b, x, axis=0)[1])
    assert not found(lambda b, x: b.add(*attend(b, x)))


def test_a_mask_may_send_every_query_to_one_key():
    network = build((4, 1), lambda b, x: attend(b, x, keep=torch.arange(4) == 0)[1])
    zero = torch.zeros(4, 1).double()
    units = block_bounds(network.graph, {0: (zero, zero)})
    assert float(units[-1].weights[2]) >= jacobian(network, zero).norm() == 2


def normalized(builder, x):
    return builder.normalize(x, 1e-9, False)


BOUNDED = {
    "softmax": lambda b, x: b.softmax(x, -1),
    "copies": lambda b, x: b.rearrange(normalized(b, x), lambda at: at[:, [0, 0, 0]]),
    "across rows": lambda b, x: b.dense(normalized(b, x), torch.ones(1, 3), axis=0),
    "shifted": lambda b, x: b.affine(normalized(b, x), shift=floats([[0.0], [-10.0], [-20.0]])),
}


@pytest.mark.parametrize("case", BOUNDED)
def test_magnitudes_hold_at_the_extreme_inputs(case):
    graph = build((3, 2), BOUNDED[case]).graph
    x = floats(list(itertools.product((-1e3, 0.0, 1e3), repeat=6))).view(-1, 3, 2)
    known = magnitudes(graph, {}, set(range(len(graph.nodes))))
    for node, value in walk(graph, VALUE_RULES, x):
        own = known[node.index]
        assert ((own.low <= value) & (value <= own.high) & (value.abs() <= own.size)).all()
        assert all(value.norm(dim=axis).max() <= own.fibre_norm(axis) for axis in (-1, -2))
        # No point is nearer than half their distance to both of two rows.
        assert (value[:, 0] - value[:, -1]).norm(dim=1).max() / 2 <= own.fibre_norm(-1, centered=True)


def test_a_slope_is_rounded_down_from_the_least_rise():
    pairs, rise = randn(200, 1), randn(100, 1)
    runs = abs(rational(pairs[:100]) - rational(pairs[100:]))
    for share in (0, 0.5):
        slopes = slopes_down(Ball(rise, share * rise.abs()), pairs)
        assert (rational(slopes[:, None]) * runs <= abs(rational(rise)) * Fraction(1 - share)).all()
    assert slopes_down(Ball.exact(floats([[math.inf]])), pairs[:2]) == 0


def test_the_attention_rule_takes_one_scale_and_no_logarithm():
    def found(scale, log):
        def body(b, x):
            return b.matmul(b.softmax(b.affine(b.matmul(x, x), scale=scale), -1, log), x)

        graph = build((2, 2), body).graph
        return bool(products.attention_ending_at(graph, graph.output))

    assert found(2.0, False) and not found(2.0, True) and not found(floats([1.0, -1.0]), False)


def test_the_attention_weights_are_those_of_the_lemma():
    """Four tokens of one entry within ±2, so that each radius is 2."""
    graph, two = build((4, 1), lambda b, x: attend(b, x)[1]).graph, torch.full((4, 1), 2.0).double()
    weights = block_bounds(graph, {0: (-two, two)})[-1].weights
    assert all(exact <= found.value < exact + 1e-9 for exact, found in zip((4, 8, 2), weights, strict=True))


def test_a_gain_is_folded_only_along_its_neighbour_s_channels():
    """The gains act on the rows, and the weight on the columns."""

    def body(b, x):
        return b.affine(b.dense(x, floats([1.0, 1e-3]).diag()), scale=floats([[1e-3], [1.0]]))

    def reshaped(b, x):
        return b.affine(
            b.reshape(b.dense(x, floats([1.0, 1e-3]).diag(), axis=1), (2, 2, 1)),
            scale=floats([[1e-3], [1.0]]),
        )

    for graph in (build((2, 2), body).graph, build((1, 2, 2), reshaped).graph):
        nodes = [node for node in graph.nodes[1:] if not isinstance(node.op, Reshape)]
        assert chains._product_of_pieces(nodes).value >= 1


def test_a_constant_past_float64_is_infinite_even_for_a_length_of_zero():
    assert OutputEllipsoid(1, UpperBound.of("1e999")).rescaled(floats([0.0])) == math.inf


@pytest.mark.parametrize(
    ("body", "reached"),
    [(lambda b, x: b.normalize(x, 1e-9, False), -1.4), (lambda b, x: b.softmax(x, 0, log=True), -1e9)],
    ids=["normalize", "log-softmax"],
)
def test_a_bounded_row_may_be_negative(body, reached):
    assert (magnitudes(build((2,), body).graph, {}, {1})[1].low <= reached).all()


def test_a_quotient_is_rounded_up():
    assert 3 * Fraction(block_bound(build((1,), lambda b, x: b.affine(x, divisor=3.0)).graph).value) >= 1
