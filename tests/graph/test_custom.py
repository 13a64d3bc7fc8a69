"""What follows from a user's rule, for layers that use all that the rule allows them."""

import math
from types import SimpleNamespace

import pytest
import torch

from certgsvd.core.graph import custom, ops
from certgsvd.core.rigor.ball import Ball
from tests.nets import build
from tests.rigor.exact import floats, holds, rational

ERROR = 2.0**-4
ERROR_64 = ERROR * 2.0**-24


def node_of(function, lipschitz=1.0, size=1):
    op = ops.Custom(lipschitz, ERROR, "", SimpleNamespace(forward=function))
    return build((size,), lambda b, x: b.custom(x, op, (1,))).graph.output


def test_a_box_s_corner_is_reached():
    node = node_of(lambda x: x.sum(0, keepdim=True), 2.0, size=4)
    assert holds(custom.enclose(node, Ball(torch.zeros(1, 4).double(), torch.ones(1, 4).double())), 4)


@pytest.mark.parametrize(("x", "exact"), [(0.0, 0.0), (1e6, 0.0), (0.0, 1e6)])
def test_a_result_may_err_as_much_as_the_rule_says(x, exact):
    """The float64 error pulls the result towards 0, which makes its own scale too small."""
    scale = 1 + 8 * x + exact
    node = node_of(lambda x: 0 * x + exact - ERROR_64 * scale, 8.0)
    point = floats([[x]])
    assert holds(custom.enclose(node, Ball.exact(point)), rational(floats([exact])))
    assert ERROR * scale <= custom.execution_error(None, node, {0: (0 * point, point)}) <= 3 * ERROR * scale


def test_a_layer_whose_squares_overflow_float32_has_no_error_bound():
    x = floats([[1e20]])
    assert custom.execution_error(None, node_of(lambda x: x), {0: (x, x)}) == math.inf


def test_a_layer_cannot_hide_an_overflow_before_it():
    values = custom.value(node_of(torch.tanh), floats([[math.inf], [math.nan], [0.0]]))
    assert values.isnan().flatten().tolist() == [True, True, False]


def test_a_layer_that_works_in_place_gets_a_copy():
    x = floats([[-1.0]])
    op = ops.Custom(1.0, ERROR, "", SimpleNamespace(forward=torch.relu_), batched=True)
    assert custom.run(build((1,), lambda b, x: b.custom(x, op, (1,))).graph.output, x) == 0 and x == -1


def test_the_execution_error_is_that_of_the_box_s_far_end():
    end = floats([[1e6]])
    assert custom.execution_error(None, node_of(lambda x: 8 * x, 8.0), {0: (-end, end)}) >= ERROR * 16e6
