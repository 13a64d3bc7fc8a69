"""The block bound: each unit's own Lipschitz constant, composed along the graph (lemma `composition`).

A *unit* is a chain of linear nodes, one other node, or a whole attention. If its inputs have the
constants Lᵢ, its output has bound·Σ weightᵢ·Lᵢ, or √(Σ Lᵢ²) after a concatenation.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from certgsvd.core.errors import ProofFailure, UnsupportedModel
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.graph.ops import PRODUCTS, Concat
from certgsvd.core.graph.poles import require_covered
from certgsvd.core.lipschitz import products
from certgsvd.core.lipschitz.chains import chain_norm
from certgsvd.core.lipschitz.magnitudes import magnitudes
from certgsvd.core.lipschitz.pins import entry_of
from certgsvd.core.lipschitz.rules import BLOCK_RULES, Ranges
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.scalar import ONE, UpperBound


@dataclass(frozen=True)
class Matrices:
    """The evidence of block rules: which linear nodes are written out as one matrix. Any choice is sound.

    `readouts` holds the first node of each *read-out*, the end of a chain whose matrix gives directions.
    `norms` holds the last node of each chain, or part before a read-out, whose matrix gives its norm.
    """

    norms: frozenset[int] = frozenset()
    readouts: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Unit:
    """A run of linear nodes, one other node, or a join of several tensors, whose `bound` is 1.

    With `start`, it is all the nodes from that cut to another, bounded together. With `weights`, it
    is a product or an attention, and each input's constant is multiplied by its weight first. A chain's
    `entry` spreads the entries of its input that can move, where some cannot.
    """

    nodes: tuple[Node[Any], ...]
    bound: UpperBound
    start: int | None = None
    weights: tuple[UpperBound, ...] = ()
    matrices: Matrices = Matrices()
    entry: tuple[Node[Any], ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        if self.weights:
            return products.operands(self.nodes)
        return self.nodes[0].inputs if self.start is None else (self.start,)

    @property
    def output(self) -> int:
        return self.nodes[-1].index

    @property
    def power(self) -> int:
        """The inputs' constants combine as their norm of this order."""
        return 2 if self.start is None and isinstance(self.nodes[0].op, Concat) else 1

    def parts(self, reach: Mapping[int, UpperBound]) -> list[UpperBound]:
        """What each input contributes, given the inputs' constants."""
        weights = self.weights or (ONE,) * len(self.inputs)
        return [reach[source] * weight for source, weight in zip(self.inputs, weights, strict=True)]


def bound_units(graph: Graph, ranges: Ranges, matrices: Matrices, progress: Progress = silent) -> list[Unit]:
    """Every unit with its Lipschitz bound for inputs within `ranges`, each after those that it reads."""
    require_covered(graph, ranges)
    groups, units = unit_nodes(graph), []
    factors = {i for nodes in groups if isinstance(nodes[0].op, PRODUCTS) for i in products.operands(nodes)}
    known = magnitudes(graph, ranges, factors) if factors else {}
    # Products go first, so that a refusal comes before the costly norms.
    weights = {
        nodes: products.weights_of(nodes, known) for nodes in groups if isinstance(nodes[0].op, PRODUCTS)
    }
    for done, nodes in enumerate(groups):
        progress("Bounding each block", done / len(groups))
        entry = entry_of(graph, nodes[0]) if is_chain(nodes[0]) else ()
        try:
            bound = _bound(graph, entry + nodes, ranges, nodes[-1].index in matrices.norms)
        except ProofFailure as failure:
            raise UnsupportedModel(nodes[-1].name, f"{failure}; rescale its weights") from failure
        units.append(Unit(nodes, bound, weights=weights.get(nodes, ()), matrices=matrices, entry=entry))
    return units


def compose(units: Sequence[Unit], start: int = 0) -> dict[int, UpperBound]:
    """The Lipschitz bound of each unit's output, as a function of the node `start`."""
    reach = {start: ONE}
    for unit in units:
        parts = unit.parts(reach)
        if unit.power == 2:
            joined = functools.reduce(operator.add, (part * part for part in parts)).sqrt()
        else:
            joined = functools.reduce(operator.add, parts)
        reach[unit.output] = unit.bound * joined
    return reach


def is_chain(node: Node[Any]) -> bool:
    return node.is_linear and len(node.inputs) == 1


def unit_nodes(graph: Graph) -> list[tuple[Node[Any], ...]]:
    """The nodes of each unit, in the order of the units' outputs."""
    by_last: dict[int, list[Node[Any]]] = {}
    attentions: dict[Node[Any], tuple[Node[Any], ...]] = {}
    for node in graph.nodes:
        # One attention's last product cannot be another's first as well.
        if (nodes := products.attention_ending_at(graph, node)) and nodes[0] not in attentions:
            attentions[node] = nodes
    inner = {node for nodes in attentions.values() for node in nodes[:-1]}
    for node in graph.nodes[1:]:
        source = node.inputs[0]
        if node in inner:
            continue
        if node in attentions:
            by_last[node.index] = list(attentions[node])
            continue
        extends = is_chain(node) and is_chain(graph.nodes[source]) and len(graph.consumers[source]) == 1
        by_last[node.index] = by_last.pop(source) if extends else []
        by_last[node.index].append(node)
    return [tuple(nodes) for nodes in by_last.values()]


def _bound(graph: Graph, nodes: tuple[Node[Any], ...], ranges: Ranges, as_matrix: bool) -> UpperBound:
    first = nodes[0]
    rule = rule_for(first, BLOCK_RULES)
    if rule.bound is not None:
        return rule.bound(first, ranges.get(first.inputs[0]))
    return chain_norm(nodes, graph.device, as_matrix) if is_chain(first) else ONE
