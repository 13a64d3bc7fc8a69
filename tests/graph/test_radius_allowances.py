"""A radius or an error bound is itself rounded. These compare it with its formula in exact arithmetic."""

import math
from dataclasses import replace

import torch

from certgsvd.core.graph import custom, linear
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.rigor.ball import Ball
from tests.graph.test_custom import node_of
from tests.nets import build
from tests.rigor.exact import floats, holds, rational


def faultless(function, lipschitz, size):
    node = node_of(function, lipschitz, size)
    return replace(node, op=replace(node.op, float32_error=0.0))


def test_a_rule_s_error_scale_is_rounded_up():
    assert custom.error_scale(node_of(lambda x: x), floats([[1e-20]]), floats([[0.0]])) > 1


def test_a_rule_reaches_the_corner_of_a_long_box():
    ones = torch.ones(1, 4096, dtype=torch.float64)
    assert holds(custom.enclose(faultless(lambda x: x.sum(0, True), 64.0, 4096), Ball(0 * ones, ones)), 4096)


def test_a_rule_s_reach_may_underflow():
    x = Ball(floats([[0.0]]), floats([[1e-200]]))
    assert custom.enclose(faultless(lambda x: 1e-200 * x, 1e-200, 1), x).rad > 0


def test_a_large_weight_rounds_its_product_with_a_subnormal():
    weight, x = floats([[1e300 / 3]]), floats([[7e-322]])
    node = build((1,), lambda b, x: b.dense(x, weight)).graph.output
    assert holds(linear.enclose_forward(node, Ball.exact(x)), rational(weight) * rational(x))


def test_a_float32_variance_that_underflows_has_no_error_bound():
    graph, x = build((2,), lambda b, x: b.normalize(x, 1e-60, False)).graph, floats([[1e-25, -1e-25]])
    assert not x.float().square().any()
    assert (execution_error(graph, graph.output, {0: (x, x)}, "float32") == math.inf).all()
