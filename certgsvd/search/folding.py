"""Graphs with fewer inputs, for searches. Untrusted: their constants are rounded."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Builder, scaling
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.lipschitz.pins import spreading
from certgsvd.search.cost import pass_cost
from certgsvd.search.ellipsoids.ascent import backward

MOST_ENTRIES = 2**24


@dataclass(frozen=True)
class FreeInputs:
    """A graph and its domain as those of the free inputs alone, which lie at flat `positions` of `middle`."""

    graph: Graph
    domain: Domain
    middle: Tensor
    positions: Tensor | None = None

    @staticmethod
    def of(graph: Graph, domain: Domain) -> "FreeInputs":
        """For a domain that is fitted on the graph's device."""
        shape, free = graph.input.shape, domain.free
        middle = domain.middle(shape).to(graph.device)
        if free is None or not free.any():
            return FreeInputs(graph, domain, middle)
        positions = free.flatten().nonzero()[:, 0]
        builder = Builder((len(positions),), graph.device)
        x = builder.add("input", spreading(positions, shape), builder.nodes, shape)
        builder.add("input", replace(scaling(torch.ones_like(middle)), shift=middle * ~free), [x], shape)
        ends = (domain.low, domain.high, domain.center)
        low, high, center = (None if end is None else end.flatten()[positions] for end in ends)
        own = Domain(low, high, center, domain.within)
        return FreeInputs(folded(_continued(builder, graph.nodes)), own, middle, positions)

    def whole(self, points: Tensor) -> Tensor:
        """A batch of the original graph's inputs."""
        if self.positions is None:
            return points
        filled = self.middle.flatten().repeat(len(points), 1)
        filled[:, self.positions] = points
        return filled.view(-1, *self.middle.shape)


def folded(graph: Graph) -> Graph:
    """If it starts by spreading a vector, its first linear nodes as one matrix, where that is cheaper."""
    if len(graph.nodes) == 1 or len(graph.input.shape) > 1 or not isinstance(graph.nodes[1].op, ops.Gather):
        return graph
    start, size = _linear_start(graph), graph.input.size
    widest, last = max(node.size for node in start.nodes), start.output
    if size * widest > MOST_ENTRIES or size * last.size >= pass_cost(start) / 2:
        return graph
    basis = torch.eye(size, dtype=torch.float64, device=graph.device)
    weight = walk_to_output(start, dict.fromkeys(ops.LINEAR, linear.forward), basis).reshape(size, -1).T
    return _from_matrix(weight, _at_zero(start), graph, last)


def with_fewest_inputs(graph: Graph) -> Graph:
    """A relaxed graph whose unit ball has the same image, without the inputs that its first layer ignores."""
    start = _linear_start(graph)
    if not _narrows(start):
        return graph
    weight = torch.linalg.qr(_rows(start).T, mode="r").R.T
    return _from_matrix(weight, weight.new_zeros(len(weight)), graph, start.output)


@dataclass(frozen=True)
class RowSpace:
    """A graph on the coordinates that its first layer reads, in an orthonormal `basis` (inputs, coordinates).

    Without a basis, they are the inputs themselves.
    """

    graph: Graph
    basis: Tensor | None = None

    @staticmethod
    def of(graph: Graph, work: float) -> "RowSpace":
        """With a basis if that makes a pass cheaper, and takes at most `work` multiply-adds to find."""
        start = _linear_start(graph)
        rank, cost = start.output.size, pass_cost(start)
        if not _narrows(start) or rank**2 > cost or rank * (rank * graph.input.size + cost) > work:
            return RowSpace(graph)
        basis, triangle = torch.linalg.qr(_rows(start).T)
        return RowSpace(_from_matrix(triangle.T, _at_zero(start), graph, start.output), basis)

    def coordinates(self, x: Tensor) -> Tensor:
        return x if self.basis is None else x.flatten(1) @ self.basis

    def offsets(self, coordinates: Tensor) -> Tensor:
        """The shortest flat inputs that have these flat coordinates."""
        return coordinates if self.basis is None else coordinates @ self.basis.T


def _narrows(start: Graph) -> bool:
    rank, widest = start.output.size, max(node.size for node in start.nodes)
    return rank * widest <= MOST_ENTRIES and 2 * rank <= start.input.size


def _rows(start: Graph) -> Tensor:
    """The matrix of a graph of linear nodes."""
    last = start.output
    basis = torch.eye(last.size, dtype=torch.float64, device=start.device).view(-1, *last.shape)
    return backward(start, basis, lambda node, adjoint: adjoint).reshape(last.size, -1)


def _at_zero(start: Graph) -> Tensor:
    zero = torch.zeros(1, *start.input.shape, dtype=torch.float64, device=start.device)
    return walk_to_output(start, dict.fromkeys(ops.LINEAR, linear.apply), zero).flatten()


def _linear_start(graph: Graph) -> Graph:
    leading = len(list(itertools.takewhile(lambda node: node.is_linear, graph.nodes[1:])))
    return graph.up_to(max((cut for cut in graph.cuts if cut <= leading), default=0))


def _from_matrix(weight: Tensor, bias: Tensor, graph: Graph, last: Node[Any]) -> Graph:
    """The graph with that affine map in place of its nodes up to `last`."""
    builder = Builder((weight.shape[1],), graph.device)
    flat = builder.add(last.name, ops.Dense(weight, bias, 0), builder.nodes, (last.size,))
    builder.add(last.name, ops.Reshape(), [flat], last.shape)
    return _continued(builder, graph.nodes[last.index :])


def _continued(builder: Builder, nodes: Sequence[Node[Any]]) -> Graph:
    """The builder's graph, whose output stands for the first of the nodes, and then the others."""
    placed = {nodes[0].index: builder.nodes[-1]}
    for node in nodes[1:]:
        placed[node.index] = builder.add(node.name, node.op, [placed[i] for i in node.inputs], node.shape)
    return builder.finish()
