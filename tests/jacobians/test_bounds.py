"""The bounds of one piece, against autograd, enumeration and exact arithmetic."""

import itertools
import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.crown.refinement import all_unsettled
from certgsvd.core.graph.activations import CURVES
from certgsvd.core.graph.domain import Domain
from certgsvd.core.jacobians.bounds import axes_of, entry_bounds, norm_bounds
from certgsvd.core.jacobians.check import Measure, has_taylor_model
from certgsvd.core.jacobians.secants import System
from certgsvd.core.jacobians.signs import possible_signs
from certgsvd.core.jacobians.taylor import taylor_model
from certgsvd.core.lipschitz.norms import in_norm
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.lipschitz.pins import with_pins
from certgsvd.core.rigor.scalar import UpperBound
from certgsvd.frontends import layers
from certgsvd.search.jacobians.branching import singular_vectors
from tests.campaign import exact
from tests.nets import build, mlp, random_layers
from tests.random_graphs import randn, random_convnet, random_graph

NORMS = (1.0, 2.0, math.inf)


def root_of(measure):
    return measure.roots(torch.zeros(1).long(), all_unsettled(measure.graph, None)).whole()


def bound(network, domain, norm, transposed=False, segments=0):
    measure = Measure(network.graph, domain.fitted(network.input_shape), norm, transposed, segments)
    parts = root_of(measure)
    system = measure.system(parts)
    return measure.bounds(parts, system, singular_vectors(system.central))[0]


def jacobians_at(network, points):
    found = torch.autograd.functional.jacobian(lambda x: network(x).sum(0), points, vectorize=True)
    return found.flatten(2).transpose(0, 1)


def largest(matrices, norm):
    if norm is None:
        return torch.cat([matrices, -matrices], 1).flatten(1).amax(0)
    return torch.linalg.matrix_norm(matrices, norm).max()


def around(center, reach, count=48):
    points = center + reach * (3 * randn(count, *center.shape)).tanh()
    return Domain(center - reach, center + reach), points


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_is_bounded_and_the_bounds_converge(seed):
    network = random_graph(seed)
    center, norm, transposed = randn(*network.input_shape), (*NORMS, None)[seed % 4], seed % 8 < 4
    for reach in (0.3, 0.01, 1e-8):
        domain, points = around(center, reach)
        found = bound(network, domain, norm, transposed)
        seen = largest(jacobians_at(network, points), norm)
        assert (found >= seen - 1e-13).all()
    assert (found - seen).max() <= 1e-4 * (1 + seen.abs().max())


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: b.length(x, 0.0),
        lambda b, x: layers.max_pool(
            b, b.reshape(x, (1, 1, 2)), [layers.sliding_windows(b, 2, 2, 1, 1, (0, 0), False)]
        ),
        lambda b, x: b.normalize(x, 0.1, centered=True),
        lambda b, x: b.normalize(x, 1e-3, centered=False),
        lambda b, x: b.softmax(x, 1),
        lambda b, x: b.softmax(x, 1, log=True),
        lambda b, x: b.multiply(x, b.rearrange(x, lambda places: places.flip(1))),
    ],
)
def test_each_rule_holds_by_itself_on_wide_boxes(body):
    network = build((1, 2), body)
    for reach in (0.05, 0.5, 3.0):
        domain, points = around(randn(1, 2), reach, 400)
        assert (bound(network, domain, None) >= largest(jacobians_at(network, points), None)).all()


