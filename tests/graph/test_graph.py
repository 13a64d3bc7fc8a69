from typing import get_args

import pytest
import torch

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.graph import walk, walk_to_output
from certgsvd.frontends.builder import Builder
from tests.rigor.exact import floats

TEXT_RULES = {ops.Add: lambda node, a, b: f"({a} + {b})", ops.Activation: lambda node, x: f"{node.name}({x})"}


@pytest.fixture
def graph():
    builder = Builder((2,))
    builder.activation(builder.input, "tanh")
    builder.layer = "f"
    branch = builder.activation(builder.input, "leaky_relu", 0.1)
    builder.layer = "sum"
    return builder.finish(builder.add(builder.add(branch, branch), builder.input))


def test_the_walk_keeps_a_state_until_its_last_use(graph):
    states = [state for _, state in walk(graph, TEXT_RULES, "x")]
    assert states == ["x", "f(x)", "(f(x) + f(x))", "((f(x) + f(x)) + x)"]
    assert graph.consumers == ((1, 3), (2, 2), (3,), ())


def test_an_op_without_a_rule_is_refused_by_name(graph):
    with pytest.raises(UnsupportedModel, match=r"layer 'sum'.*Add"):
        walk_to_output(graph, {ops.Activation: TEXT_RULES[ops.Activation]}, "x")


@pytest.mark.parametrize("rules", [VALUE_RULES, ENCLOSURE_RULES])
def test_the_evaluators_know_every_op(rules):
    assert set(rules) == set(get_args(ops.Op)) - {ops.Input}


def test_up_to_ends_at_that_node(graph):
    x = floats([[-10, 2]])
    assert evaluate(graph.up_to(2), x).tolist() == [[-2, 4]]
    assert torch.equal(evaluate(graph.up_to(0), x), x)


def test_a_rounded_copy_leaves_the_graph_exact(graph):
    copy = graph.to(dtype=torch.float32)
    assert copy.nodes[1].op.parameters[0].dtype == torch.float32
    assert graph.nodes[1].op.parameters[0].item() == 0.1
