"""Rounding errors by L2 norms, against real runs, the worst runs that are allowed, and exact arithmetic."""

import math
from fractions import Fraction

import mpmath
import pytest
import torch

from certgsvd.core.crown import batching
from certgsvd.core.graph.enclose import enclose_at
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.execution import CURVE_ERRORS, execution_error
from certgsvd.core.graph.fusion import fused_roundings, product_roundings
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.precision import PRECISIONS
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii.centres import (
    LARGEST,
    LINEAR_ERRORS,
    at_samples,
    centres_of,
    error_shares,
    norms_apply,
)
from certgsvd.core.radii.constants import constant_radii
from tests.graph import oracles
from tests.lipschitz.test_distances import GRAPHS, lengths, run, steepest_errors
from tests.nets import build, mlp
from tests.radii.single_routes import query_of
from tests.random_graphs import randn
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring, lossy

UNIT = 2.0**-24


def query_for(graph, arithmetic, norm=2):
    return query_of(Network(graph, None, "test"), norm, arithmetic)


def centres_at(query, x, radius=0.0):
    return centres_of(query, query.region(x, x.new_full((len(x),), radius)))


def radii_at(query, x, radius, by_norms=True):
    region = query.region(x, torch.as_tensor(radius, dtype=torch.float64).expand(len(x)))
    return constant_radii(query, region, query.classifier.predict(x), by_norms).amin(1)


def worst_run(query, x, readout):
    """The output if each node errs as far as `execution_error` allows, so as to raise the readout."""
    graph = query.graph
    directions = steepest_errors(graph, x, readout)

    def error(node, values):
        ranges = dict(enumerate(zip(values, values, strict=True)))
        return directions[node.index].sign() * execution_error(graph, node, ranges, query.arithmetic)

    return run(graph, x, error)[-1].flatten(1)


def share_of_loss(query, centres, x, readout):
    """How much of the allowed loss the worst run at x takes."""
    rise = ((worst_run(query, x, readout) - evaluate(query.graph, x)) * readout).sum(1)
    return rise / centres.execution_loss(readout[:, None])[:, 0]


def around(x, radius):
    step = torch.randn_like(x)
    return x + 0.999 * radius * (step.flatten(1) / lengths(step)[:, None]).view_as(x)


@pytest.mark.parametrize("graph", GRAPHS)
def test_exact_values_and_a_float32_run_keep_to_the_bounds(graph):
    query, x = query_for(graph, "float32"), randn(8, *graph.input.shape)
    centres, points = centres_at(query, x, 0.1), around(x, 0.1)
    exact = run(query.graph, points, lambda *_: 0)
    assert all((lengths(value) <= centres.sizes[index]).all() for index, value in enumerate(exact))
    assert all((lengths(exact[i] - value) <= centres.moved[i]).all() for i, value in centres.values.items())
    errors = evaluate(query.graph.to(dtype=torch.float32), points.float()) - exact[-1].flatten(1)
    assert (lengths((errors.abs() - centres.last_error).relu()) <= centres.drift).all()
    assert centres.drift.isfinite().all()


@pytest.mark.parametrize(
    ("graph", "arithmetic"), [(g, ("tf32", "bfloat16")[i % 2]) for i, g in enumerate(GRAPHS)]
)
def test_the_worst_run_keeps_to_the_loss(graph, arithmetic):
    query, x = query_for(graph, arithmetic), randn(8, *graph.input.shape)
    centres, readout = centres_at(query, x, 0.1), randn(8, query.graph.output.size)
    shares = share_of_loss(query, centres, around(x, 0.1), readout)
    assert (shares[centres.drift.isfinite()] <= 1).all()


def spread(b, x):
    return b.dense(x, torch.ones(4, 4) / 2, torch.ones(4))


def undone(b, x):
    return b.affine(b.affine(x, center=-3.0), scale=2.0, shift=1.0)


