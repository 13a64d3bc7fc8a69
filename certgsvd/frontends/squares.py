"""Squares that lead to a pole become curves, whose ranges are never negative (lemma `poles`)."""

from dataclasses import replace

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.poles import is_local


def with_squares_as_curves(graph: Graph) -> Graph:
    """As a product, x·x may seem negative, and then 1 + x·x would seem to reach 0."""
    nodes = list(graph.nodes)
    before_a_pole: set[int] = set()
    for node in reversed(graph.nodes):
        if is_local(node) or node.index in before_a_pole:
            before_a_pole.update(node.inputs)
            if isinstance(node.op, ops.Multiply) and node.inputs[0] == node.inputs[1]:
                nodes[node.index] = replace(
                    node, op=ops.Activation("square"), inputs=node.inputs[:1], input_shapes=(node.shape,)
                )
    return replace(graph, nodes=tuple(nodes)) if before_a_pole else graph
