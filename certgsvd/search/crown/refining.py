"""Chooses which inner ranges CROWN narrows, and how far back it goes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.intervals import first_layer_norms
from certgsvd.core.crown.refinement import EXACT_BOXES, Group, Refiner, horizon_of, row_groups, unsettled
from certgsvd.core.crown.windows import Plan, Window, entries_of, plan_from
from certgsvd.core.graph import activations, ops
from certgsvd.core.graph.graph import Graph, Node

# The multiply-adds that one sample may spend on refining in one pass.
SAMPLE_WORK = 2e10
# One entry's passes through memory cost about as much as this many multiply-adds.
ENTRY_COST = 16
FULL_DEPTH, LEAST_LOOKBACK = 64, 12


_costs: WeakKeyDictionary[Graph, dict[int | None, dict[Group, float]]] = WeakKeyDictionary()


def affordable_lookback(graph: Graph) -> int | None:
    """Tracing every range to the input would make the cost grow with the square of the depth."""
    depth = len(graph.nonlinear)
    return None if depth <= FULL_DEPTH else max(FULL_DEPTH**2 // depth, LEAST_LOOKBACK)


def within_budget(graph: Graph, work: float = SAMPLE_WORK) -> Refiner:
    """Refines each entry until the node that reads it is linear on its range, early layers first.

    `work` is about how many multiply-adds each sample may spend.
    """
    return with_lookback(graph, affordable_lookback(graph), work)


def with_lookback(graph: Graph, lookback: int | None, work: float) -> Refiner:
    costs, first = row_costs(graph, lookback), set(first_layer_norms(graph))
    return Refiner(lambda samples: _Budget(costs, first, work), lookback)


def row_costs(graph: Graph, lookback: int | None) -> dict[Group, float]:
    """For each group of rows that is worth refining, about the multiply-adds of one row."""
    known = _costs.setdefault(graph, {})
    if lookback not in known:
        known[lookback] = {
            (index, projections): _cost(graph, typical_plan(graph, index, projections, lookback))
            for index, projections in row_groups(graph)
            if projections or not isinstance(graph.nodes[index].op, EXACT_BOXES)
        }
    return known[lookback]


def typical_plan(graph: Graph, index: int, projections: bool, lookback: int | None) -> Plan:
    """The way back of a row in the middle of its node."""
    node = graph.nodes[graph.nodes[index].inputs[0] if projections else index]
    window, space = None, node.shape[2:]
    if not projections and space and node.shape[0] == 1:
        middle = tuple(length // 2 for length in space)
        window = Window(node.shape[1], space, middle, tuple(at + 1 for at in middle))
    return plan_from(graph, node.index, horizon_of(graph, node.index, lookback), window)


def refinement_cost(graph: Graph) -> float:
    """About the multiply-adds of one sample's pass if no neuron is stable."""
    counts, first = row_groups(graph), first_layer_norms(graph)
    costs = row_costs(graph, affordable_lookback(graph))
    return sum(counts[group] * cost for group, cost in costs.items() if group[0] not in first)


def _cost(graph: Graph, plan: Plan) -> float:
    nodes = [(graph.nodes[index], part) for index, part in plan.parts.items()]
    return sum(entries_of(node, part) * (fan_in(node) + ENTRY_COST) for node, part in nodes)


def fan_in(node: Node[Any]) -> int:
    if isinstance(node.op, ops.MatMul):
        return 2 * node.input_shapes[0][-1]
    weighted = isinstance(node.op, ops.Dense | ops.Conv | ops.ConvTranspose)
    return node.op.weight[0].numel() if weighted else 0


@dataclass
class _Budget:
    """The choices for one chunk of samples. `first` are the nodes of the first layer."""

    costs: dict[Group, float]
    first: set[int]
    left: Any

    def __call__(self, state: State, node: Node[Any], projections: bool) -> Iterator[Tensor]:
        region, cost = state.region, self.costs.get((node.index, projections))
        exact = node.index in self.first and not (region.norm == 2 and region.has_box)
        self.left = torch.where(state.underflow.isfinite(), self.left, 0.0).double()
        if cost is None or exact or not (self.left >= cost).any():
            return
        if projections:
            count = row_groups(state.graph)[node.index, True]
            turns: Any = [torch.ones(len(region), count, dtype=torch.bool, device=self.left.device)]
        else:
            turns = _near_ends_first(state, node)
        for wanted in turns:
            wanted = wanted & (wanted.cumsum(1) * cost <= self.left[:, None])
            self.left = self.left - wanted.sum(1) * cost
            yield wanted


def _near_ends_first(state: State, node: Node[Any]) -> Iterator[Tensor]:
    """The end that could prove a ReLU stable goes first, which mostly makes the other one needless."""
    near = unsettled(state.graph, node, state.known[node.index])
    none = torch.zeros_like(near)
    if not _has_stable_pieces(state.graph, node):
        yield torch.cat([near, near], 1)
        return
    yield torch.cat([near, none], 1)
    yield torch.cat([none, unsettled(state.graph, node, state.known[node.index])], 1)


def _has_stable_pieces(graph: Graph, node: Node[Any]) -> bool:
    readers = [
        graph.nodes[index].op for index in graph.consumers[node.index] if not graph.nodes[index].is_linear
    ]
    return all(isinstance(op, ops.Activation) and op.kind not in activations.SMOOTH for op in readers)