# On positive inputs with equal entries, every inequality is nearly an equality.
ALIGNED = {
    "input": lambda b, x: b.reshape(x, (2, 2)),
    "relu": lambda b, x: b.activation(x, "relu"),
    "scaling": lambda b, x: b.affine(x, scale=2.0),
    "dense": spread,
    "hidden": lambda b, x: spread(b, b.activation(spread(b, x), "relu")),
    "skip": lambda b, x: b.add(spread(b, x), x),
    "folded": lambda b, x: b.reshape(spread(b, undone(b, x)), (2, 2)),
    "curve": lambda b, x: b.activation(spread(b, x), "leaky_relu", 1.0),
    "faint": lambda b, x: b.dense(x, torch.ones(4, 4) * 2.0**-64),
    "revived": lambda b, x: spread(b, b.activation(b.dense(x, torch.ones(4, 4) * 2.0**-40), "relu")),
}


@pytest.mark.parametrize("name", ALIGNED)
@pytest.mark.parametrize(("centre", "radius"), [(1.0, 0.0), (0.0, 200.0), (2.0**-100, 0.0)])
@pytest.mark.parametrize("arithmetic", ["tf32", "bfloat16"])
def test_the_worst_run_takes_most_of_the_loss(name, centre, radius, arithmetic):
    query = query_of(build((4,), ALIGNED[name]), 2, arithmetic)
    x, readout = torch.full((1, 4), centre).double(), torch.ones(1, 4).double()
    share = share_of_loss(query, centres_at(query, x, radius), x + radius / 2, readout)
    assert {"folded": 0.3, "curve": 0.7, "faint": 0}.get(name, 0.99) <= share <= 1


@pytest.mark.parametrize("radius", [0.0, 50.0])
def test_what_cancels_in_a_folded_layer_is_still_paid_for(radius):
    def body(b, x):
        return b.dense(b.affine(x, center=100.0), floats([[1.0]]))

    query, x = query_of(build((1,), body), 2, "bfloat16"), floats([[100.0]])
    assert 0.7 <= share_of_loss(query, centres_at(query, x, radius), x + radius, floats([[1.0]])) <= 1


PARAMETERS = {"leaky_relu": [floats([1e-3, 1e-3, 1e-3, -2.0])], "clamp": [-500.0, 500.0], "elu": [1.0]}
NONLINEAR = {
    kind: lambda b, x, kind=kind: b.activation(x, kind, *PARAMETERS.get(kind, ())) for kind in CURVE_ERRORS
} | {
    "length": lambda b, x: b.length(b.reshape(x, (2, 2)), 0.0),
    "padded length": lambda b, x: b.length(x, 9.0),
    "softmax": lambda b, x: b.softmax(b.reshape(x, (2, 2)), -1, log=True),
}


@pytest.mark.parametrize("name", NONLINEAR)
@pytest.mark.parametrize(("centre", "radius"), [(0.0, 0.0), (300.0, 0.0), (0.0, 300.0)])
def test_a_nonlinear_node_is_charged_about_its_error_at_the_region_s_edge(name, centre, radius):
    query = query_of(build((4,), NONLINEAR[name]), 2)
    node, last = query.graph.nodes[query.graph.nonlinear[0]], floats([[0.0, 0.0, 0.0, 1.0]])
    edge = ((centre + radius) * last).view(1, *node.input_shapes[0])
    error = lengths(execution_error(query.graph, node, {node.inputs[0]: (edge, edge)}, query.arithmetic))
    drift = centres_at(query, centre * last, radius).drift
    assert error <= drift <= 5 * error + 4 * UNIT * (centre + radius) + 1e-15


