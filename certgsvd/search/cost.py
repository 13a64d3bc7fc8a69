"""How much work a pass through the graph is, so that no choice depends on the clock."""

from typing import Any

from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Conv, ConvTranspose, Dense, MatMul, MaxPool

# What handling one entry of one node costs, in multiply-adds.
ENTRY_COST = 30


def node_cost(node: Node[Any]) -> float:
    """About how many multiply-adds the node takes for one sample."""
    cost = ENTRY_COST * node.size * (node.op.windows.shape[1] if isinstance(node.op, MaxPool) else 1)
    if isinstance(node.op, Dense | Conv | ConvTranspose):
        cost += node.size * node.op.weight[0].numel()
    return cost + (node.size * node.input_shapes[0][-1] if isinstance(node.op, MatMul) else 0)


def pass_cost(graph: Graph) -> float:
    return sum(map(node_cost, graph.nodes))
