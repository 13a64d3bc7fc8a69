import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from certgsvd.core.graph import linear
from certgsvd.core.graph.activations import CURVES
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.execution import CURVE_ERRORS, LOCAL_ERRORS, execution_error
from certgsvd.core.graph.graph import walk
from certgsvd.frontends import layers
from tests.crown.zoo import ZOO, graph_of
from tests.nets import build, mlp


def errors_at(graph, x, arithmetic="float32"):
    ranges = {node.index: (value, value) for node, value in walk(graph, VALUE_RULES, x.double())}
    return [execution_error(graph, node, ranges, arithmetic) for node in graph.nodes]


def output_error(graph, x, arithmetic="float32"):
    """The errors of a linear chain, carried to its output."""
    total, *errors = errors_at(graph, x, arithmetic)
    for node, error in zip(graph.nodes[1:], errors, strict=True):
        total = linear.forward(linear.absolute(node), total) + error
    return total.flatten(1)


def running_sum(*terms):
    return torch.from_numpy(np.cumsum(torch.cat(terms).numpy(), dtype=np.float32))[-1].double()


def test_every_curve_has_an_error():
    assert {*CURVE_ERRORS, *LOCAL_ERRORS} == set(CURVES)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("scale", [1e-40, 1.0, 30.0])
def test_each_node_s_float32_result_is_within_its_error(name, scale):
    graph = graph_of(name)
    x = scale * torch.randn(8, *graph.input.shape)
    executed = {node.index: v.double() for node, v in walk(graph.to(dtype=torch.float32), VALUE_RULES, x)}
    ranges = {index: (value, value) for index, value in executed.items()}
    for node in graph.nodes[1:]:
        exact = VALUE_RULES[type(node.op)](node, *(executed[index] for index in node.inputs))
        error = execution_error(graph, node, ranges, "float32")
        assert ((executed[node.index] - exact).abs() <= error).all()
        assert error.max() < 1e-3 * (1 + scale) * (1 + exact.abs().max())


def test_a_sum_that_loses_every_small_term_nearly_reaches_the_bound():
    x = torch.cat([torch.ones(1), torch.full((999,), 2.0**-24)])
    graph = mlp([torch.ones(1, 1000)]).graph
    lost = x.double().sum() - running_sum(x)
    assert lost <= errors_at(graph, x[None])[-1] <= 1.01 * lost


def test_a_sum_may_start_from_a_later_shift_or_skip():
    x = torch.cat([torch.ones(1), torch.full((999,), 2.0**-24)])
    weight, lost = torch.cat([torch.zeros(1), torch.ones(999)])[None], x.double().sum() - running_sum(x)
    shifted = build((1000,), lambda b, x: b.affine(b.dense(x, weight), shift=1.0))
    skipped = build((1000,), lambda b, x: b.add(b.dense(x, weight), b.rearrange(x, lambda at: at[:1])))
    for network in (shifted, skipped):
        assert lost <= errors_at(network.graph, x[None])[-1] <= 1.1 * lost


def test_a_product_s_sum_may_start_from_a_later_shift_or_skip():
    x = torch.cat([torch.ones(1), torch.full((999,), 2.0**-12)])[None]
    lost = x.double().square().sum() - running_sum(x[0].square())

    def squares(b, x):
        return b.matmul(b.rearrange(x, lambda at: at[:, 1:]), b.rearrange(x, lambda at: at[:, 1:].T))

    shifted = build((1, 1000), lambda b, x: b.affine(squares(b, x), shift=1.0))
    skipped = build((1, 1000), lambda b, x: b.add(squares(b, x), b.rearrange(x, lambda at: at[:, :1])))
    for network in (shifted, skipped):
        assert lost <= errors_at(network.graph, x[None])[-1] <= 1.1 * lost


def test_a_normalisation_may_be_folded_into_the_next_layer():
    weight, x = torch.randn(4, 300), 1000 + torch.randn(5, 300) / 100
    graph = build((300,), lambda b, x: b.dense(b.affine(x, center=1000.0, divisor=3.0), weight)).graph
    folded = F.linear(x, weight / 3, -(weight / 3).sum(1) * 1000)
    assert ((folded - evaluate(graph, x.double())).abs() <= errors_at(graph, x)[-1]).all()


def test_a_pooling_window_may_be_summed_in_any_order():
    x = torch.tensor([[[1e6, 0.03], [-1e6, 0.03]]])[None]
    graph = build((1, 1, 2, 2), lambda b, x: layers.reduce_sum(b, x, [2, 3], True)).graph
    lost = (running_sum(x.flatten()) - x.double().sum()).abs()
    assert 0 < lost <= errors_at(graph, x[None])[-1]


def test_batch_norm_may_be_folded_into_the_layer_before():
    weight, x, (bias, scale, shift) = torch.randn(6, 50), torch.randn(9, 1, 50), torch.randn(3, 6)
    mean, variance = 100 * torch.randn(6), torch.rand(6)

    def body(b, x):
        return layers.batch_norm(b, b.dense(x, weight, bias), mean, variance, scale, shift, 1e-5)

    graph, gain = build((1, 50), body).graph, scale / (variance + 1e-5).sqrt()
    folded = F.linear(x[:, 0], weight * gain[:, None], (bias - mean) * gain + shift)
    assert ((folded - evaluate(graph, x.double())).abs() <= output_error(graph, x)).all()


def test_a_possible_overflow_is_an_infinite_error_for_that_sample_only():
    graph = mlp([torch.tensor([[1e10, -1e10]])]).graph
    error = errors_at(graph, torch.tensor([[1e30, 1e30], [1.0, 1.0], [math.nan, 1.0]]))[-1]
    assert error.isinf().flatten().tolist() == [True, False, True]