@pytest.mark.parametrize("kind", CURVES)
def test_a_taylor_model_holds_each_secant_at_its_midpoint(kind):
    parameters = {"leaky_relu": (0.2,), "clamp": (1.0, 2.1), "elu": (1.5,), "power": (1.5,)}.get(kind, ())
    shift = 0.0 if "elu" in kind else 2.0

    def body(b, x):
        z = b.activation(b.dense(x, randn(3, 2) / 2, shift + randn(3) / 9), kind, *parameters)
        return b.multiply(b.activation(b.dense(z, randn(2, 3) / 2), "tanh"), b.dense(z, randn(2, 3)))

    network = build((2,), body)
    domain, points = around(torch.zeros(2).double(), 0.2, 600)
    measure = Measure(network.graph, domain.fitted((2,)), None, False)
    parts = root_of(measure)
    model = taylor_model(network.graph, measure.free, parts.low, parts.high, 32)
    first, second = points.chunk(2)
    second = first.lerp(second, torch.logspace(-3, 0, 300).double()[:, None])
    places = torch.nn.functional.pad((first + second) / 0.4, (1, 0), value=1)
    predicted = torch.einsum("nk,kij,nj->ni", places, model.mid[0], first - second)
    allowed = (first - second).abs() @ model.rad[0].sum(0).T
    assert ((network(first) - network(second) - predicted).abs() <= allowed).all()


@pytest.mark.parametrize("norm", [*NORMS, None])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_taylor_model_loses_far_less_on_a_small_box(norm, transposed):
    network = mlp(*random_layers(2, 12, 12, 3), "tanh")
    assert has_taylor_model(network.graph, Domain(0, 1).fitted((2,)))
    domain, _ = around(torch.zeros(2).double(), 0.004)
    grid = torch.cartesian_prod(*[torch.linspace(-0.004, 0.004, 9, dtype=torch.float64)] * 2)
    seen = largest(jacobians_at(network, grid), norm)
    plain, curved = (bound(network, domain, norm, transposed, segments) - seen for segments in (0, 128))
    assert curved.min() >= 0 and curved.max() < plain.max() / 3


@pytest.mark.parametrize("segments", [1, 2, 5])
def test_a_few_segments_hold_a_curve_s_slope_everywhere(segments):
    network, ends = (
        build((1,), lambda b, x: b.activation(x, "relu")),
        torch.tensor([[-1.0, -1], [1, 1]]).double(),
    )
    model = taylor_model(network.graph, torch.zeros(1).long(), ends[:1], ends[1:], segments)
    x, (constant, slope) = torch.linspace(-1, 1, 200).double(), model.mid.flatten()
    assert ((x > 0).double() - constant - slope * x).abs().max() <= model.rad.sum() < 1.1


@pytest.mark.parametrize("length", [1.0, 0.9])
def test_directions_need_not_be_singular_vectors_nor_of_length_1(length):
    system = System(torch.ones(1, 2, 2).double(), (), torch.zeros(1).double(), torch.zeros(1, 0).long())
    assert 2 <= norm_bounds(system, 2.0, length * axes_of(system)) < 2.001 / length


def random_system(scale=1.0):
    matrix = randn(1, 7, 7) * (torch.arange(7) < 3 + torch.tensor([0, 0, 2, 2, 4, 4, 4])[:, None])
    matrix[:, 4:] *= scale
    return System(matrix, (2, 2), torch.zeros(1).double(), torch.zeros(1, 4).long())


def exact_vertices(system):
    """A norm is convex in each δ alone, so these matrices attain every bound."""
    for signs in itertools.product((-1, 1), repeat=system.symbols):
        rows = exact.fractions(torch.eye(system.inputs))
        for row, sign in zip(exact.fractions(system.matrix[0]), (*signs, 0, 0, 0), strict=True):
            if not sign:
                break
            rows = exact.np.vstack([rows, sign * (row[: len(rows)] @ rows)])
        yield exact.fractions(system.matrix[0, system.symbols :]) @ rows


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e100])
def test_a_system_and_its_transpose_bound_every_vertex(scale):
    system = random_system(scale)
    vertices = torch.stack(
        [torch.tensor((m / Fraction(scale)).astype(float)) for m in exact_vertices(system)]
    )
    for own, matrices in ((system, vertices), (system.transposed(), vertices.mT)):
        assert (entry_bounds(own).flatten() / scale >= largest(matrices, None)).all()
        for norm, bases in [*((norm, axes_of(own)) for norm in NORMS), (2.0, 0.9 * axes_of(own))]:
            found, truth = norm_bounds(own, norm, bases) / scale, largest(matrices, norm)
            assert truth <= found and (found < 2 * truth or scale < 1)
    assert norm_bounds(system, 2.0, axes_of(system)[:, [0, 0, 1]]) == math.inf


