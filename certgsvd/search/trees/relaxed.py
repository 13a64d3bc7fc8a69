"""A region's graph with all that is linear on it merged into matrices, in float32.

Its *variables* are the free inputs less their reference, and the outputs of each *stage*. A
stage is a nonlinear node, less the entries on whose range an activation is linear. A stage's inputs, its
*rows*, are a matrix times the variables before it.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.trees.subproblems import Roots, Subproblems
from certgsvd.search.trees.inputs import free_inputs

# The most entries of all matrices, and of the coefficients that are moved back at once to find them.
MOST_ENTRIES, CHUNK_ENTRIES = 2**27, 2**22
# A curve counts as linear where it strays less than this from a line.
STRAIGHT = 1e-9


@dataclass(frozen=True, eq=False)
class Linear:
    """`bias` plus `matrix` (rows, variables read) times the variables in `reads`."""

    matrix: Tensor
    bias: Tensor
    reads: slice


@dataclass(frozen=True, eq=False)
class Stage:
    """`kept` are the node's entries that are variables. `rows` and `outputs` are its places among all."""

    node: Node[Any]
    kept: Tensor
    rows: slice
    outputs: slice
    inputs: Linear


class Relaxed:
    """For one subproblem, `base`. `entries` (rows,) says which of its entries each row is."""

    def __init__(self, roots: Roots, base: Subproblems) -> None:
        self.roots, self.base, graph = roots, base, roots.graph
        self.free = free_inputs(base, graph.input.size)[0].nonzero()[:, 0]
        self.reference = roots.state.known[0].reference[base.root].flatten()
        self._kept, self._slopes, self._values = (
            {0: self.free},
            dict[int, Tensor](),
            {0: self.reference.view(1, *graph.input.shape)},
        )
        for node in graph.nodes[1:]:
            self._values[node.index] = self._at_zero(node)
        self._places, first = {}, 0
        for index, kept in self._kept.items():
            self._places[index] = slice(first, first := first + len(kept))
        self.variables = first
        self._read = {
            index: [
                (source, kept if index in self._slopes else _all(graph, source))
                for source in graph.nodes[index].inputs
            ]
            for index, kept in self._kept.items()
            if index and len(kept)
        }
        rows = sum(len(kept) for sources in self._read.values() for _, kept in sources)
        self.size = (rows + graph.output.size) * first
        self.affordable = self.size <= MOST_ENTRIES

    def build(self) -> "Relaxed":
        graph, self.stages, first = self.roots.graph, list[Stage](), 0
        self._light, entries = graph.to(dtype=torch.float32), [self.free[:0]]
        for index, sources in self._read.items():
            inputs = self._linear(sources)
            rows = slice(first, first := first + len(inputs.bias))
            self.stages.append(
                Stage(self._light.nodes[index], self._kept[index], rows, self._places[index], inputs)
            )
            entries += [self.roots.places[source].start + kept for source, kept in sources]
        self.output, self.entries = self._linear([(graph.output.index, _all(graph, -1))]), torch.cat(entries)
        return self

    def _at_zero(self, node: Node[Any]) -> Tensor:
        """The node's value where all variables are 0."""
        inputs = [self._values[source] for source in node.inputs]
        if node.is_linear:
            return linear.apply(node, *inputs)
        if not isinstance(node.op, ops.Activation):
            self._kept[node.index] = _all(self.roots.graph, node.index)
            return inputs[0].new_zeros(1, *node.shape)
        place = self.roots.places[node.inputs[0]]
        low, high = (end[:, place].view_as(inputs[0]) for end in (self.base.low, self.base.high))
        least, most = activations.slopes(node.op, low, high)
        straight, middle = (least == most) | ((most - least) * (high - low) < STRAIGHT), (low + high) / 2
        self._kept[node.index] = (~straight).flatten().nonzero()[:, 0]
        self._slopes[node.index] = least.where(straight, 0).float()
        return (activations.activate(node.op, middle) + least * (inputs[0] - middle)).where(straight, 0)

    def _linear(self, sources: list[tuple[int, Tensor]]) -> Linear:
        size = max(CHUNK_ENTRIES // max(node.size for node in self._light.nodes), 1)
        matrix = torch.cat([self._rows(index, part) for index, kept in sources for part in kept.split(size)])
        used = matrix.any(0).nonzero()[:, 0]
        reads = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 0)
        bias = torch.cat([self._values[index].flatten()[kept] for index, kept in sources])
        return Linear(matrix[:, reads].contiguous(), bias.float(), reads)

    def _rows(self, target: int, kept: Tensor) -> Tensor:
        graph = self._light
        matrix = torch.zeros(len(kept), self.variables, dtype=torch.float32, device=kept.device)
        start = matrix.new_zeros(len(kept), graph.nodes[target].size).scatter_(1, kept[:, None], 1)
        pending = {target: start.view(-1, *graph.nodes[target].shape)}
        while pending:
            node = graph.nodes[max(pending)]
            a, moved = pending.pop(node.index), tuple[Tensor, ...]()
            if node.index in self._kept:
                matrix[:, self._places[node.index]] = a.reshape(len(a), -1)[:, self._kept[node.index]]
            if node.is_linear:
                moved = linear.adjoint(node, a)
            elif node.index in self._slopes and self._slopes[node.index].any():
                moved = (a * self._slopes[node.index],)
            for source, part in zip(node.inputs, moved, strict=False):
                pending[source] = pending[source] + part if source in pending else part
        return matrix


def kept_op(stage: Stage) -> ops.Activation:
    """An activation stage's op, with its parameters at the kept entries."""
    node = stage.node
    return replace(
        node.op, parameters=tuple(p.expand(node.shape).flatten()[stage.kept] for p in node.op.parameters)
    )


def _all(graph: Graph, index: int) -> Tensor:
    return torch.arange(graph.nodes[index].size, device=graph.device)
