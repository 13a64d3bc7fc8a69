"""Which entries can differ between two inputs of a domain that pins some (lemma `pinned-inputs`)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk


def with_pins(graph: Graph, domain: Domain) -> Graph:
    """The graph with each node's `moving` entries. Its Lipschitz bounds hold on that fitted domain alone."""
    if domain.free is None:
        return graph
    nodes = []
    for node, moves in walk(graph, MOVING_RULES, domain.free[None].to(graph.device, torch.float64)):
        positions = moves.flatten().nonzero()[:, 0]
        # No tensor is empty, so one that cannot move still lists an entry.
        positions = positions if len(positions) else positions.new_zeros(1)
        nodes.append(replace(node, moving=positions) if len(positions) < node.size else node)
    return replace(graph, nodes=tuple(nodes))


def has_pins(graph: Graph) -> bool:
    return graph.input.moving is not None


def spreading(moving: Tensor, shape: ops.Shape) -> ops.Gather:
    """Puts a vector at those flat positions of a tensor of zeros."""
    index = moving.new_full(shape, -1)
    index.view(-1)[moving] = torch.arange(len(moving), device=moving.device)
    return ops.Gather(index)


def entry_of(graph: Graph, first: Node[Any]) -> tuple[Node[Any], ...]:
    """For the chain that starts there, a node that spreads its input's moving entries, unless all move."""
    source = graph.nodes[first.inputs[0]]
    if source.moving is None:
        return ()
    op, shapes = spreading(source.moving, source.shape), ((len(source.moving),),)
    return (Node(first.index, first.name, op, first.inputs, shapes, source.shape),)


def _linear(node: Node[Any], *inputs: Tensor) -> Tensor:
    return (linear.forward(linear.absolute(node), *inputs) != 0).double()


# A node's value is 1 at the entries that may move, and 0 at the others.
MOVING_RULES: dict[type, Callable[..., Tensor]] = {
    **dict.fromkeys(VALUE_RULES, lambda node, x, *others: x.new_ones(1, *node.shape)),
    **dict.fromkeys(ops.LINEAR, _linear),
    ops.Activation: lambda node, x: x,
    ops.MaxPool: VALUE_RULES[ops.MaxPool],
    ops.Multiply: lambda node, a, b: a.maximum(b),
}
