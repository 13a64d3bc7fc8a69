"""The graph and its one walker."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.ops import LINEAR, Op, Shape

AnyOp = TypeVar("AnyOp", bound=Op, covariant=True)
State = TypeVar("State")
Rule = TypeVar("Rule")


@dataclass(frozen=True, eq=False)
class Node(Generic[AnyOp]):
    """One operation. `name` is the source layer's, which several nodes may share.

    Where a domain pins inputs, only the flat positions in `moving` can differ between two of its inputs.
    None stands for all.
    """

    index: int
    name: str
    op: AnyOp
    inputs: tuple[int, ...]
    input_shapes: tuple[Shape, ...]
    shape: Shape
    moving: Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_linear(self) -> bool:
        return isinstance(self.op, LINEAR)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order: the input first, the output last, and none that the output ignores.

    `assumptions` are sentences on where the graph is a reading of the source model, not a copy.
    """

    nodes: tuple[Node[Any], ...]
    assumptions: tuple[str, ...] = ()
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))

    @property
    def input(self) -> Node[Any]:
        return self.nodes[0]

    @property
    def output(self) -> Node[Any]:
        return self.nodes[-1]

    @cached_property
    def consumers(self) -> tuple[tuple[int, ...], ...]:
        """For each node, the nodes that read it, in order and once per use."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for node in self.nodes:
            for source in node.inputs:
                readers[source].append(node.index)
        return tuple(map(tuple, readers))

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The nodes that every path from the input to the output goes through, those two included."""
        cuts, furthest = [], 0
        for node in self.nodes:
            if furthest <= node.index:
                cuts.append(node.index)
            furthest = max([furthest, *self.consumers[node.index]])
        return tuple(cuts)

    @cached_property
    def nonlinear(self) -> tuple[int, ...]:
        return tuple(node.index for node in self.nodes[1:] if not node.is_linear)

    def up_to(self, index: int) -> Graph:
        """The graph whose output is that node."""
        needed = {0, index}
        for node in reversed(self.nodes[: index + 1]):
            if node.index in needed:
                needed.update(node.inputs)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        nodes = tuple(
            dataclasses.replace(
                self.nodes[old], index=new, inputs=tuple(renumbered[i] for i in self.nodes[old].inputs)
            )
            for old, new in renumbered.items()
        )
        return dataclasses.replace(self, nodes=nodes)

    def to(self, device: torch.device | None = None, dtype: torch.dtype = torch.float64) -> Graph:
        """A copy on another device. Any dtype but float64 rounds the constants: for searches only."""
        target = device or self.device

        def moved(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(moved, value))
            if isinstance(value, Tensor):
                return value.to(target, dtype if value.is_floating_point() else value.dtype)
            return value

        nodes = tuple(
            dataclasses.replace(
                node,
                op=type(node.op)(**{k: moved(v) for k, v in vars(node.op).items()}),
                moving=moved(node.moving),
            )
            for node in self.nodes
        )
        return dataclasses.replace(self, nodes=nodes, device=target)


def rule_for(node: Node[Any], rules: Mapping[type, Rule]) -> Rule:
    """The table's entry for the node. An op without one is an error, never an identity."""
    if type(node.op) not in rules:
        raise UnsupportedModel(node.name, f"this analysis has no rule for {type(node.op).__name__}")
    return rules[type(node.op)]


def walk(
    graph: Graph, rules: Mapping[type, Callable[..., State]], start: State
) -> Iterator[tuple[Node[Any], State]]:
    """Yield each node with `rule(node, *states of its inputs)`, holding only the states still needed."""
    live = {0: start}
    yield graph.input, start
    for node in graph.nodes[1:]:
        live[node.index] = rule_for(node, rules)(node, *(live[source] for source in node.inputs))
        for source in set(node.inputs):
            if graph.consumers[source][-1] == node.index:
                del live[source]
        yield node, live[node.index]


def walk_to_output(graph: Graph, rules: Mapping[type, Callable[..., State]], start: State) -> State:
    state = start
    for _, state in walk(graph, rules, start):  # noqa: B007
        pass
    return state
