"""The form's route is itself rounded. These compare its steps with their formulas in exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from certgsvd.core.crown.intervals import rounding_of
from certgsvd.core.forms.curves import least_cost
from certgsvd.core.forms.form import _block_term
from certgsvd.core.radii import form
from certgsvd.core.radii.centres import centres_of
from tests.nets import build, mlp
from tests.radii.single_routes import query_of
from tests.random_graphs import randn
from tests.rigor.exact import floats, rational

ROWS = 64


def real_query(shape, body):
    return query_of(build(shape, body), 2, "real")


def test_an_activation_s_bound_is_rounded_up():
    for leak in torch.rand(40, dtype=torch.float64):
        graph = build((1,), lambda b, x, leak=leak: b.activation(x, "leaky_relu", leak / 3)).graph
        term, bound = _block_term(graph.output, graph.device)
        assert Fraction(bound.value) >= rational(term.center.abs()) + rational(term.radius)


@pytest.mark.parametrize(("kind", "leak", "middle"), [("relu", (), 0.0), ("leaky_relu", (0.3,), -1e6)])
def test_a_curve_s_cost_is_rounded_down(kind, leak, middle):
    """With W = 0 it is least at an end or at the kink."""
    query = real_query((1,), lambda b, x: b.activation(x, kind, *leak))
    op, term, (a, tau, anchor) = query.graph.output.op, query.constants.form[1], randn(3, ROWS, 1)
    tau, anchor = tau.tanh(), anchor + middle
    box = anchor - torch.rand_like(a), anchor + torch.rand_like(a)
    found = rational(least_cost(op, term, a, tau, 0 * a, anchor, box))
    start, slope = rational(anchor), rational(term.center) + rational(term.radius) * rational(tau)
    factor = rational(op.parameters[0]) if leak else 0
    for p in map(rational, (*box, (0 * a).clamp(*box))):
        rise = np.maximum(p, factor * p) - np.maximum(start, factor * start)
        assert (found <= rational(a) * (rise - slope * (p - start))).all()


def test_a_vast_range_has_no_cost_bound():
    query, one = real_query((1,), lambda b, x: b.activation(x, "relu")), floats([[1.0]])
    box = -1e37 * one, 1e37 * one
    assert least_cost(query.graph.output.op, query.constants.form[1], *[one] * 4, box) == -math.inf


def test_the_floor_is_rounded_down():
    """The model is the identity, and its reference is 0, so only the sums of C can round."""
    query, x = real_query((50,), lambda b, x: x), randn(ROWS, 50)
    floor, _ = form.margin_floor(
        query, query.region(x, x.new_full((ROWS,), 20)), x, {"scale": torch.full((ROWS,), 0.5)}
    )
    exact = (rational(x) ** 2).sum(1) / 2
    assert (rational(floor) < exact).all() and (rational(floor) > exact - 1e-8).all()


def test_an_overflow_gives_no_floor():
    query, x = real_query((1,), lambda b, x: x), floats([[1e300]])
    floor, _ = form.margin_floor(query, query.region(x, floats([1.0])), x, {"scale": torch.ones(1)})
    assert floor == -math.inf


def test_the_radius_is_rounded_down(monkeypatch):
    query, (floor, scale) = (
        query_of(build((1,), lambda b, x: b.activation(x, "sigmoid")), 2),
        randn(2, 4096).exp(),
    )
    monkeypatch.setattr(form, "margin_floor", lambda *_: (floor, scale))
    least = query.classifier.least_margin
    radii = form.form_radii(query, query.region(floor[:, None], floor + math.inf), None, least, {})
    assert (rational(radii) ** 2 * rational(scale) < rational(floor) - Fraction(least)).all()


def placed(query, decisions):
    """The pass after it has placed the last node, that node's input, its reference, and its error's bound."""
    graph, x = query.graph, randn(ROWS, *query.graph.input.shape)
    region, scale = query.region(x, x.new_ones(ROWS)), x.new_full((ROWS,), 0.75)
    run = form._Pass(query, centres_of(query, region), scale, decisions, rounding_of(graph))
    run.at_input(region, run.backward(-x.new_ones(ROWS, 1)))
    error = run.forward(graph.output, 0 * scale)
    return rational(run.references[0]), rational(run.references[1]).flatten(), rational(error)


def test_a_linear_node_s_error_holds_its_rounding():
    weight, bias = randn(1, 8), randn(1)
    p, reference, error = placed(query_of(mlp([weight], [bias]), 2, "real"), {})
    assert (abs(p @ rational(weight[0]) + rational(bias) - reference) <= error).all()


def test_an_activation_s_error_holds_its_rounding():
    query = real_query((1,), lambda b, x: b.activation(x, "relu"))
    p, reference, error = placed(query, {"slopes/1": torch.full((ROWS, 1), 127, dtype=torch.int8)})
    center, radius, limit = map(rational, vars(query.constants.form[1]).values())
    step = -radius * limit / Fraction(3, 2)
    assert (abs(np.maximum(p[:, 0] + step, 0) - (center + radius) * step - reference) <= error).all()


def test_a_pool_s_error_holds_its_rounding():
    query, b = real_query((1, 1, 2), lambda b, x: b.max_over(x, torch.tensor([[0, 1]]), (1,))), randn(ROWS, 2)
    p, reference, error = placed(query, {"coefficients/1": b.float().view(ROWS, 1, 1, 1, 2)})
    anchor = p.reshape(ROWS, 2) + rational(b.float()) / Fraction(3, 2)
    assert (abs(anchor.max(1) + Fraction(2, 3) - reference) <= error).all()
