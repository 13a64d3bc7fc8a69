"""Products under input splitting: tuned planes, and factors that move together."""

import pytest
import torch

import certgsvd
from certgsvd import Domain, Property
from certgsvd.core.crown import correlations
from certgsvd.core.crown.propagation import Problem, by_substitution, propagate
from certgsvd.core.crown.refinement import all_unsettled
from certgsvd.core.crown.region import Region
from certgsvd.core.options import Arithmetic
from tests.nets import build
from tests.rigor.exact import floats

CORNERS = floats([[-1, 0.5, -2]]), floats([[2, 1, 1]])


def product_of(left, right):
    """(left·x + 1)(right·x − 2)."""

    def layers(b, x):
        return b.multiply(b.dense(x, floats([left]), floats([1])), b.dense(x, floats([right]), floats([-2])))

    return build((3,), layers)


def passed(network, arithmetic=Arithmetic.REAL, imposed=None):
    graph = network.graph
    problem = Problem(graph, Region.of_boxes(*CORNERS), arithmetic, imposed=imposed or {})
    state = propagate(problem, slice(None), all_unsettled(graph, None), {}, 2**20)
    correlations.correlate(state, graph.output, None)
    return state


@pytest.mark.parametrize("right", [[2, -4, 6], [-1, 2, -3], [1, -1, 2], [-2, 1, -1], [0, 0, 0]])
def test_every_tilted_plane_holds_and_one_is_exact_for_a_square(right):
    network = product_of([1, -2, 3], right)
    state, specs = passed(network), floats([[[1], [-1]]])
    shares = torch.cartesian_prod(*[torch.linspace(0, 1, 31).double()] * 3)
    values = network(torch.lerp(*CORNERS, shares))
    least, best = floats([values.min(), -values.max()]), floats([-torch.inf] * 2)
    for tilt in range(-127, 128, 2):
        state.slopes = {f"out/{network.graph.output.index}": torch.full((1, 1, 1), tilt, dtype=torch.int8)}
        best = best.maximum(by_substitution(state, specs)[0])
    assert (best <= least).all()
    if abs(right[2]) in (3, 6):
        convex = int(right[0] < 0)
        assert best[convex] > least[convex] - 0.01 * (values.max() - values.min())


@pytest.mark.parametrize("ends", [(-5.0, 0.0), (-2.0, 4.0)])
def test_the_bounds_on_the_sum_and_the_difference_are_those_of_the_corners(ends):
    """A range that is imposed on a factor moves its middle away from its reference."""
    left, right = floats([1, -2, 3]), floats([1, 1, 2])
    network, corners = product_of(left.tolist(), right.tolist()), torch.cartesian_prod(*torch.cat(CORNERS).T)
    u, v = corners @ left + 1, corners @ right
    alpha, beta = (2 * u - sum(ends)) / (ends[1] - ends[0]), (2 * v - v.max() - v.min()) / (v.max() - v.min())
    exact = floats([(alpha + sign * beta).square().max() / 4 for sign in (-1, 1)])
    imposed = {network.graph.output.inputs[0]: tuple(floats([[end]]) for end in ends)}
    found = passed(network, imposed=imposed).known[network.graph.output.index].projected.flatten()
    assert (exact <= found).all() and (found < exact + 1e-9).all()


def test_factors_that_are_equal_but_for_rounding_may_differ_by_it():
    network = product_of([1, -2, 3], [1, -2, 3])
    state = passed(network, Arithmetic.FLOAT32)
    u, v = (state.known[index] for index in network.graph.output.inputs)
    apart = state.known[network.graph.output.index].projected[0].sqrt()
    assert apart >= 0.99 * (u.error + v.error) / (u.high - u.low)


def test_a_quadratic_form_with_a_flat_valley_needs_few_leaves(tmp_path):
    weights = torch.linspace(1, 2, 6).double()[None]
    network = build((6,), lambda b, x: b.multiply(b.dense(x, weights, None), b.dense(x, 3 * weights, None)))
    claim = Property.of(network, Domain(-1.0, 1.2), safe=lambda x, y: y[0] >= -0.05)
    answer = certgsvd.prove(network, claim, effort="fast")
    assert answer.verdict == "proved" and answer.leaves < 5000
    answer.save(tmp_path / "valley.cert")
    certgsvd.verify(tmp_path / "valley.cert", network)