@pytest.mark.parametrize("name", ["leaky_relu", "length", "padded length"])
@pytest.mark.parametrize("size", [1.0, 1e-170, 1e-315])
def test_values_with_a_formula_for_their_error_keep_to_it(name, size):
    graph = build((4,), NONLINEAR[name]).graph
    node, x = graph.output, -size * randn(16, *graph.output.input_shapes[0]).abs()
    value, error = map(rational, enclose_at(node, x))
    if name == "leaky_relu":
        assert (abs(value - rational(x) * rational(node.op.parameters[0])) <= error).all()
    else:
        squares = (rational(x) ** 2).sum(-1, keepdims=True) + Fraction(node.op.eps)
        assert ((value - error).clip(min=0) ** 2 <= squares).all() and (squares <= (value + error) ** 2).all()


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_shared_pass_gives_the_same_logits_and_radii(graph, monkeypatch):
    monkeypatch.setitem(batching.CHUNK_ENTRIES, "cpu", 1)
    query, x, rows = query_for(graph, "float32"), randn(3, *graph.input.shape), torch.tensor([2, 0])
    at, radii = at_samples(query, x), floats([0.1, 0.2])
    if at is None:
        assert any(not isinstance(graph.nodes[i].op, LINEAR_ERRORS) for i in graph.nonlinear)
        return
    assert torch.equal(at.logits, torch.cat([evaluate(query.graph, one[None]) for one in x]))
    shared = centres_of(query, query.region(x[rows], radii), at[rows])
    # One at a time, as the shared pass was: a product's last bits depend on the batch.
    alone = [centres_at(query, x[row][None], float(radius)) for row, radius in zip(rows, radii, strict=True)]
    for name in ("doubt", "drift", "last_error"):
        expected = torch.cat([getattr(one, name) for one in alone])
        torch.testing.assert_close(getattr(shared, name), expected, rtol=1e-12, atol=0)


def test_negative_inputs_count_by_their_magnitudes():
    query, x = query_of(build((4,), spread), 2, "tf32"), -torch.ones(1, 4).double()
    assert 0.99 <= share_of_loss(query, centres_at(query, x), x, -x) <= 1


def test_what_cancels_inside_a_window_is_paid_for_across_the_region():
    def body(b, x):
        signs = floats([[1.0, 1.0], [1.0, -1.0]])
        return b.dense(b.dense(x, signs.kron(signs), executed_terms=16), torch.ones(1, 4), executed_terms=16)

    query, x = query_of(build((4,), body), 2, "tf32"), torch.zeros(1, 4).double()
    assert 0.7 <= share_of_loss(query, centres_at(query, x, 2.0), x + 1, floats([[1.0]])) <= 1


def test_a_cube_is_covered_to_its_corner():
    query, x = query_of(build((4,), spread), math.inf, "tf32"), torch.zeros(1, 4).double()
    centres = centres_at(query, x, 100.0)
    assert 0.99 <= share_of_loss(query, centres, x + 100, torch.ones(1, 4).double()) <= 1
    assert 200 <= centres.moved[0] <= 200.001


def in_order(terms):
    """Their float32 sum, from the left."""
    return float(terms.float().numpy().cumsum()[-1])


@pytest.mark.parametrize("last", [-1.0, 0.0])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_float32_sum_can_lose_nearly_all_of_the_halved_bound(last, sign):
    """Each small term is rounded away. Without cancellation nothing is halved."""
    weight = floats([1.0, *[UNIT] * 1022, last])
    centres = centres_at(query_of(mlp([sign * weight.sign()[None]]), 2), weight.abs()[None])
    error = float(weight.sum()) - in_order(weight)
    assert 0.9 <= error / centres.execution_loss(floats([[[1.0]]])) <= 1


def test_a_float32_sum_can_lose_nearly_all_of_the_halved_bound_far_from_the_centre():
    weight = floats([1.0, *[UNIT] * 1023])
    query = query_of(mlp([weight[None] ** 0.5]), 2)
    centres = centres_at(query, 0 * weight[None], float(weight.sum().sqrt()))
    loss = centres.execution_loss(floats([[[1.0]]]))
    assert 0.75 <= (float(weight.sum()) - in_order(weight)) / loss <= 1


@pytest.mark.parametrize(("after", "least"), [({"scale": 2.0}, 0.9), ({"scale": 2.0, "shift": 2.0}, 0.9)])
def test_a_sum_with_a_folded_layer_is_paid_for_once(after, least):
    """The sum starts from the shift, if there is one, and each small term is rounded away."""
    x = floats([0.0 if "shift" in after else 1.0, *[UNIT] * 1023])
    query = query_of(build((1024,), lambda b, x: b.affine(b.dense(x, torch.ones(1, 1024)), **after)), 2)
    terms = torch.cat([floats([after.get("shift", 0.0)]), 2 * x])
    share = (float(terms.sum()) - in_order(terms)) / centres_at(query, x[None]).execution_loss(
        floats([[[1.0]]])
    )
    assert least <= share <= 1