def test_a_bound_that_is_attained_still_covers_its_rounding():
    for _ in range(20):
        system = random_system()
        system.matrix.abs_()
        top, ends = list(exact_vertices(system))[-1], entry_bounds(system)[0, 0]
        assert (exact.fractions(ends) >= top).all() and (ends <= torch.tensor(top.astype(float)) + 1e-7).all()
        for norm, axis in ((1.0, 0), (math.inf, 1)):
            assert Fraction(float(norm_bounds(system, norm, axes_of(system)))) >= top.sum(axis).max()


@pytest.mark.parametrize("kind", ["relu", "tanh"])
@pytest.mark.parametrize("norm", [*NORMS, None])
def test_a_slope_that_float64_loses_is_covered(norm, kind):
    """The two large terms cancel and take the small one with them."""
    weights = [torch.tensor([[2.0**60], [1], [-(2.0**60)]]).double(), torch.ones(1, 3).double()]
    network = build((1,), lambda b, x: b.activation(b.dense(b.dense(x, weights[0]), weights[1]), kind))
    assert bound(network, Domain(0, 1e-30), norm, segments=4)[0] >= 1


@pytest.mark.parametrize("seed", range(12))
def test_no_derivative_has_a_sign_that_was_ruled_out(seed):
    network = random_graph(100 + seed) if seed % 2 else random_convnet(seed)[0]
    domain, points = around(randn(*network.input_shape), 0.1, 8)
    measure = Measure(network.graph, domain.fitted(network.input_shape), None, False)
    parts = root_of(measure)
    possible = possible_signs(network.graph, measure.free, parts.low, parts.high).flatten()
    assert (largest(jacobians_at(network, points), None)[~possible] <= 0).all()


def test_signs_follow_weights_slopes_and_products():
    def body(b, x):
        z = b.activation(b.dense(x, torch.tensor([[1.0, -2, 0], [3, 0, 0]]).double()), "relu")
        falling = b.affine(z, scale=torch.tensor([1.0, -1]).double(), divisor=torch.tensor(-2.0).double())
        return b.concat(
            [b.multiply(z, b.affine(z, shift=torch.tensor(-9.0).double())), falling, b.activation(z, "cos")],
            0,
        )

    network = build((3,), body)
    ends = bound(network, Domain(-0.5, 0.5), None).view(2, 6, 3)
    assert (ends[0, 2:4] <= 0).tolist() == [[True, False, True], [False, True, True]]
    assert (ends[1, 2:4] <= 0).tolist() == [[False, True, True], [True, True, True]]
    _, points = around(torch.zeros(3).double(), 0.5, 200)
    assert (ends.flatten() >= largest(jacobians_at(network, points), None)).all()


@pytest.mark.parametrize("norm", [1.0, math.inf])
def test_absolute_values_bound_any_convnet_and_are_exact_for_one_layer(norm):
    def without_l2(graph, size=1e30):
        huge = UpperBound.of(size)
        return float(in_norm(graph, {}, huge, OutputEllipsoid(graph.output.size, huge), norm))

    for seed in range(8):
        network = random_convnet(seed)[0]
        assert without_l2(network.graph) >= largest(
            jacobians_at(network, randn(4, *network.input_shape)), norm
        )
    weight = randn(4, 9)
    pinned = with_pins(mlp([weight]).graph, Domain(0, torch.arange(9).clamp(max=1)).fitted((9,)))
    assert 1 <= without_l2(pinned) / largest(weight[None, :, 1:], norm) < 1 + 1e-12
    spread = mlp([torch.ones(1, 4).double() / 2, torch.ones(9, 1).double() / 3]).graph
    assert without_l2(spread, 0.01) == pytest.approx(0.03 if norm == 1 else 0.02)