def test_products_are_rounded_by_what_is_folded_in_and_by_what_follows():
    def body(b, x):
        skip = b.add(b.affine(x, scale=2.0), x)
        branch = b.affine(b.dense(b.affine(skip, scale=3.0), torch.ones(4, 4)), scale=2.0)
        return b.affine(b.activation(b.add(branch, skip), "relu"), scale=2.0)

    graph = build((4,), body).graph
    (dense,) = (node for node in graph.nodes if hasattr(node.op, "weight"))
    assert product_roundings(graph, dense) == 4 + 12 + 12 + 1


def test_the_halved_shares_are_the_lemma_s():
    graph = mlp([torch.ones(1, 2**18)]).graph
    terms, roundings = fused_roundings(graph, graph.output, PRECISIONS[Arithmetic.FLOAT32])
    unit = Fraction(UNIT)
    first, every = (count * unit / (1 - count * unit) for count in (roundings + 1, terms + roundings))
    wanted = first + terms * unit * (Fraction(1, 2) + every), terms * unit / 2
    assert error_shares(graph, graph.output, Arithmetic.FLOAT32) == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize(
    ("before", "options", "arithmetic", "halved"),
    [
        ({"scale": 2.0}, {}, "float32", True),
        ({"shift": 1.0}, {}, "float32", False),
        ({"center": 1.0}, {}, "float32", False),
        ({"scale": 2.0}, {"executed_terms": 128}, "float32", False),
        ({"scale": 2.0}, {}, "tf32", False),
    ],
)
def test_only_one_sum_in_float32_is_halved(before, options, arithmetic, halved):
    def body(b, x):
        x = b.dense(b.reshape(b.affine(x, **before), (64,)), torch.ones(1, 64), **options)
        return b.affine(x, scale=2.0)

    graph = build((8, 8), body).graph
    summed, scaled = (error_shares(graph, node, Arithmetic(arithmetic)) for node in graph.nodes[-2:])
    assert (summed[1] > 0) == halved and scaled[1] == 0


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("bias", [0.0, 1e6])
def test_the_doubt_holds_our_own_rounding(sign, bias):
    weight, x = torch.rand(1, 256, dtype=torch.float64) + 9, torch.rand(4, 256, dtype=torch.float64) + 9
    query = query_of(mlp([weight], [floats([bias])]), 2, "real")
    with Erring(sign):
        centres = centres_at(query, x)
    errors = abs(rational(centres.values[1]) - rational(x) @ rational(weight).T - Fraction(bias))[:, 0]
    assert (errors <= rational(centres.doubt)).all() and (centres.moved[1] >= centres.doubt).all()
    assert bias or (errors >= 0.4 * rational(centres.doubt)).all()
    assert (centres.drift < 1e-100).all() and not centres.last_error.any()


def test_the_doubt_holds_the_rounding_of_an_offset():
    query = query_of(build((1,), lambda b, x: b.affine(x, center=1.0, divisor=3.0)), 2, "real")
    centres = centres_at(query, floats([[0.0]]))
    assert abs(Fraction(float(centres.values[1])) + Fraction(1, 3)) <= float(centres.doubt) < 1e-15


def test_the_doubt_holds_an_underflow():
    centres = centres_at(query_of(mlp([floats([[1e-200]])] * 3), 2, "real"), floats([[1.0]]))
    assert centres.values[5] == 0 < centres.doubt


@pytest.mark.parametrize("name", ["length", "softmax", "log softmax", "masked softmax", "layer norm"])
def test_the_doubt_holds_a_nonlinear_node_s_exact_value(name):
    query, x = query_for(oracles.graph_of(name), "real"), randn(4, *oracles.SHAPE)
    centres = centres_at(query, x)
    with mpmath.workprec(120):
        errors = oracles.exact_outputs(name, x) - oracles.exactly(centres.values[1].flatten(1))
        assert ((errors**2).sum(1) <= oracles.exactly(centres.doubt) ** 2).all()
    assert (centres.doubt < 1e-11).all()


def test_a_margin_that_only_our_rounding_makes_positive_proves_nothing():
    network, x = build((1,), lambda b, x: b.affine(lossy(b, x), scale=-1.0, shift=2.0**-55)), floats([[1.0]])
    assert network(x) > 0 and not radii_at(query_of(network, 2, "real"), x, 1e-9)


def test_a_margin_pays_for_the_doubt_in_both_of_its_logits():
    query, x = query_of(mlp([floats([[1.0, -1.0], [-1.0, 1.0]])]), 2, "real"), floats([[1e12 + 1, 1e12]])
    lost = 2 - float(radii_at(query, x, 9.0)) * math.sqrt(8)
    assert lost == pytest.approx(math.sqrt(2) * float(centres_at(query, x).doubt), rel=0.01)


@pytest.mark.parametrize("arithmetic", ["tf32", "bfloat16"])
def test_the_worst_run_keeps_its_class_to_the_edge_of_the_radius_and_not_far_beyond(arithmetic):
    def body(b, x):
        return b.dense(
            b.activation(spread(b, x), "relu"), floats([[-1.0] * 4, [1.0] * 4]), floats([80.0, 0.0])
        )

    query, x, readout = query_of(build((4,), body), 2, arithmetic), torch.ones(1, 4).double(), floats([-1, 1])
    radius = radii_at(query, x, radii_at(query, x, 7.0) * 1.01)
    assert (
        worst_run(query, x + radius / 2, readout).diff()
        < 0
        < worst_run(query, x + 0.51 * radius, readout).diff()
    )


@pytest.mark.parametrize(("centre", "radius"), [(1e39, 0.0), (1.0, 1e39), (LARGEST / 1000, 0.0)])
def test_a_value_that_may_pass_the_largest_proves_nothing(centre, radius):
    query = query_of(mlp([floats([[1000.0]]), floats([[1e-3]])]), 2)
    assert centres_at(query, floats([[centre]]), radius).drift == math.inf
    assert centres_at(query, floats([[LARGEST / 1001]])).drift < 1


def test_an_execution_s_error_counts_towards_the_largest_value():
    query = query_of(mlp([floats([[1.0]])] * 2), 2, "bfloat16")
    assert centres_at(query, floats([[0.99 * LARGEST]])).drift == math.inf


@pytest.mark.parametrize(
    ("weight", "options", "arithmetic"),
    [(1.0, {}, "float16"), (1e39, {}, "float32"), (1.0, {"executed_error": floats([[0.5]])}, "float32")],
)
def test_norms_prove_nothing_where_they_do_not_apply(weight, options, arithmetic):
    network = build((1,), lambda b, x: b.affine(b.dense(x, floats([[weight]]), **options), shift=1.0))
    query = query_of(network, 2, arithmetic)
    assert not norms_apply(query) and centres_at(query, floats([[0.0]])).drift == math.inf
    assert norms_apply(query_of(network, 2, "real"))


def test_norms_do_not_apply_to_an_input_in_float16():
    assert not norms_apply(query_of(build((2,), ALIGNED["relu"]), 2, "float16"))


def test_a_margin_that_overflows_gives_no_radius():
    assert radii_at(query_of(mlp([floats([[1e200]])] * 2), 2, "real"), floats([[1.0]]), 2.0) == 0


def test_a_wide_untrained_network_keeps_most_of_its_radius():
    layers = [torch.nn.Linear(784, 4096), torch.nn.Linear(4096, 10)]
    network = mlp([layer.weight.detach() for layer in layers], [layer.bias.detach() for layer in layers])
    x, query = torch.rand(32, 784).double(), query_of(network, 2)
    ideal = radii_at(query_of(network, 2, "real"), x, 1.0)
    by_norms, by_boxes = (1 - radii_at(query, x, ideal, way).sum() / ideal.sum() for way in (True, False))
    assert by_norms < 0.2 and by_norms < 0.5 * by_boxes
